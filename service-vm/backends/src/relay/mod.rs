//! The relay stands between a guest's ring and its backend. It checks and copies each request's
//! descriptors; the data stays in the window.
//!
//! It completes requests in the guest's order whatever the backend's, so the guest's own used
//! index, which outlives the service VM, says which are outstanding. It also applies limits.

mod meter;
mod private_ring;
mod program;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use meter::Meter;
pub use private_ring::PrivateRing;
use private_ring::{Mark, Segment};
pub use program::{Forwarding, Job, run};
use service_manifest::Limits;
use virtio_bindings::virtio_blk::VIRTIO_BLK_S_IOERR;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::block::answer_if_get_id;
use crate::buffers::Buffers;
use crate::ring::{Chain, Lengths};
use crate::{Ring, Serial};

/// Received packets wait here for their turn, so few buffers keep that wait short.
const RECEIVE_DEPTH: usize = 128;
const DISK_HEADER_AND_STATUS: u32 = 17;
/// The start of a response: no sense data, and VIRTIO_SCSI_S_TARGET_FAILURE, which is not retried.
const SCSI_FAILURE: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7];
const PACKET_HEADER: u32 = 12;
/// Of `num_buffers` in a received packet's header.
const BUFFER_COUNT_OFFSET: u64 = 10;

/// What a queue carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, TryFromBytes, Immutable)]
#[repr(u64)]
pub enum Traffic {
    Other,
    DiskRequests,
    ScsiCommands,
    SentPackets,
    ReceivedPackets,
    /// A packet may span several buffers.
    MergedPackets,
}

impl Traffic {
    /// Such traffic is paid for as the guest gets it, and any other before the backend does.
    fn is_received(self) -> bool {
        matches!(self, Self::ReceivedPackets | Self::MergedPackets)
    }

    /// The bytes of a request that are not its payload.
    fn overhead(self) -> u32 {
        match self {
            Self::Other | Self::ScsiCommands => 0,
            Self::DiskRequests => DISK_HEADER_AND_STATUS,
            _ => PACKET_HEADER,
        }
    }
}

struct Request {
    guest_head: u16,
    /// None if it never went to the backend, being malformed or answered here.
    private_head: Option<u16>,
    /// How much the relay's own answer holds.
    answered: u32,
    first_buffer: u64,
    /// What the private ring had handed out before it.
    mark: Mark,
}

pub struct Relay {
    guest: Ring,
    private: PrivateRing,
    kick: Box<dyn Fn()>,
    traffic: Traffic,
    serial: Option<Serial>,
    meter: Meter,
    /// When the debt of the queue's last relay has been paid.
    start: Instant,
    buffers: Buffers,
    /// The head of a request that waits for its payment or for room, and its buffers.
    next: Option<u16>,
    segments: Vec<Segment>,
    answered: u32,
    /// In the guest's order.
    outstanding: VecDeque<Request>,
    /// By private head: how much the backend wrote, once it has finished.
    written: Vec<Option<u32>>,
}

impl Relay {
    /// The guest's ring must be over the window alone. `kick` wakes the backend.
    pub fn new(
        guest: Ring,
        private: PrivateRing,
        kick: impl Fn() + 'static,
        (traffic, limits): (Traffic, Limits),
        start: Instant,
    ) -> Self {
        Self {
            buffers: guest.new_buffers(),
            written: vec![None; guest.size().into()],
            guest,
            private,
            kick: Box::new(kick),
            traffic,
            serial: None,
            meter: Meter::new(limits, start),
            start,
            next: None,
            segments: Vec::new(),
            answered: 0,
            outstanding: VecDeque::new(),
        }
    }

    /// Has the relay tell a block device's serial number, as some backends give every disk the same.
    pub fn with_serial(self, serial: Option<Serial>) -> Self {
        Self { serial: serial.filter(|_| self.traffic == Traffic::DiskRequests), ..self }
    }

    /// Moves what it can in both directions. Returns how long the limits hold back the rest.
    pub fn work(&mut self, now: Instant) -> Result<Option<Duration>> {
        if now < self.start {
            return Ok(Some(self.start - now));
        }
        self.collect()?;
        let completing = self.complete(now, true);
        let forwarding = self.forward(now)?;
        // A request that skips the backend is finished at once, and may have been in others' way.
        let is_finished = self.outstanding.front().is_some_and(|it| it.private_head.is_none());
        Ok(completing.or(is_finished.then_some(Duration::ZERO)).or(forwarding))
    }

    /// Passes on all that the backend has finished. Returns the debt that the next relay inherits.
    pub fn finish(mut self, now: Instant) -> Duration {
        _ = self.collect();
        self.complete(now, false);
        // A request that was still being paid for has not been served.
        let debt = self.meter.debt(now).filter(|_| self.traffic.is_received());
        debt.unwrap_or_default()
    }

    fn forward(&mut self, now: Instant) -> Result<Option<Duration>> {
        let mut debt = None;
        while let Some(guest_head) = self.next.or_else(|| self.take_request(now)) {
            self.next = Some(guest_head);
            debt = self.meter.debt(now).filter(|_| !self.traffic.is_received());
            if debt.is_some() {
                break;
            }
            let (mark, mut private_head) = (self.private.mark(), None);
            if !self.segments.is_empty() {
                let oldest = self.outstanding.front().map_or(mark, |request| request.mark);
                let Some(head) = self.private.add(&self.segments, oldest)? else { break };
                (private_head, self.written[usize::from(head)]) = (Some(head), None);
            }
            let first_buffer = self.segments.first().map_or(0, |segment| segment.address);
            let answered = std::mem::take(&mut self.answered);
            let request = Request { guest_head, private_head, answered, first_buffer, mark };
            self.outstanding.push_back(request);
            self.next = None;
        }
        if self.private.publish()? {
            (self.kick)();
        }
        Ok(debt)
    }

