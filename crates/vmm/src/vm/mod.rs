//! One VM: its vCPUs, its interrupt controller and its devices, driven by events.

mod debug;
mod exits;
mod orders;
mod power;
mod spares;
mod vcpus;

use console_wire::Event;
use console_wire::event::COUNTERS;
use spares::Errand;
use vm_config::{Line, MAX_VCPUS, Trigger, VmConfig, spare};

use crate::boot::Images;
use crate::counters::{Counter, Counters};
use crate::devices::{Devices, Target};
use crate::gic::Gic;
use crate::life_cycle::{Life, LifeCycle};
use crate::share::Share;
use crate::{Events, InterruptController, Kernel, Slot, set_bits};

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
    /// It spins on a lock, and has stepped aside so that the holder runs.
    Yielding {
        until: u64,
    },
    /// Stopped until a device's bridge has answered.
    Held(Target),
    AwaitingSpare(Errand),
    /// The spare has run.
    Due(Errand),
}

impl Vcpu {
    fn is_busy(self) -> bool {
        matches!(self, Self::Running | Self::AwaitingSpare(_))
    }
}

/// What a VM is made of.
pub struct Parts<'a> {
    pub config: &'a VmConfig,
    pub images: Images<'a>,
    pub devices: Devices<'a>,
    /// For a service VM.
    pub events: Option<Events<'a>>,
    /// For a managed guest.
    pub slot: Option<Slot<'a>>,
}

pub struct Vm<'a, K, I = Gic> {
    pub kernel: K,
    config: &'a VmConfig,
    /// The same, less what its manager has left out.
    occupant: VmConfig,
    images: Images<'a>,
    /// The occupant's images are the slot's.
    is_loaded: bool,
    /// What its manager calls the occupant.
    label: u64,
    devices: Devices<'a>,
    events: Option<Events<'a>>,
    slot: Option<Slot<'a>>,
    interrupts: I,
    vcpus: [Vcpu; MAX_VCPUS],
    /// Where a vCPU that sleeps in a hypercall goes on. Setting that when it wakes saves a call.
    resume_at: Option<u64>,
    /// Each vCPU's `MDSCR_EL1`.
    debug_controls: [u32; MAX_VCPUS],
    step: Option<debug::Step>,
    /// The log says, for this boot, that the breakpoint registers do nothing.
    has_warned: bool,
    /// One bit for each vCPU that has yet to run the stub in this boot.
    unscrubbed: u8,
    life: Life,
    is_paused: bool,
    share: Share,
    /// When the last event ended, if it left a vCPU running.
    awake_since: Option<u64>,
    /// The deadline that the timer PD has from us.
    alarm: u64,
    /// How late alarms have been arriving, and so how early to ask for one.
    lateness: u64,
    counters: Counters,
}

impl<'a, K: Kernel, I: InterruptController> Vm<'a, K, I> {
    /// With `is_successor`, an earlier VMM has died and left the VM in any state.
    pub fn start(kernel: K, parts: Parts<'a>, is_successor: bool) -> Self {
        let Parts { config, images, devices, events, slot } = parts;
        let mut vm = Self {
            kernel,
            config,
            images,
            devices,
            events,
            slot,
            occupant: config.clone(),
            is_loaded: false,
            label: 0,
            is_paused: false,
            share: Share::default(),
            awake_since: None,
            interrupts: I::new(config),
            vcpus: [Vcpu::Off; MAX_VCPUS],
            resume_at: None,
            debug_controls: [0; MAX_VCPUS],
            step: None,
            has_warned: false,
            unscrubbed: 0,
            life: Life::new(config),
            alarm: u64::MAX,
            lateness: 0,
            counters: Counters::default(),
        };
        if let Some(seconds) = vm.kernel.wall_clock() {
            vm.devices.set_wall_clock(seconds, &vm.kernel);
        }
        if is_successor {
            vm.take_over();
        } else {
            vm.power_on();
        }
        vm.settle(vm.kernel.now());
        vm
    }

    fn take_over(&mut self) {
        for vcpu in 0..self.config.vcpus {
            self.kernel.suspend(vcpu);
            self.interrupts.take_over(vcpu, &mut self.kernel);
        }
        self.config.vcpus_with_spares().for_each(|vcpu| self.kernel.suspend(spare(vcpu)));
        self.set_demoted(false);
        self.recover();
    }

    /// Only on the VMM's core, as that is where the VMM's time goes.
    fn set_demoted(&mut self, is_demoted: bool) {
        let spares = self.config.vcpus_with_spares().take(1).map(spare);
        let vcpus = (0..self.config.vcpus).filter(|&vcpu| !self.config.is_remote(vcpu));
        vcpus.chain(spares).for_each(|vcpu| self.kernel.set_demoted(vcpu, is_demoted));
    }

    /// True while the VM is paused, or another of its vCPUs is being stepped.
    fn is_kept_waiting(&self, vcpu: usize) -> bool {
        self.is_paused || self.step.is_some_and(|step| step.vcpu != vcpu)
    }

