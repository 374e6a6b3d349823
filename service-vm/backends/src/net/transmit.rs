//! From the guest to the tap.

use std::os::fd::BorrowedFd;

use super::{Budget, Drops, HEADER_LEN, MAX_PACKET};
use crate::buffers::Buffers;
use crate::{Progress, Ring};

const DIRECTION: &str = "from the guest";

pub struct Transmitter {
    pub ring: Ring,
    packet: Buffers,
    drops: Drops,
}

impl Transmitter {
    pub fn new(ring: Ring) -> Self {
        Self { packet: ring.new_buffers(), ring, drops: Drops::default() }
    }

    pub fn work(&mut self, tap: BorrowedFd) -> Progress {
        let mut budget = Budget::new();
        while budget.remains() {
            self.packet.clear();
            let Some(chain) = self.ring.pop_or_ask_for_kick(&mut self.packet) else {
                return Progress::Idle;
            };
            let is_packet = chain.lengths.is_some_and(|lengths| {
                lengths.writable == 0 && (HEADER_LEN..=MAX_PACKET).contains(&lengths.readable)
            });
            // The tap checks the header. Its send buffer is unlimited, so no error is worth a retry.
            if !is_packet {
                self.drops.record(DIRECTION, "its chain is malformed");
            } else if let Err(error) = self.packet.send(tap) {
                self.drops.record(DIRECTION, error);
            }
            self.ring.complete(chain.head, 0);
            budget.spend(self.packet.len());
        }
        Progress::More
    }
}
