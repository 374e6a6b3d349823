//! Starting and stopping `trestle-relay`. The bridge is root, so it reads no guest's requests itself.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use backends::relay::{Forwarding, Job, Traffic};
use sel4_virt_sys::Ring;
use service_manifest::Carries;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::{Immutable, IntoBytes};

use crate::backend::Site;
use crate::process::Process;
use crate::signals::Signal;
use crate::{storage, sys};

/// When all that a queue has moved will have been paid for. It outlasts the queue's relays, or a
/// guest could renew its limit by stopping the queue.
#[derive(Clone, Default)]
pub struct Account(Rc<Cell<Option<Instant>>>);

/// One of a guest's rings, which has been checked.
#[derive(Clone, Copy)]
pub struct GuestQueue<'a> {
    pub index: usize,
    pub ring: Ring,
    pub features: u64,
    pub signal: &'a Signal,
}

impl GuestQueue<'_> {
    fn traffic(&self, site: Site) -> Traffic {
        let merges_buffers = self.features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
        match site.device.queues[self.index].carries {
            Carries::BlockRequests => Traffic::DiskRequests,
            Carries::ScsiCommands => Traffic::ScsiCommands,
            Carries::SentPackets => Traffic::SentPackets,
            Carries::ReceivedPackets if merges_buffers => Traffic::MergedPackets,
            Carries::ReceivedPackets => Traffic::ReceivedPackets,
            Carries::Requests | Carries::Buffers => Traffic::Other,
        }
    }
}

/// Once this is dropped, the relay has passed on all that its backend finished, and has exited.
pub struct Relay {
    socket: UnixStream,
    account: Account,
    process: Process,
}

impl Relay {
    /// Fails every request of a disk's queue.
    pub fn refuse(queue: GuestQueue, site: Site) -> Result<Self> {
        Self::start(queue, false, Account::default(), site)
    }

    /// Also returns the ring and the signal that the backend gets in place of the guest's.
    pub fn forward(
        queue: GuestQueue,
        account: &Account,
        site: Site,
    ) -> Result<(Self, Ring, Signal)> {
        let (file, offset, ring) = site.memory.private_ring(queue.index, queue.ring.size)?;
        let debt = account.0.get().map(|paid_at| paid_at.saturating_duration_since(Instant::now()));
        let limits = site.device.limits;
        let serial = storage::disk(site).map(|disk| disk.volume.name.serial().parse());
        let serial = serial.transpose().map_err(Error::msg::<String>)?;
        let forwarding = Forwarding {
            ring,
            offset,
            bytes_per_second: limits.bytes_per_second.map_or(0, Into::into),
            requests_per_second: limits.requests_per_second.map_or(0, Into::into),
            debt_nanoseconds: debt.unwrap_or_default().as_nanos().try_into()?,
            serial: serial.unwrap_or_default(),
            has_serial: serial.is_some().into(),
        };
        let (relay, signal) = (Self::start(queue, true, account.clone(), site)?, Signal::new()?);
        relay.send(file, &signal, &forwarding)?;
        Ok((relay, ring, signal))
    }

    fn start(queue: GuestQueue, has_backend: bool, account: Account, site: Site) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(site.settings.exit_deadline))?;
        let mut command = Command::new(&site.settings.relay_program);
        site.sandbox.limit(&mut command)?;
        site.sandbox.drop_privileges(&mut command);
        // A backend may call for each request, and should finish its batch first.
        sys::never_preempt(&mut command);
        let process = Process::spawn(command, OwnedFd::from(theirs).into(), site.settings)?;
        let (relay, window) = (Self { socket, account, process }, site.memory.window);
        let job = Job {
            window_base: window.base,
            window_size: window.size,
            ring: queue.ring,
            features: queue.features,
            traffic: queue.traffic(site),
            has_backend: has_backend.into(),
        };
        relay.send(&site.memory.window_file, queue.signal, &job).map(|()| relay)
    }

    fn send(
        &self,
        memory: &impl AsRawFd,
        signal: &Signal,
        message: &(impl IntoBytes + Immutable),
    ) -> Result<()> {
        for file in [memory.as_raw_fd(), signal.kick.as_raw_fd(), signal.call.as_raw_fd()] {
            self.socket.send_with_fd(&[0u8][..], file).context("cannot reach the relay")?;
        }
        Ok((&self.socket).write_all(message.as_bytes())?)
    }

    pub fn expect_alive(&self) -> Result<()> {
        self.process.expect_alive(Duration::ZERO)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let mut debt = [0; 8];
        let stopped = self.socket.shutdown(Shutdown::Write);
        if stopped.and_then(|()| self.socket.read_exact(&mut debt)).is_ok() {
            let debt = Duration::from_nanos(u64::from_ne_bytes(debt));
            self.account.0.set(Instant::now().checked_add(debt));
        }
    }
}
