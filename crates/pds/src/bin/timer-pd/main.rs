//! Owns the board's timer, source of entropy and serial number, and serves the VMMs with them.
//! It also has the board's watchdog and reset.
#![no_std]
#![no_main]

extern crate alloc;

mod alarm;
mod board;

use core::sync::atomic::Ordering::Relaxed;

use console_wire::Event;
use microkit_rt::{Channel, Handler, Invocations, cpu};
use pds::mapped;
use vm_config::pd::{Alarm, Entropy, TimerSetup, channel};

microkit_rt::protection_domain!(Timer::new());

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    pds::report_panic(info)
}

struct Timer {
    labels: Invocations,
    setup: TimerSetup,
    board: Option<board::Board>,
    /// One bit for each VMM that has an alarm set.
    waiting: u64,
    deadlines: [u64; 64],
    /// What the alarm was last set to.
    armed: Option<u64>,
    /// A guest has touched the alarm, so the fast tick has taken its place.
    is_alarm_lost: bool,
}

fn read_entropy(source: Entropy) -> Option<&'static [u8]> {
    match source {
        Entropy::FirmwareFact { address } => mapped::firmware_fact(address),
        Entropy::DeviceTree { address, size } => {
            let tree = fdt::Fdt::new(mapped::firmware_data(address, size)).ok()?;
            Some(tree.find_node("/chosen")?.property("rng-seed")?.value)
        }
    }
}

impl Timer {
    fn new() -> Self {
        let (labels, mut setup) = pds::start::<TimerSetup>();
        let entropy = setup.entropy.and_then(read_entropy);
        let serial_number = setup.serial_number.and_then(mapped::firmware_fact);
        (0..setup.vms).for_each(|vm| mapped::timer_page(vm).fill(entropy, serial_number, vm));
        let mut timer = Self {
            labels,
            board: setup.keeper.take().map(|keeper| board::Board::new(keeper, setup.vms)),
            setup,
            waiting: 0,
            deadlines: [0; _],
            armed: None,
            is_alarm_lost: false,
        };
        alarm::set(timer.setup.alarm, None);
        timer.notified(1 << channel::INTERRUPT);
        timer
    }

    fn ring_and_rearm(&mut self) {
        let now = cpu::counter();
        self.board.iter_mut().for_each(|board| board.attend(now));
        for vmm in vmm::set_bits(self.waiting).filter(|&vmm| self.deadlines[vmm] <= now) {
            self.waiting &= !(1 << vmm);
            Channel(vmm).notify();
        }
        let is_shared = matches!(self.setup.alarm, Alarm::ArmPhysical);
        if is_shared && !self.is_alarm_lost && cpu::physical_timer() != self.armed {
            pds::log(&Event::remark(
                "a guest has set the physical timer; a 1 ms tick takes its place",
            ));
            self.is_alarm_lost = true;
            Channel(channel::FAST_TICK).notify();
        }
        // A lost alarm is still cleared each time, so that it keeps nothing of a guest's.
        let earliest = vmm::set_bits(self.waiting).map(|vmm| self.deadlines[vmm]).min();
        self.armed = earliest.filter(|_| !self.is_alarm_lost);
        alarm::set(self.setup.alarm, self.armed);
    }
}

impl Handler for Timer {
    fn notified(&mut self, channels: u64) {
        for vmm in vmm::set_bits(channels).take_while(|&channel| channel < self.setup.vms) {
            self.waiting |= 1 << vmm;
            self.deadlines[vmm] = mapped::timer_page(vmm).deadline.load(Relaxed);
        }
        self.ring_and_rearm();
        if channels >> channel::INTERRUPT & 1 != 0 && !self.is_alarm_lost {
            Channel(channel::INTERRUPT).ack_irq(&self.labels);
        }
    }
}
