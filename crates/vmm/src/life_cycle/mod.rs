//! Booting a VM, stopping it, and what follows a stop. The policy is the same on every [`Host`].

mod host;
mod state;

use console_wire::{Event, Ring, event};
pub use host::{Host, Scrub};
pub use state::{After, Life, Power};
use vm_config::{Restart, Start};
use vm_control::keeper;
use vm_control::post::Post;

use crate::Clock;

/// How long a guest that has lost a device gets to shut down by itself.
const GRACE_SECONDS: u32 = 10;
/// The same for one that the host tool has asked to.
const HOST_GRACE_SECONDS: u32 = 60;
/// A VM that is still booting does not notice its power button, so that is pressed again.
const PRESS_SECONDS: u64 = 3;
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
const LOOKS_FOR_NOTICE_PER_SECOND: u64 = 20;

/// What can happen to a VM. Every [`Host`] has these.
pub trait LifeCycle<'a>: Host<'a> + Sized {
    /// The board has started.
    fn power_on(&mut self) {
        go_on(self, After::Fresh);
    }

    /// An earlier VMM has died, and left the VM in any state.
    fn recover(&mut self) {
        report(self, Event::remark("its VMM has been restarted"));
        fail(self, After::Fresh);
    }

    fn boot(&mut self) {
        let began = now(self);
        if self.devices().0.awaits_notice(began) {
            let until = began + second(self) / LOOKS_FOR_NOTICE_PER_SECOND;
            self.life().power = Power::Resting { until };
            return;
        }
        if let Err(error) = self.start_guest() {
            report(self, Event::remark(error));
            return stop(self, After::Off);
        }
        report(self, Event::Booting);
        self.devices().0.post.map(Post::note_boot);
        let (booted_at, life) = (now(self), self.life());
        (life.power, life.booted_at) = (Power::On, booted_at);
        life.next_load = began + LOADING_PART * (booted_at - began);
        life.boots += 1;
    }

    /// The guest has switched itself off.
    fn power_off(&mut self) {
        let is_wanted = self.life().restart == Restart::Always;
        stop(self, if is_wanted { After::Restart } else { After::Off });
    }

    /// The guest has reset itself.
    fn reboot(&mut self) {
        report(self, Event::Rebooting);
        stop(self, After::Reboot);
    }

    fn crash(&mut self) {
        fail(self, After::Restart);
    }

    /// Presses the power button, and stops the VM by force if it is still on after `grace` seconds.
    fn shut_down(&mut self, grace: u32, after: After) {
        match self.life().power {
            Power::On => {
                let deadline = now(self) + u64::from(grace) * second(self);
                self.life().shutdown = Some((deadline, after));
                press(self);
            }
            Power::Off | Power::Scrubbing { after: After::Off, .. } => {}
            Power::Stopping(_) | Power::Scrubbing { .. } | Power::Resting { .. } => {
                self.life().power = Power::Stopping(after)
            }
        }
    }

    /// Takes what the host tool has sent. True if it asks for the counters.
    fn serve_requests(&mut self) -> bool {
        if self.life().power == Power::Off {
            let (devices, kernel) = self.devices();
            devices.drop_input(kernel);
        }
        let mut wants_counters = false;
        for _ in 0..Ring::CAPACITY {
            match self.devices().0.log.next_request() {
                Some(event::REQUEST_SHUTDOWN) if self.life().obeys_host => {
                    self.shut_down(HOST_GRACE_SECONDS, After::Off)
                }
                Some(request) => wants_counters |= request == event::REQUEST_COUNTERS,
                None => break,
            }
        }
        wants_counters
    }

    /// For when the devices' deadline has come.
    fn tick(&mut self, now: u64) {
        if self.devices().0.post.is_some_and(Post::take_order_to_stop) {
            self.shut_down(keeper::GRACE_SECONDS, After::Off);
        }
        let is_held = self.is_holding_guest();
        let (devices, kernel) = self.devices();
        devices.tick(kernel);
        // A guest that we are holding back cannot see to its watchdog.
        if is_held {
            // The extra second keeps a short period from waking us without pause.
            devices.watchdog.refresh(now + kernel.ticks_per_second());
        } else if devices.watchdog.has_expired(now) {
            report(self, Event::remark("its watchdog ran out"));
            self.crash();
        }
    }

