//! Private rings between a guest and its backend. Only the heads of requests are copied;
//! descriptors and data stay in the window.
//!
//! The relay completes requests in the guest's order whatever the backend's, so the guest's own
//! used index, which outlives the service VM, says which are outstanding. It also applies limits.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sel4_virt_sys::Ring;
use service_manifest::Limits;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::EventFd;

use crate::memory::Memory;
use crate::meter::Meter;
use crate::signals::{self, Signal};
use crate::sys;

const NO_NOTIFY: u16 = 1;
/// Waiting for less would spend more on waking than on the requests.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// Received packets wait here for their turn, so few buffers keep that wait short.
const RECEIVE_DEPTH: usize = 128;
/// Of `num_buffers` in a received packet's header.
const BUFFER_COUNT_OFFSET: u64 = 10;

/// How to tell a queue's payload.
#[derive(Clone, Copy)]
pub enum Traffic {
    /// It is all of a request's buffers but this many bytes.
    Requests { overhead: u32 },
    /// It is what the backend writes, less the header. A packet may span several buffers.
    Received { header: u32, is_merged: bool },
}

/// The relay stops when this is dropped.
pub struct Relay {
    /// What the backend is given in place of the guest's.
    pub ring: Ring,
    pub signal: Signal,
    stop: EventFd,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn start(
        memory: &Memory,
        (index, guest, features): (usize, &Ring, u64),
        to_guest: &Signal,
        (traffic, limits): (Traffic, Limits),
    ) -> Result<Self> {
        let (ring, signal, stop) =
            (memory.private_ring(index, guest)?, Signal::new()?, signals::new_eventfd()?);
        let mut worker = Worker {
            guest: memory.queue(guest, features)?,
            memory: memory.guest.clone(),
            ring,
            to_guest: to_guest.try_clone()?,
            to_backend: signal.try_clone()?,
            traffic,
            meter: Meter::new(limits, Instant::now()),
            outstanding: VecDeque::new(),
            lengths: vec![None; ring.size as usize],
            forwarded: 0,
            collected: 0,
        };
        let stopped = stop.try_clone()?;
        // After an error the queue stands still, and the bridge notices that.
        let thread = thread::Builder::new().spawn(move || _ = worker.run(&stopped))?;
        Ok(Self { ring, signal, stop, thread: Some(thread) })
    }

    pub fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        _ = self.stop.write(1);
        self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    memory: Arc<GuestMemoryMmap>,
    guest: Queue,
    ring: Ring,
    to_guest: Signal,
    to_backend: Signal,
    traffic: Traffic,
    meter: Meter,
    /// Each request's head and its first buffer, in the guest's order.
    outstanding: VecDeque<(u16, GuestAddress)>,
    /// By head: how much the backend wrote, once it has finished.
    lengths: Vec<Option<u32>>,
    forwarded: u16,
    collected: u16,
}

impl Worker {
    fn run(&mut self, stop: &EventFd) -> Result<()> {
        // A backend may call for each request, and should finish its batch first.
        sys::stop_preempting();
        loop {
            self.collect()?;
            let publishing = self.publish()?;
            let forwarding = self.forward()?;
            let pause = publishing.or(forwarding).map(|debt| debt.max(SHORTEST_PAUSE));
            let has_room = forwarding.is_none() && self.outstanding.len() < self.depth();
            if has_room && self.guest.enable_notification(&*self.memory)? {
                continue;
            }
            let sources = [
                (stop, true),
                (&self.to_backend.call, publishing.is_none()),
                (&self.to_guest.kick, has_room),
            ];
            let sources: Vec<_> = sources
                .into_iter()
                .filter_map(|(source, wanted)| wanted.then_some(source))
                .collect();
            let ready = sys::poll(sources.iter().map(|source| source.as_raw_fd()), pause)?;
            if ready[0] {
                return self.collect().and_then(|()| self.publish().map(drop));
            }
            sources
                .into_iter()
                .zip(ready)
                .for_each(|(source, is_ready)| _ = is_ready && signals::take(source));
        }
    }

    fn depth(&self) -> usize {
        match self.traffic {
            Traffic::Requests { .. } => self.lengths.len(),
            Traffic::Received { .. } => self.lengths.len().min(RECEIVE_DEPTH),
        }
    }

    /// The address of a private ring's entry, after its flags and its index.
    fn entry(&self, part: u64, index: u16, bytes: u64) -> GuestAddress {
        GuestAddress(part + 4 + u64::from(index) % u64::from(self.ring.size) * bytes)
    }

