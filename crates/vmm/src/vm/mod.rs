//! One VM: its vCPUs, its interrupt controller and its devices, driven by events.

mod exits;
mod power;

use console_wire::event;
use vm_config::{Line, MAX_VCPUS, Trigger, VmConfig};

use crate::boot::Images;
use crate::counters::{Counter, Counters};
use crate::devices::{Devices, Target};
use crate::gic::Gic;
use crate::{Events, Kernel, set_bits};
use power::Power;

/// Waking early for a timer keeps other VMs waiting for a 5,000th of a second at most.
const LONGEST_SPINS_PER_SECOND: u64 = 5000;

/// What has signalled the VMM.
#[derive(Clone, Copy, Debug, Default)]
pub struct Notifications {
    pub alarm: bool,
    pub console: bool,
    pub peers: u32,
    pub passthrough: u32,
}

/// What the caller of [`Vm::handle_exit`] has to do with the vCPU.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    /// Let it go on where it stopped. A reply does that at no extra cost.
    Reply,
    /// Nothing: it has been resumed already, or is to stay stopped.
    Handled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Vcpu {
    Off,
    Running,
    /// Asleep until an interrupt or a deadline.
    Parked {
        until: u64,
    },
    /// Stopped until a device's bridge has answered.
    Held(Target),
}

pub struct Vm<'a, K> {
    pub kernel: K,
    config: &'a VmConfig,
    images: Images<'a>,
    devices: Devices<'a>,
    /// Present in a service VM.
    events: Option<Events<'a>>,
    gic: Gic,
    vcpus: [Vcpu; MAX_VCPUS],
    /// Where a vCPU that sleeps in a hypercall goes on. Setting that when it wakes saves a call.
    resume_at: Option<u64>,
    power: Power,
    /// The deadline that the timer PD has from us.
    alarm: u64,
    /// How late alarms have been arriving, and so how early to ask for one.
    lateness: u64,
    counters: Counters,
}

impl<'a, K: Kernel> Vm<'a, K> {
    pub fn start(
        kernel: K,
        config: &'a VmConfig,
        images: Images<'a>,
        devices: Devices<'a>,
        events: Option<Events<'a>>,
    ) -> Self {
        let mut vm = Self {
            kernel,
            config,
            images,
            devices,
            events,
            gic: Gic::new(config.vcpus, config.lines()),
            vcpus: [Vcpu::Off; MAX_VCPUS],
            resume_at: None,
            power: Power::Off,
            alarm: u64::MAX,
            lateness: 0,
            counters: Counters::default(),
        };
        if let Some(seconds) = vm.kernel.wall_clock() {
            vm.devices.set_wall_clock(seconds, &vm.kernel);
        }
        vm.boot();
        vm
    }

    pub fn handle_notifications(&mut self, notifications: Notifications) {
        let Notifications { alarm, console, peers, passthrough } = notifications;
        if peers != 0 {
            self.devices.poll(peers, &mut self.kernel);
        }
        match &mut self.events {
            Some(events)
                if peers | passthrough == 0
                    && !(alarm && events.doze_until() <= self.kernel.now()) => {}
            Some(events) => {
                events.raise(passthrough);
                events.stop_dozing(&mut self.kernel);
                match &mut self.vcpus[0] {
                    _ if !events.are_pending() => {}
                    _ if !events.is_polling() => self.gic.pulse(Line::Upcall),
                    Vcpu::Parked { until } => *until = 0,
                    _ => {}
                }
            }
            None => set_bits(passthrough).for_each(|index| self.pass_interrupt(index)),
        }
        if alarm {
            self.note_alarm();
            self.devices.tick(&mut self.kernel);
        }
        if console {
            self.serve_console();
        }
        self.finish_stopping();
        self.gic.set_levels(self.devices.levels());
        self.settle();
    }

    fn note_alarm(&mut self) {
        let late = self.kernel.now().saturating_sub(core::mem::replace(&mut self.alarm, u64::MAX));
        // A service VM's timers are not worth spinning for.
        if self.events.is_none() {
            let late = late.min(self.kernel.ticks_per_second() / LONGEST_SPINS_PER_SECOND);
            self.lateness = (7 * self.lateness + late) / 8;
        }
    }

    fn pass_interrupt(&mut self, index: usize) {
        let trigger = self.config.passthrough_interrupts[index];
        match trigger {
            Trigger::Level => self.gic.forward(0, Line::Passthrough(index, trigger)),
            Trigger::Edge => {
                self.gic.pulse(Line::Passthrough(index, trigger));
                self.kernel.unmask_passthrough(index);
            }
        }
    }

    fn serve_console(&mut self) {
        if self.power == Power::Off {
            self.devices.reset_uarts(&mut self.kernel);
        }
        if core::iter::from_fn(|| self.devices.next_request())
            .take(console_wire::Ring::CAPACITY as usize)
            .filter(|&request| request == event::REQUEST_COUNTERS)
            .count()
            != 0
        {
            let line = format_args!("{}{}", event::COUNTERS, self.counters);
            self.devices.log(line, &mut self.kernel);
        }
    }

    /// Ends every event: delivers interrupts, wakes the vCPUs that are due, and arms the alarm.
    fn settle(&mut self) {
        let mut deadline = self.devices.deadline(&self.kernel);
        for vcpu in 0..self.config.vcpus {
            if self.vcpus[vcpu] == Vcpu::Off {
                continue;
            }
            let injected = self.gic.deliver(vcpu, |slot, irq| self.kernel.inject(vcpu, slot, irq));
            self.counters.add(Counter::Interrupts, injected);
            match self.vcpus[vcpu] {
                Vcpu::Parked { until }
                    if injected == 0 && until != 0 && until > self.kernel.now() + self.lateness =>
                {
                    if until != u64::MAX {
                        deadline = deadline.min(until - self.lateness);
                    }
                }
                Vcpu::Held(target) if self.devices.is_waiting(target) => {}
                state @ (Vcpu::Parked { .. } | Vcpu::Held(_)) => {
                    if let (Vcpu::Parked { until: until @ 1.. }, 0) = (state, injected) {
                        self.kernel.spin_until(until);
                    }
                    self.vcpus[vcpu] = Vcpu::Running;
                    match self.resume_at.take() {
                        Some(pc) => self.kernel.write_registers(vcpu, &[pc], true),
                        None => self.kernel.resume(vcpu),
                    }
                }
                Vcpu::Off | Vcpu::Running => {}
            }
        }
        let is_idle = !self.vcpus.contains(&Vcpu::Running);
        match &mut self.events {
            Some(events) if is_idle => deadline = deadline.min(events.doze_until()),
            Some(events) => events.stop_dozing(&mut self.kernel),
            None => {}
        }
        // An alarm that is too early costs one wake-up; moving it would cost a call each time.
        if deadline < self.alarm {
            self.alarm = deadline;
            self.counters.add(Counter::Alarms, 1);
            self.kernel.set_alarm(deadline);
        }
        if is_idle {
            self.devices.hand_over(&mut self.kernel);
        }
    }
}