    /// For when a bridge may have answered, or [`Life::deadline`] may have come.
    fn advance(&mut self) {
        if self.devices().0.virtio.take_loss()
            && let life @ Life { power: Power::On, shutdown: None, .. } = self.life()
            && life.restart != Restart::Never
        {
            count_crash(self);
            report(self, Event::LostDevice);
            self.shut_down(GRACE_SECONDS, After::Restart);
        }
        let (power, deadline) = (self.life().power, self.life().deadline());
        match power {
            Power::Stopping(_) if !self.devices().0.have_stopped() => {}
            // A backend could put the last occupant's data back in a window.
            Power::Stopping(after)
                if self.life().is_wiped_for(after) && self.devices().0.virtio.are_lent() => {}
            Power::Stopping(after) => {
                if after == After::Off {
                    report(self, Event::PoweredOff);
                }
                scrub(self, 0, after)
            }
            _ if deadline == u64::MAX || deadline > now(self) => {}
            Power::Scrubbing { offset, after, .. } => scrub(self, offset, after),
            Power::Resting { .. } => self.boot(),
            Power::On if self.life().shutdown.is_some_and(|(end, _)| end > deadline) => press(self),
            Power::On | Power::Off => {
                report(self, Event::Forced);
                stop(self, After::Off);
            }
        }
    }
}

impl<'a, H: Host<'a>> LifeCycle<'a> for H {}

fn now<'a>(host: &mut impl Host<'a>) -> u64 {
    host.devices().1.now()
}

fn second<'a>(host: &mut impl Host<'a>) -> u64 {
    host.devices().1.ticks_per_second()
}

fn report<'a>(host: &mut impl Host<'a>, event: Event) {
    let (devices, kernel) = host.devices();
    devices.log.report(event, kernel);
}

fn press<'a>(host: &mut impl Host<'a>) {
    host.life().next_press = now(host) + PRESS_SECONDS * second(host);
    host.press_power_button();
}

fn count_crash<'a>(host: &mut impl Host<'a>) {
    host.life().crashes += 1;
    host.devices().0.post.map(Post::note_crash);
}

/// `after` follows, unless the VM is never to be restarted.
fn fail<'a>(host: &mut impl Host<'a>, after: After) {
    report(host, Event::Crashed);
    count_crash(host);
    let is_final = host.life().restart == Restart::Never;
    stop(host, if is_final { After::Off } else { after });
}

/// A shutdown that was asked for decides what follows, however the VM ends.
fn stop<'a>(host: &mut impl Host<'a>, after: After) {
    let asked = host.life().shutdown.take().map(|(_, after)| after);
    if asked.is_some_and(|after| after != After::Off) {
        report(host, Event::Rebooting);
    }
    host.halt_guest();
    let (devices, kernel) = host.devices();
    devices.stop(kernel);
    host.life().power = Power::Stopping(asked.unwrap_or(after));
    host.advance();
}

fn scrub<'a>(host: &mut impl Host<'a>, mut offset: u64, after: After) {
    let (work, bytes, count) = match after {
        _ if host.life().is_wiped_for(after) => (Scrub::Wipe, WIPE_BYTES, WIPES_IN_A_TURN),
        After::Off => return go_on(host, after),
        _ => (Scrub::Clean, CLEAN_BYTES, CLEANS_IN_A_TURN),
    };
    let (began, second) = (now(host), second(host));
    let mut ended = began;
    for _ in 0..count {
        if !host.scrub(work, offset, bytes) {
            return go_on(host, after);
        }
        (offset, ended) = (offset + bytes, now(host));
        if ended - began >= second / TURNS_PER_SECOND {
            break;
        }
    }
    let next = ended + (ended - began).max(second / 1000);
    host.life().power = Power::Scrubbing { offset, next, after };
}

fn go_on<'a>(host: &mut impl Host<'a>, after: After) {
    let (now, second, life) = (now(host), second(host), host.life());
    match after {
        After::Fresh if life.start == Start::ByItsVmm => host.boot(),
        After::Fresh => {
            life.power = Power::Off;
            if life.start == Start::OnRequest {
                report(host, Event::PoweredOff);
            }
            host.devices().0.post.map(Post::note_off);
        }
        After::Off => {
            life.power = Power::Off;
            host.devices().0.post.map(Post::note_off);
            host.stay_off();
        }
        After::Reboot if now >= life.next_load => host.boot(),
        After::Reboot => life.power = Power::Resting { until: life.next_load },
        After::Restart => {
            let is_quick = now - life.booted_at < PROVEN_SECONDS * second;
            life.quick_restarts =
                if is_quick { (life.quick_restarts + 1).min(LONGEST_BACK_OFF) } else { 0 };
            let pause = if is_quick { (second / 8) << life.quick_restarts } else { 0 };
            life.power = Power::Resting { until: life.next_load.max(now + pause) };
        }
    }
}