    /// Hands new requests to the backend. Returns how long the limits hold back the next.
    fn forward(&mut self) -> Result<Option<Duration>> {
        let (memory, before, now) = (self.memory.clone(), self.forwarded, Instant::now());
        let mut debt = None;
        self.guest.disable_notification(&*memory)?;
        while self.outstanding.len() < self.depth() {
            if let Traffic::Requests { .. } = self.traffic {
                debt = self.meter.debt(now);
            }
            let next = if debt.is_none() { self.guest.iter(&*memory)?.next() } else { None };
            let Some(mut chain) = next else { break };
            let (head, first) =
                (chain.head_index(), chain.next().context("a request has no buffer")?);
            if let Traffic::Requests { overhead } = self.traffic {
                let bytes = chain.fold(first.len(), |sum, buffer| sum.saturating_add(buffer.len()));
                self.meter.charge(bytes.saturating_sub(overhead), now);
            }
            self.outstanding.push_back((head, first.addr()));
            memory.write_obj(head.to_le(), self.entry(self.ring.available, self.forwarded, 2))?;
            self.forwarded = self.forwarded.wrapping_add(1);
        }
        if self.forwarded != before {
            memory.store(self.forwarded.to_le(), GuestAddress(self.ring.available + 2), Release)?;
            // The backend either sees the new index, or has asked for a kick.
            fence(SeqCst);
            if u16::from_le(memory.load(GuestAddress(self.ring.used), Acquire)?) & NO_NOTIFY == 0 {
                self.to_backend.kick.write(1)?;
            }
        }
        Ok(debt)
    }

    fn collect(&mut self) -> Result<()> {
        let end = u16::from_le(self.memory.load(GuestAddress(self.ring.used + 2), Acquire)?);
        while self.collected != end {
            let entry: [u32; 2] =
                self.memory.read_obj(self.entry(self.ring.used, self.collected, 8))?;
            let [head, len] = entry.map(u32::from_le);
            *self.lengths.get_mut(head as usize).context("the backend completed no request")? =
                Some(len);
            self.collected = self.collected.wrapping_add(1);
        }
        Ok(())
    }

    /// Completes requests up to the first that is unfinished. Returns how long the limits hold
    /// back the next.
    fn publish(&mut self) -> Result<Option<Duration>> {
        let (memory, before, now) = (self.memory.clone(), self.guest.next_used(), Instant::now());
        let mut debt = None;
        while let Some(&(head, first)) = self.outstanding.front()
            && self.lengths[usize::from(head)].is_some()
        {
            let count = match self.traffic {
                Traffic::Received { is_merged: true, .. } => {
                    let count: u16 =
                        memory.read_obj(GuestAddress(first.0.wrapping_add(BUFFER_COUNT_OFFSET)))?;
                    usize::from(u16::from_le(count)).clamp(1, self.outstanding.len())
                }
                _ => 1,
            };
            let lengths =
                self.outstanding.range(..count).map(|&(head, _)| self.lengths[usize::from(head)]);
            let Some(lengths) = lengths.collect::<Option<Vec<u32>>>() else { break };
            if let Traffic::Received { header, .. } = self.traffic {
                debt = self.meter.debt(now);
                if debt.is_some() {
                    break;
                }
                let bytes = lengths.iter().fold(0, |sum, &len| u32::saturating_add(sum, len));
                self.meter.charge(bytes.saturating_sub(header), now);
            }
            for len in lengths {
                let (head, _) = self.outstanding.pop_front().context("they were counted")?;
                self.lengths[usize::from(head)] = None;
                let next = self.guest.next_used();
                let entry = [head.into(), len].map(u32::to_le);
                memory.write_obj(entry, self.entry(self.guest.used_ring(), next, 8))?;
                self.guest.set_next_used(next.wrapping_add(1));
            }
        }
        let end = self.guest.next_used();
        if end != before {
            // Only now, as the driver takes all of a packet's buffers at once.
            memory.store(end.to_le(), GuestAddress(self.guest.used_ring() + 2), Release)?;
            if self.wants_call(before, end)? {
                self.to_guest.call.write(1)?;
            }
        }
        Ok(debt)
    }

    /// Virtio 1.2, 2.7.7.
    fn wants_call(&self, before: u16, end: u16) -> Result<bool> {
        // The driver either sees the new index, or we see that it has asked for a call.
        fence(SeqCst);
        let event = GuestAddress(self.guest.avail_ring() + 4 + 2 * u64::from(self.ring.size));
        let event = u16::from_le(self.memory.load(event, Acquire)?);
        Ok(!self.guest.event_idx_enabled() || event.wrapping_sub(before) < end.wrapping_sub(before))
    }
}