    /// Starts every event, and returns the time.
    fn begin(&mut self) -> u64 {
        let now = self.kernel.now();
        self.counters.add(Counter::AwakeTicks, self.awake_since.map_or(0, |since| now - since));
        now
    }

    pub fn handle_notifications(&mut self, notifications: Notifications) {
        let Notifications { alarm, console, peers, passthrough } = notifications;
        let began = self.begin();
        if peers != 0 {
            self.devices.poll(peers, &mut self.kernel);
            self.serve_manager(peers);
            let rung =
                self.config.regions.iter().enumerate().filter(|(_, it)| peers >> it.peer & 1 != 0);
            rung.for_each(|(index, _)| self.interrupts.pulse(Line::Doorbell(index)));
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
                    _ if !events.is_polling() => self.interrupts.pulse(Line::Upcall),
                    Vcpu::Parked { until } => *until = 0,
                    _ => {}
                }
            }
            None => set_bits(passthrough).for_each(|index| self.pass_interrupt(index)),
        }
        if alarm {
            self.note_alarm(began);
            self.tick(began);
        }
        if console && self.serve_requests() {
            self.devices.log.report(Event::Counters(self.counts()), &mut self.kernel);
        }
        self.advance();
        if peers != 0 {
            self.answer_for_bridge();
        }
        self.interrupts.set_levels(self.devices.levels());
        self.settle(began);
    }

    fn note_alarm(&mut self, now: u64) {
        let late = now.saturating_sub(core::mem::replace(&mut self.alarm, u64::MAX));
        // A service VM's timers are not worth spinning for.
        if self.events.is_none() {
            let late = late.min(self.kernel.ticks_per_second() / LONGEST_SPINS_PER_SECOND);
            self.lateness = (7 * self.lateness + late) / 8;
        }
    }

    fn pass_interrupt(&mut self, index: usize) {
        let trigger = self.config.passthrough_interrupts[index];
        match trigger {
            Trigger::Level => self.interrupts.forward(0, Line::Passthrough(index, trigger)),
            Trigger::Edge => {
                self.interrupts.pulse(Line::Passthrough(index, trigger));
                self.kernel.unmask_passthrough(index);
            }
        }
    }

    fn counts(&self) -> [u64; COUNTERS.len()] {
        let mut counters = self.counters;
        counters.add(Counter::Boots, self.life.boots);
        counters.add(Counter::Crashes, self.life.crashes);
        counters.0
    }

    /// Ends every event: delivers interrupts, wakes the vCPUs that are due, and arms the alarm.
    fn settle(&mut self, began: u64) {
        self.carry_out_due_errands();
        let mut deadline = self.devices.deadline(&self.kernel).min(self.life.deadline());
        for vcpu in 0..self.config.vcpus {
            if self.vcpus[vcpu] == Vcpu::Off || self.is_kept_waiting(vcpu) {
                continue;
            }
            let injected = self.interrupts.deliver(vcpu, &mut self.kernel);
            self.counters.add(Counter::Interrupts, injected);
            match self.vcpus[vcpu] {
                Vcpu::Parked { until }
                    if injected == 0 && until != 0 && until > self.kernel.now() + self.lateness =>
                {
                    if until != u64::MAX {
                        deadline = deadline.min(until - self.lateness);
                    }
                }
                // Never early: spinning here would keep the holder from its turn.
                Vcpu::Yielding { until } if injected == 0 && until > self.kernel.now() => {
                    deadline = deadline.min(until)
                }
                Vcpu::Held(target) if self.devices.is_waiting(target) => {}
                state @ (Vcpu::Parked { .. } | Vcpu::Yielding { .. } | Vcpu::Held(_)) => {
                    if let (Vcpu::Parked { until: until @ 1.. }, 0) = (state, injected) {
                        self.kernel.spin_until(until);
                    }
                    self.vcpus[vcpu] = Vcpu::Running;
                    match self.resume_at.take() {
                        Some(pc) => self.kernel.write_registers(vcpu, &[pc], true),
                        None => self.kernel.resume(vcpu),
                    }
                }
                Vcpu::Off | Vcpu::Running | Vcpu::AwaitingSpare(_) | Vcpu::Due(_) => {}
            }
        }
        let is_idle = !self.vcpus.iter().any(|state| state.is_busy());
        let has_idle_vcpu = self.vcpus.iter().any(|state| matches!(state, Vcpu::Parked { .. }));
        self.devices.virtio.set_guest_busy(!is_idle && !has_idle_vcpu);
        match &mut self.events {
            Some(events) if is_idle => deadline = deadline.min(events.doze_until()),
            Some(events) => events.stop_dozing(&mut self.kernel),
            None => {}
        }
        let now = self.kernel.now();
        self.awake_since = (!is_idle).then_some(now);
        self.counters.add(Counter::VmmTicks, now - began);
        if self.config.shares_vmm_core
            && let Some(is_demoted) = self.share.charge(began, now, self.kernel.ticks_per_second())
        {
            self.set_demoted(is_demoted);
        }
        deadline = deadline.min(self.share.demoted_until.unwrap_or(u64::MAX));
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
