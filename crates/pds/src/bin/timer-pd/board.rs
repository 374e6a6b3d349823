//! Feeds the board's watchdog, and does what its keeper decides.

use alloc::vec::Vec;

use console_wire::{Event, Text};
use microkit_rt::memory::Foreign;
use microkit_rt::{Channel, cpu};
use pds::mapped;
use vm_config::pd::{BootWords, KeeperSetup, Power};
use vm_control::keeper::{Keeper, Outcome, Reason};
use vm_control::post::Post;

const LOOKS_PER_SECOND: u64 = 10;

pub struct Board {
    keeper: Keeper,
    posts: Vec<&'static Post>,
    power: Power,
    words: Foreign,
    began: u64,
    next_look: u64,
}

impl Board {
    pub fn new(
        KeeperSetup { plan, boot_words, has_slots, power }: KeeperSetup,
        vms: usize,
    ) -> Self {
        let words = mapped::device(boot_words);
        let (slot, farewell) = match has_slots {
            true => (words.read(BootWords::SLOT), words.read(BootWords::LAST_FAREWELL)),
            false => (0, words.read(BootWords::FAREWELL)),
        };
        pds::write_registers(&power.start);
        let mut board = Self {
            keeper: Keeper::new(plan, slot, Reason::of_farewell(farewell)),
            posts: (0..vms).map(|vm| &mapped::timer_page(vm).post).collect(),
            power,
            words: mapped::boot_words(boot_words),
            began: cpu::counter(),
            next_look: 0,
        };
        board.leave_farewell(Reason::Hang);
        board
    }

    fn leave_farewell(&mut self, reason: Reason) {
        self.words.write_through(BootWords::FAREWELL, &reason.farewell().to_le_bytes());
    }

    /// The tick PD has this called at least once a second.
    pub fn attend(&mut self, now: u64) {
        if now < self.next_look {
            return;
        }
        let second = cpu::counter_frequency();
        self.next_look = now + second / LOOKS_PER_SECOND;
        let Outcome { announcement, to_wake, end } =
            self.keeper.look((now - self.began) / second, &self.posts);
        if let Some(reason) = announcement {
            let restarts = reason != Reason::PowerOffRequest;
            pds::log(&Event::BoardStopping { restarts, reason: Text::of(reason) });
        }
        vmm::set_bits(to_wake).for_each(|vmm| Channel(vmm).notify());
        if let Some(reason) = end {
            self.leave_farewell(reason);
            self.next_look = u64::MAX;
        }
        pds::write_registers(match end {
            None => &self.power.feed,
            Some(Reason::PowerOffRequest) => &self.power.off,
            Some(_) => &self.power.reset,
        });
    }
}
