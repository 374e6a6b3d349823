//! From the tap to the guest.
//!
//! A tap does not tell a packet's length before the read, and cuts it short without saying so.
//! Each read is therefore offered room for the largest packet: the guest's buffers, and behind
//! them a spill buffer that is reached only when the guest has posted too few.

use std::collections::VecDeque;
use std::io;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;

use virtio_bindings::virtio_net::virtio_net_hdr_v1;

use super::{Budget, Drops, HEADER_LEN, MAX_PACKET};
use crate::buffers::{Buffers, Received};
use crate::ring::Chain;
use crate::{Progress, Ring};

const DIRECTION: &str = "for the guest";

/// A chain that has been walked and waits for a packet.
struct Posted {
    head: u16,
    len: usize,
    segments: usize,
}

pub struct Receiver {
    pub ring: Ring,
    merges: bool,
    posted: VecDeque<Posted>,
    /// The bytes of all the posted chains, in order.
    room: Buffers,
    spill: Buffers,
    /// A packet that has left the tap and waits for room for its spilled end.
    held: Option<Received>,
    /// The guest posted a bad chain. Merged chains must be adjacent, so it cannot be skipped.
    broken: bool,
    drops: Drops,
}

impl Receiver {
    pub fn new(ring: Ring, merges: bool) -> io::Result<Self> {
        Ok(Self {
            merges,
            posted: VecDeque::with_capacity(ring.size().into()),
            room: ring.new_buffers(),
            spill: Buffers::private(MAX_PACKET)?,
            held: None,
            broken: false,
            drops: Drops::default(),
            ring,
        })
    }

    pub fn work(&mut self, tap: BorrowedFd) -> io::Result<Progress> {
        let mut budget = Budget::new();
        while budget.remains() {
            if !self.make_room() {
                return Ok(Progress::Idle);
            }
            let packet = self.held.take().map_or_else(|| self.room.receive(tap, &self.spill), Ok);
            match packet {
                // Only a socket that stands in for a tap can end.
                Ok(Received { len: 0, .. }) => return Ok(Progress::Idle),
                Ok(packet) => {
                    self.place(packet);
                    budget.spend(packet.len);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(Progress::Idle);
                }
                // The tap has dropped a packet that a virtio header cannot describe.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                    self.drops.record(DIRECTION, error);
                    budget.spend(0);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Progress::More)
    }

    /// Tops up the posted chains. If there are too few to go on, the driver will kick.
    fn make_room(&mut self) -> bool {
        let needed = self.held.map_or(HEADER_LEN, |packet| packet.len);
        let wanted = if self.merges { needed.max(MAX_PACKET) } else { needed };
        while self.room.len() < wanted {
            let segments_before = self.room.segment_count();
            let chain = if self.room.len() < needed {
                self.ring.pop_or_ask_for_kick(&mut self.room)
            } else {
                self.ring.pop(&mut self.room)
            };
            let Some(Chain { head, lengths, .. }) = chain else { break };
            match lengths.filter(|it| it.readable == 0 && it.writable >= HEADER_LEN) {
                Some(lengths) => {
                    let segments = self.room.segment_count() - segments_before;
                    self.posted.push_back(Posted { head, len: lengths.writable, segments });
                }
                None => {
                    self.ring.abandon("a receive buffer is malformed");
                    self.broken = true;
                }
            }
        }
        !self.broken && (self.room.len() >= needed || self.ring.is_full())
    }

    fn place(&mut self, packet: Received) {
        if packet.len < HEADER_LEN {
            self.drops.record(DIRECTION, "it has no header");
        } else if packet.spilled == MAX_PACKET {
            self.drops.record(DIRECTION, "it is too long");
        } else if packet.len <= self.room.len() {
            if packet.spilled > 0 {
                self.room.copy_from(packet.len - packet.spilled, &self.spill, 0..packet.spilled);
            }
            self.deliver(packet.len);
        } else if self.merges && !self.ring.is_full() {
            self.held = Some(packet);
        } else {
            self.drops.record(DIRECTION, "the guest's buffers are too small");
        }
    }

    /// Completes the chains that hold the first `len` bytes of the room.
    fn deliver(&mut self, mut len: usize) {
        let (mut chains, mut segments) = (0u16, 0);
        while len > 0
            && let Some(posted) = self.posted.pop_front()
        {
            let written = len.min(posted.len);
            self.ring.complete(posted.head, written);
            len -= written;
            chains += 1;
            segments += posted.segments;
        }
        self.room.write(offset_of!(virtio_net_hdr_v1, num_buffers), &chains.to_le_bytes());
        self.room.drop_front(segments);
    }
}