    /// Reads the guest's next request into `segments`, which stay empty if it skips the backend.
    fn take_request(&mut self, now: Instant) -> Option<u16> {
        if self.traffic.is_received() && self.outstanding.len() == RECEIVE_DEPTH {
            return None;
        }
        self.buffers.clear();
        self.segments.clear();
        let chain = self.guest.pop_or_ask_for_kick(&mut self.buffers)?;
        let mut bytes = 0;
        match chain.lengths.filter(|_| self.private.can_ever_hold(self.buffers.segment_count())) {
            Some(lengths) if self.answer_itself(lengths) => {}
            Some(lengths) => {
                for (address, len) in self.buffers.guest_ranges() {
                    let is_writable = bytes as usize >= lengths.readable;
                    let len = u32::try_from(len).expect("it was a descriptor's");
                    self.segments.push(Segment { address, len, is_writable });
                    bytes += len;
                }
            }
            None => _ = mark_failed(&mut self.guest, &chain, &mut self.buffers, self.traffic)?,
        }
        if !self.traffic.is_received() {
            self.meter.charge(u32::saturating_sub(bytes, self.traffic.overhead()), now);
        }
        Some(chain.head)
    }

    fn answer_itself(&mut self, lengths: Lengths) -> bool {
        let serial = self.serial.as_ref();
        let len = serial.and_then(|serial| answer_if_get_id(&self.buffers, lengths, serial));
        self.answered = len.map_or(0, |len| u32::try_from(len).expect("a serial number is short"));
        len.is_some()
    }

    fn collect(&mut self) -> Result<()> {
        while let Some([head, len]) = self.private.collect()? {
            *self.written.get_mut(head as usize).context("the backend completed no request")? =
                Some(len);
        }
        Ok(())
    }

    fn written(&self, request: &Request) -> Option<u32> {
        request.private_head.map_or(Some(request.answered), |head| self.written[usize::from(head)])
    }

    /// How many of the oldest requests make up one packet, and their bytes, if all are finished.
    fn finished(&self) -> Option<(usize, u32)> {
        let first = self.outstanding.front().filter(|first| self.written(first).is_some())?;
        let mut count = 1;
        if self.traffic == Traffic::MergedPackets && first.private_head.is_some() {
            let field = GuestAddress(first.first_buffer + BUFFER_COUNT_OFFSET);
            let claimed = self.buffers.memory().read_obj(field).map_or(1, u16::from_le);
            count = usize::from(claimed).clamp(1, self.outstanding.len());
        }
        let mut requests = self.outstanding.range(..count);
        let bytes = requests.try_fold(0u32, |sum, it| Some(sum.saturating_add(self.written(it)?)));
        Some((count, bytes?))
    }

    /// Completes requests up to the first that is unfinished, or that the limits hold back.
    fn complete(&mut self, now: Instant, waits_for_limits: bool) -> Option<Duration> {
        let mut debt = None;
        while let Some((count, bytes)) = self.finished() {
            if self.traffic.is_received() {
                debt = self.meter.debt(now).filter(|_| waits_for_limits);
                if debt.is_some() {
                    break;
                }
                self.meter.charge(bytes.saturating_sub(self.traffic.overhead()), now);
            }
            for _ in 0..count {
                let Some(request) = self.outstanding.pop_front() else { break };
                let written = self.written(&request).unwrap_or(0);
                self.guest.complete(request.guest_head, written as usize);
            }
        }
        self.guest.publish();
        debt
    }
}

/// Tells the driver of the failure, if this traffic has a way to. Returns how much it wrote, or
/// `None` if the request must not be completed.
fn mark_failed(
    guest: &mut Ring,
    request: &Chain,
    buffers: &mut Buffers,
    traffic: Traffic,
) -> Option<usize> {
    match (traffic, request.last_byte) {
        (Traffic::DiskRequests, Some(status)) => {
            _ = buffers.memory().write_obj(VIRTIO_BLK_S_IOERR.to_le_bytes()[0], status);
            Some(1)
        }
        (Traffic::ScsiCommands, _) => {
            let lengths = request.salvage(buffers);
            if lengths.writable < SCSI_FAILURE.len() {
                guest.abandon_unanswerable();
                return None;
            }
            buffers.write(lengths.readable, &SCSI_FAILURE);
            Some(SCSI_FAILURE.len())
        }
        _ => Some(0),
    }
}

/// Fails the requests of a disk that has no backend. Linux ignores NEEDS_RESET, and would wait for
/// them for ever. True if more may be waiting.
pub fn refuse(guest: &mut Ring, traffic: Traffic) -> bool {
    let (mut buffers, size) = (guest.new_buffers(), guest.size().into());
    let fail_next = || {
        buffers.clear();
        let request = guest.pop_or_ask_for_kick(&mut buffers)?;
        let written = mark_failed(guest, &request, &mut buffers, traffic)?;
        guest.complete(request.head, written);
        Some(())
    };
    let count = std::iter::from_fn(fail_next).take(size).count();
    guest.publish();
    count == size
}
