//! Booting a VM, stopping it, and what follows a stop.

use console_wire::Event;
use vm_config::{Line, Restart};

use super::Vm;
use crate::counters::Counter;
use crate::{Kernel, boot};

/// How long a guest that has lost a device gets to shut down by itself.
pub(super) const GRACE_SECONDS: u32 = 10;
/// A VM that fails sooner than this after its boot waits longer each time, up to 32 s.
const PROVEN_SECONDS: u64 = 3;
const LONGEST_BACK_OFF: u32 = 8;
/// A VM that reboots without a pause spends one part in this many on being loaded.
const LOADING_PART: u64 = 4;
/// Small, as an emulator takes a thousand times longer over memory that has held code.
const WIPE_BYTES: u64 = 32 << 10;
const WIPES_IN_A_TURN: usize = 64;
const CLEAN_BYTES: u64 = 256 << 10;
const CLEANS_IN_A_TURN: usize = 1024;
/// A turn at either also ends after a 200th of a second. Others then get as long as it took.
const TURNS_PER_SECOND: u64 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum After {
    Off,
    Reboot,
    /// A reboot that the restart policy asks for.
    Restart,
    /// What the board's own start would bring.
    Fresh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Power {
    Off,
    /// `unscrubbed` has a bit for each vCPU that has yet to run the stub in this boot.
    On {
        unscrubbed: u8,
    },
    /// Waiting for the backends to let go of the guest's memory.
    Stopping(After),
    /// Going over its memory in turns. A slot's is wiped for the next occupant. Any other is cleaned
    /// from the caches, or the last boot's lines could land on what the next stores with its MMU off.
    Scrubbing {
        offset: u64,
        next: u64,
        after: After,
    },
    Resting {
        until: u64,
    },
}

impl<K: Kernel> Vm<'_, K> {
    pub(super) fn boot(&mut self) {
        let began = self.kernel.now();
        self.devices.reset(&self.occupant, &mut self.kernel);
        self.gic.reset();
        self.events.iter_mut().for_each(crate::Events::reset);
        let seed = self.kernel.fresh_seed();
        let images =
            self.slot.as_ref().filter(|_| self.is_loaded).map_or(self.images, |slot| slot.images());
        let load = |address, bytes: &[u8]| self.kernel.load(address, bytes);
        let layout = match boot::load(&self.occupant, images, seed, load) {
            Ok(layout) => layout,
            Err(error) => {
                self.devices.log.remark(error, &mut self.kernel);
                return self.stop(After::Off);
            }
        };
        self.devices.set_page_bytes(layout.page_bytes);
        self.devices.log.report(Event::Booting, &mut self.kernel);
        self.counters.add(Counter::Boots, 1);
        (self.power, self.booted_at) = (Power::On { unscrubbed: !0 }, self.kernel.now());
        self.has_warned = false;
        self.kernel.clear_physical_timer();
        self.next_load = began + LOADING_PART * (self.booted_at - began);
        (0..self.config.passthrough_interrupts.len())
            .for_each(|index| self.kernel.unmask_passthrough(index));
        (0..self.config.vcpus).for_each(|vcpu| self.kernel.unmask_timer(vcpu));
        self.start_vcpu(0, layout.kernel, layout.device_tree);
    }

    /// The guest has switched itself off.
    pub(super) fn power_off(&mut self) {
        self.stop(if self.config.restart == Restart::Always { After::Restart } else { After::Off });
    }

    pub(super) fn crash(&mut self) {
        self.devices.log.report(Event::Crashed, &mut self.kernel);
        self.counters.add(Counter::Crashes, 1);
        self.stop(if self.config.restart == Restart::Never { After::Off } else { After::Restart });
    }

    /// Presses the power button, and stops the VM by force if it is still on after `grace` seconds.
    pub(super) fn shut_down(&mut self, grace: u32, after: After) {
        match self.power {
            Power::On { .. } => {
                let deadline =
                    self.kernel.now() + u64::from(grace) * self.kernel.ticks_per_second();
                (self.shutdown, self.is_paused) = (Some((deadline, after)), false);
                self.gic.pulse(Line::PowerButton);
            }
            Power::Off | Power::Scrubbing { after: After::Off, .. } => {}
            Power::Stopping(_) | Power::Scrubbing { .. } | Power::Resting { .. } => {
                self.power = Power::Stopping(after)
            }
        }
    }

    /// A shutdown that was asked for decides what follows, however the VM ends.
    pub(super) fn stop(&mut self, after: After) {
        let asked = self.shutdown.take().map(|(_, after)| after);
        if asked.is_some_and(|after| after != After::Off) {
            self.devices.log.report(Event::Rebooting, &mut self.kernel);
        }
        (0..self.config.vcpus).for_each(|vcpu| self.stop_vcpu(vcpu));
        self.kernel.stop_dma();
        self.devices.stop(&mut self.kernel);
        (self.power, self.is_paused) = (Power::Stopping(asked.unwrap_or(after)), false);
        self.advance_power();
    }

    /// When [`Self::advance_power`] next has something to do.
    pub(super) fn power_deadline(&self) -> u64 {
        match self.power {
            Power::On { .. } => self.shutdown.map_or(u64::MAX, |(deadline, _)| deadline),
            Power::Scrubbing { next: deadline, .. } | Power::Resting { until: deadline } => {
                deadline
            }
            Power::Off | Power::Stopping(_) => u64::MAX,
        }
    }

    pub(super) fn advance_power(&mut self) {
        if self.devices.take_loss()
            && self.shutdown.is_none()
            && self.config.restart != Restart::Never
            && matches!(self.power, Power::On { .. })
        {
            self.devices.log.report(Event::LostDevice, &mut self.kernel);
            self.counters.add(Counter::Crashes, 1);
            self.shut_down(GRACE_SECONDS, After::Restart);
        }
        let deadline = self.power_deadline();
        match self.power {
            Power::Stopping(_) if !self.devices.have_stopped() => {}
            // A backend could put the last occupant's data back in a window.
            Power::Stopping(after) if self.is_wiped_for(after) && self.devices.are_lent() => {}
            Power::Stopping(after) => {
                if after == After::Off {
                    self.devices.log.report(Event::PoweredOff, &mut self.kernel);
                }
                self.scrub(0, after)
            }
            _ if deadline == u64::MAX || deadline > self.kernel.now() => {}
            Power::Scrubbing { offset, after, .. } => self.scrub(offset, after),
            Power::Resting { .. } => self.boot(),
            Power::On { .. } | Power::Off => {
                self.devices.log.report(Event::Forced, &mut self.kernel);
                self.stop(After::Off);
            }
        }
    }

    fn is_wiped_for(&self, after: After) -> bool {
        self.slot.is_some() && matches!(after, After::Off | After::Fresh)
    }

    fn scrub(&mut self, mut offset: u64, after: After) {
        let (work, bytes, count): (fn(&mut K, u64, u64) -> bool, _, _) = match after {
            _ if self.is_wiped_for(after) => (K::wipe, WIPE_BYTES, WIPES_IN_A_TURN),
            After::Off => return self.go_on(after),
            _ => (K::clean, CLEAN_BYTES, CLEANS_IN_A_TURN),
        };
        let (began, second) = (self.kernel.now(), self.kernel.ticks_per_second());
        let mut now = began;
        for _ in 0..count {
            if !work(&mut self.kernel, offset, bytes) {
                return self.go_on(after);
            }
            (offset, now) = (offset + bytes, self.kernel.now());
            if now - began >= second / TURNS_PER_SECOND {
                break;
            }
        }
        let next = now + (now - began).max(second / 1000);
        self.power = Power::Scrubbing { offset, next, after };
    }

    /// A service VM that is off has no backends, which its guests are waiting to hear.
    pub(super) fn answer_for_bridge(&mut self) {
        if let (Power::Off, Some(events)) = (self.power, &self.events) {
            events.confirm_resets(&mut self.kernel);
        }
    }

    pub(super) fn go_on(&mut self, after: After) {
        match after {
            After::Fresh if !self.config.waits_for_manager => self.boot(),
            After::Fresh => {
                self.power = Power::Off;
                self.devices.log.report(Event::PoweredOff, &mut self.kernel);
            }
            After::Off => {
                self.power = Power::Off;
                self.answer_for_bridge();
            }
            After::Reboot if self.kernel.now() >= self.next_load => self.boot(),
            After::Reboot => self.power = Power::Resting { until: self.next_load },
            After::Restart => {
                let (now, second) = (self.kernel.now(), self.kernel.ticks_per_second());
                let is_quick = now - self.booted_at < PROVEN_SECONDS * second;
                self.quick_restarts =
                    if is_quick { (self.quick_restarts + 1).min(LONGEST_BACK_OFF) } else { 0 };
                let pause = if is_quick { (second / 8) << self.quick_restarts } else { 0 };
                self.power = Power::Resting { until: self.next_load.max(now + pause) };
            }
        }
    }
}
