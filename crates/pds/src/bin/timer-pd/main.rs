//! Owns the board's timer, clock and source of entropy, and serves the VMMs with them. It is also
//! their parent.
#![no_std]
#![no_main]

mod alarm;
mod seeds;
mod supervisor;

use microkit_rt::{Channel, Fault, Handler, Invocations, Reply, cpu};
use pds::mapped;
use seeds::Seeds;
use supervisor::Supervisor;
use vm_config::pd::{Alarm, Rtc, TimerSetup, channel, timer_call};

microkit_rt::protection_domain!(Timer::new());

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    pds::report_panic(info)
}

struct Timer {
    labels: Invocations,
    setup: TimerSetup,
    seeds: Option<Seeds>,
    /// One bit for each VMM that has an alarm set.
    waiting: u64,
    deadlines: [u64; 64],
    /// What the alarm was last set to.
    armed: Option<u64>,
    /// A guest has touched the alarm, so the fast tick has taken its place.
    is_alarm_lost: bool,
    supervisor: Supervisor,
}

impl Timer {
    fn new() -> Self {
        let (labels, setup) = pds::start::<TimerSetup>();
        let seeds = setup.entropy.and_then(Seeds::new);
        let mut timer = Self {
            labels,
            setup,
            seeds,
            waiting: 0,
            deadlines: [0; _],
            armed: None,
            is_alarm_lost: false,
            supervisor: Supervisor::default(),
        };
        alarm::set(timer.setup.alarm, None);
        timer.notified(1 << channel::INTERRUPT);
        timer
    }

    fn ring_and_rearm(&mut self) {
        let now = cpu::counter();
        for vmm in vmm::set_bits(self.waiting).filter(|&vmm| self.deadlines[vmm] <= now) {
            self.waiting &= !(1 << vmm);
            Channel(vmm).notify();
        }
        if self.is_alarm_lost {
            return;
        } else if matches!(self.setup.alarm, Alarm::ArmPhysical)
            && cpu::physical_timer() != self.armed
        {
            pds::log("a guest has set the physical timer; a 1 ms tick takes its place");
            self.is_alarm_lost = true;
            return Channel(channel::FAST_TICK).notify();
        }
        self.armed = vmm::set_bits(self.waiting).map(|vmm| self.deadlines[vmm]).min();
        alarm::set(self.setup.alarm, self.armed);
    }
}

impl Handler for Timer {
    fn notified(&mut self, channels: u64) {
        self.ring_and_rearm();
        if channels >> channel::INTERRUPT & 1 != 0 && !self.is_alarm_lost {
            Channel(channel::INTERRUPT).ack_irq(&self.labels);
        }
    }

    fn faulted(&mut self, vmm: usize, fault: Fault) -> Reply {
        self.supervisor.restart(vmm, &self.setup.vms[vmm], fault, &self.labels);
        Reply::None
    }

    fn called(&mut self, Channel(vmm): Channel, label: u64, argument: u64) -> Reply {
        let words = match label {
            timer_call::SET_ALARM => {
                self.waiting |= 1 << vmm;
                self.deadlines[vmm] = argument;
                self.ring_and_rearm();
                None
            }
            timer_call::WALL_CLOCK => self
                .setup
                .rtc
                .map(|Rtc::Pl031 { address }| [mapped::device(address).read(0).into(), 0, 0, 0]),
            timer_call::SEED => self.seeds.as_mut().map(Seeds::next),
            timer_call::SUPERVISE => self.supervisor.adopt(vmm, argument).then_some([0; _]),
            _ => None,
        };
        words.map_or(Reply::Empty, Reply::Words)
    }
}
