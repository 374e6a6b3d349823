//! The kernel's network backend. Each instance serves one pair of queues, with one queue of the tap.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use backends::{Progress, Ring, answer_net_commands};
use sel4_virt_sys::Memo;
use vhost::VhostBackend;
use vhost::net::VhostNet as _;
use vhost::vhost_kern::net::Net;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_MQ};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::EventFd;

use super::{Backend, Config, Queue};
use crate::memory::Memory;
use crate::{signals, sys};

const QUEUES_IN_A_PAIR: usize = 2;

struct Pair {
    device: Net<Arc<GuestMemoryMmap>>,
    tap: File,
}

pub struct VhostNet {
    pairs: Vec<Pair>,
    features: u64,
    accepted: u64,
    /// The control queue and its kick. The kernel has none, so the bridge serves it.
    control: Option<(Ring, EventFd)>,
    /// The tap's queues may be as an earlier driver left them.
    is_tap_stale: bool,
}

impl VhostNet {
    pub const SEVERAL_PAIRS: u64 = 1 << VIRTIO_NET_F_MQ | 1 << VIRTIO_NET_F_CTRL_VQ;

    pub fn open(tap: Vec<File>, memory: &Memory) -> Result<Box<dyn Backend>> {
        let pairs = tap.into_iter().map(|tap| {
            let device = Net::new(memory.guest.clone()).context("cannot open /dev/vhost-net")?;
            device.set_owner().context("vhost-net refused SET_OWNER")?;
            Ok(Pair { device, tap })
        });
        let pairs: Vec<Pair> = pairs.collect::<Result<_>>()?;
        let first = &pairs.first().context("vhost-net needs a tap")?.device;
        let features = first.get_features().context("vhost-net refused GET_FEATURES")?;
        let is_tap_stale = pairs.len() > 1;
        Ok(Box::new(Self { pairs, features, accepted: 0, control: None, is_tap_stale }))
    }

    /// The control queue follows these.
    fn accepted_pairs(&self) -> usize {
        if self.accepted & 1 << VIRTIO_NET_F_MQ != 0 { self.pairs.len() } else { 1 }
    }
}

/// Has the tap give frames to its first `count` queues.
fn receive_on(pairs: &[Pair], count: usize) -> nix::Result<()> {
    let (used, unused) = pairs.split_at(count);
    // Linux numbers the attached queues as they come, and fills a gap with the last.
    unused.iter().rev().try_for_each(|pair| sys::attach_tap_queue(&pair.tap, false))?;
    used.iter().try_for_each(|pair| sys::attach_tap_queue(&pair.tap, true))
}

impl Backend for VhostNet {
    fn features(&self) -> u64 {
        self.features | Self::SEVERAL_PAIRS
    }

    fn read_config(&mut self) -> Result<Config> {
        Ok([0; _])
    }

    fn start(&mut self, features: u64, memory: &Memory) -> Result<()> {
        self.accepted = features;
        for Pair { device, .. } in &self.pairs {
            device
                .set_features(features & self.features)
                .context("vhost-net refused SET_FEATURES")?;
            device.set_mem_table(&memory.regions).context("vhost-net refused SET_MEM_TABLE")?;
        }
        Ok(())
    }

    fn start_ring(&mut self, queue: &Queue, memory: &Memory) -> Result<()> {
        let (pair, index) = (queue.index / QUEUES_IN_A_PAIR, queue.index % QUEUES_IN_A_PAIR);
        if queue.index == self.accepted_pairs() * QUEUES_IN_A_PAIR {
            let eventfd = queue.signal.call.try_clone()?;
            let call = move || _ = eventfd.write(1);
            let ring = Ring::resume(queue.ring, self.accepted, memory.guest.clone(), call)?;
            self.control = Some((ring, queue.signal.kick.try_clone()?));
            return Ok(());
        }
        ensure!(pair < self.accepted_pairs(), "its features give it no queue {}", queue.index);
        let Pair { device, tap } = &self.pairs[pair];
        // For the kernel, the `vhost` crate translates guest addresses itself.
        Queue { index, ..*queue }
            .describe(device, |address| address)
            .and_then(|()| Ok(device.set_backend(index, Some(tap))?))
            .with_context(|| format!("vhost-net failed to start queue {}", queue.index))
    }

    fn stop_ring(&mut self, index: usize) -> Result<()> {
        let Some(pair) = self.pairs[..self.accepted_pairs()].get(index / QUEUES_IN_A_PAIR) else {
            self.control = None;
            return Ok(());
        };
        let stopped = pair.device.set_backend(index % QUEUES_IN_A_PAIR, None);
        stopped.with_context(|| format!("vhost-net failed to stop queue {index}"))
    }

    fn attend(&mut self, memo: &mut Memo) -> Result<()> {
        let counts = 1..=self.accepted_pairs();
        let remembered = usize::try_from(memo.queue_pairs).ok().filter(|it| counts.contains(it));
        if std::mem::take(&mut self.is_tap_stale) {
            receive_on(&self.pairs, remembered.unwrap_or(1))
                .context("cannot choose the tap's queues")?;
        }
        let Some((ring, kick)) = &mut self.control else { return Ok(()) };
        signals::take(kick);
        let progress = answer_net_commands(ring, |count| {
            let is_done =
                counts.contains(&count.into()) && receive_on(&self.pairs, count.into()).is_ok();
            if is_done {
                memo.queue_pairs = count.into();
            }
            is_done
        });
        if progress == Progress::More {
            kick.write(1)?;
        }
        Ok(())
    }

    fn watched(&self) -> Vec<RawFd> {
        self.control.iter().map(|(_, kick)| kick.as_raw_fd()).collect()
    }
}

impl Drop for VhostNet {
    /// Closing is not enough: another thread's child holds the descriptor until it has exec'd.
    fn drop(&mut self) {
        for index in 0..self.pairs.len() * QUEUES_IN_A_PAIR {
            let _ = self.stop_ring(index);
        }
    }
}
