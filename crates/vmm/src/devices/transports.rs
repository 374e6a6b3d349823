//! A VM's virtio devices, and the waits for their bridges.

use alloc::vec::Vec;

use sel4_virt_sys::{Link, Window};
use virtio_mmio_front::{Fault, Front, Outcome, RegisterPage, Wiring, register};
use vm_config::VmConfig;

use super::Written;
use super::kicks::OwedKicks;
use crate::{Clock, Log, Signals};

/// How long a bridge may take to answer. It covers a service VM's boot and disk set-up.
const ANSWER_SECONDS: u64 = 120;

/// The two pages of one virtio device.
pub struct VirtioPages<'a> {
    pub registers: &'a RegisterPage,
    pub link: &'a Link,
}

pub struct Transport<'a> {
    pub front: Front<'a>,
    pub peer: usize,
    registers: &'a RegisterPage,
    answer_by: u64,
    /// Its driver went on without it, as the bridge was too slow.
    was_missed: bool,
}

pub struct Transports<'a> {
    all: Vec<Transport<'a>>,
    /// One bit for each device that the guest does not get in this boot.
    absent: u32,
    /// A device that was working has failed for good.
    has_lost_device: bool,
    is_guest_on: bool,
    /// What the links say.
    is_guest_busy: Option<bool>,
    kicks: OwedKicks,
}

impl<'a> Transports<'a> {
    pub fn new(config: &VmConfig, pages: impl IntoIterator<Item = VirtioPages<'a>>) -> Self {
        let all = config.virtio.iter().zip(pages).map(|(virtio, pages)| {
            let range = virtio.own_window.unwrap_or(config.ram);
            let wiring = Wiring {
                id: virtio.id,
                window: Window { base: range.base.0, size: range.size },
                has_own_window: virtio.own_window.is_some(),
                polled: virtio.is_polled,
            };
            let front = Front::new(wiring, pages.registers, pages.link);
            Transport {
                front,
                registers: pages.registers,
                peer: virtio.peer,
                answer_by: 0,
                was_missed: false,
            }
        });
        Self {
            all: all.collect(),
            absent: 0,
            has_lost_device: false,
            is_guest_on: false,
            is_guest_busy: None,
            kicks: OwedKicks::default(),
        }
    }

    pub fn begin_boot(&mut self, absent: u32) {
        (self.absent, self.has_lost_device, self.is_guest_on) = (absent, false, true);
        self.all.iter_mut().for_each(|it| it.was_missed = false);
    }

    pub fn set_page_bytes(&mut self, page_bytes: u64) {
        self.all.iter_mut().for_each(|it| it.front.set_page_bytes(page_bytes));
    }

    pub fn is_present(&self, index: usize) -> bool {
        index < self.all.len() && self.absent >> index & 1 == 0
    }

    pub fn read(&self, index: usize, offset: usize) -> u32 {
        self.all[index].registers.get(offset)
    }

    pub fn write<H: Clock + Signals>(
        &mut self,
        (index, offset): (usize, usize),
        size: usize,
        value: impl FnOnce(&mut H) -> u64,
        log: &mut Log,
        host: &mut H,
    ) -> Written {
        let front = &mut self.all[index].front;
        // The link has room for one config write.
        if front.is_waiting() && offset >= register::CONFIG {
            return Written::Busy;
        }
        let outcome = front.write(offset, size, || value(host));
        self.follow(index, outcome, log, host);
        if outcome.hold { Written::Hold } else { Written::Done }
    }

    /// One bit for each device whose interrupt line is high.
    pub fn levels(&self) -> u32 {
        self.all.iter().rev().fold(0, |bits, it| bits << 1 | u32::from(it.front.interrupt()))
    }

    pub fn poll(&mut self, peers: u32, log: &mut Log, host: &mut (impl Clock + Signals)) {
        for index in 0..self.all.len() {
            if peers >> self.all[index].peer & 1 != 0 {
                let outcome = self.all[index].front.poll();
                self.follow(index, outcome, log, host);
                let transport = &mut self.all[index];
                // Linux does not look for a device twice, so only a restart gives it this one.
                if transport.was_missed && transport.front.is_served() {
                    (transport.was_missed, self.has_lost_device) = (false, true);
                }
                self.kicks.note(transport, host);
            }
        }
    }

    pub fn set_guest_busy(&mut self, is_busy: bool) {
        if self.is_guest_busy.replace(is_busy) != Some(is_busy) {
            self.all.iter().for_each(|it| it.front.set_guest_busy(is_busy));
        }
    }

    pub fn hand_over(&mut self, host: &mut impl Signals) {
        self.kicks.hand_over(&mut self.all, host);
    }

    pub fn is_waiting(&self, index: usize) -> bool {
        self.all[index].front.is_waiting()
    }

    pub fn stop(&mut self, log: &mut Log, host: &mut (impl Clock + Signals)) {
        self.is_guest_on = false;
        for index in 0..self.all.len() {
            let outcome = self.all[index].front.stop();
            self.follow(index, outcome, log, host);
        }
    }

    /// True if a backend may be using one of the guest's windows.
    pub fn are_lent(&self) -> bool {
        self.all.iter().any(|it| it.front.is_lent())
    }

    pub fn have_stopped(&self) -> bool {
        self.all.iter().all(|it| !it.front.is_waiting())
    }

    pub fn take_loss(&mut self) -> bool {
        core::mem::take(&mut self.has_lost_device)
    }

    /// When [`Self::tick`] next has something to do.
    pub fn deadline(&self) -> u64 {
        let waits = self.all.iter().filter(|it| it.front.expects_answer());
        waits.map(|it| it.answer_by).fold(self.kicks.due.unwrap_or(u64::MAX), u64::min)
    }

    pub fn tick(&mut self, log: &mut Log, host: &mut (impl Clock + Signals)) {
        let now = host.now();
        if self.kicks.due.is_some_and(|due| due <= now) {
            self.hand_over(host);
        }
        for index in 0..self.all.len() {
            let transport = &mut self.all[index];
            if transport.front.expects_answer() && transport.answer_by <= now {
                transport.answer_by = now + ANSWER_SECONDS * host.ticks_per_second();
                let outcome = transport.front.give_up();
                self.follow(index, outcome, log, host);
            }
        }
    }

    fn follow(
        &mut self,
        index: usize,
        outcome: Outcome,
        log: &mut Log,
        host: &mut (impl Clock + Signals),
    ) {
        let transport = &mut self.all[index];
        if outcome.hold {
            transport.was_missed = false;
            transport.answer_by = host.now() + ANSWER_SECONDS * host.ticks_per_second();
        }
        if outcome.wake_bridge {
            host.wake_peer(transport.peer);
        }
        match outcome.fault {
            None => {}
            // A service VM that powers off after its guest takes the backends with it.
            Some(Fault::Backend) if !self.is_guest_on => {}
            Some(Fault::WindowUnused) => log.report_unused_window(index, host),
            Some(fault @ (Fault::Backend | Fault::Unanswered | Fault::Link(_))) => {
                self.has_lost_device |= transport.front.is_started();
                transport.was_missed = fault == Fault::Unanswered
                    && !transport.front.is_started()
                    && !transport.front.is_waiting();
                log.report_failed_device(index, fault, host);
            }
            Some(fault) => log.complain(format_args!("virtio device {index}: {fault}"), host),
        }
    }
}
