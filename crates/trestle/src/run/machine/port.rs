//! What the tool knows of one VM or PD, from its three streams.

use std::collections::VecDeque;
use std::time::Instant;

use console_wire::agent::{self, MAIN_SESSION, Reply, Session};
use console_wire::{Event, event};

use super::Member;
use crate::run::console_shell::{ConsoleShell, Heard};

const LOST_VMM: &str = "has lost its VMM";
pub const WINDOW_UNUSED: Phase =
    Phase::Broken("cannot use its window; set shared_memory = \"all\"");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Up,
    GoingDown,
    Off,
    Broken(&'static str),
}

pub struct Port {
    pub member: Member,
    pub phase: Phase,
    /// How it failed while it was up, if it has since the last command began.
    pub failure: Option<&'static str>,
    /// Its agent is up, but something in its start has failed or is not ready.
    pub has_failed_to_start: bool,
    /// A device whose backend has failed in this boot of the VM.
    pub failed_device: Option<usize>,
    pub replies: VecDeque<Reply>,
    pub counters: Option<[u64; event::COUNTERS.len()]>,
    /// Stands in for the agent of a guest that has its own kernel.
    pub shell: Option<ConsoleShell>,
    /// When its console was last heard, or found silent.
    pub stirred: Instant,
    /// Its kernel has begun to report a panic, and has yet to reset.
    pub is_panicking: bool,
    /// Its shell has answered since it last failed. Between commands it counts as starting.
    has_had_shell: bool,
    agent: agent::Reader,
    log: event::Reader,
}

impl Port {
    pub fn new(member: Member) -> Self {
        Self {
            member,
            phase: Phase::Starting,
            failure: None,
            has_failed_to_start: false,
            failed_device: None,
            replies: VecDeque::new(),
            counters: None,
            shell: None,
            stirred: Instant::now(),
            is_panicking: false,
            has_had_shell: false,
            agent: agent::Reader::default(),
            log: event::Reader::default(),
        }
    }

    /// The board has been reset, so a command that was running has failed.
    pub fn start_again(&mut self) {
        let shell = self.shell.as_ref().map(|_| ConsoleShell::default());
        let failure = Some("has been reset with the board");
        *self = Self { shell, failure, ..Self::new(self.member.clone()) };
    }

    pub fn is_alive(&self) -> bool {
        !matches!(self.phase, Phase::Off | Phase::Broken(_))
    }

    fn takes_commands(&self) -> bool {
        self.member.has_agent || self.shell.is_some()
    }

    /// A VM that has been up is given one chance to come back.
    fn fail(&mut self, how: &'static str) -> Phase {
        self.failure = Some(how);
        let was_up = std::mem::take(&mut self.has_had_shell)
            || matches!(self.phase, Phase::Up | Phase::GoingDown);
        if was_up { Phase::Starting } else { Phase::Broken(how) }
    }

    /// Returns the message that `byte` completes, if that is a client's, or a greeting.
    pub fn hear_agent(&mut self, byte: u8) -> Option<(Session, Reply)> {
        match self.agent.feed(byte)? {
            (MAIN_SESSION, greeting @ (Reply::Ready | Reply::StartFailed)) => {
                (self.phase, self.has_failed_to_start) = (Phase::Up, greeting != Reply::Ready);
                return Some((MAIN_SESSION, greeting));
            }
            (MAIN_SESSION, Reply::GoingDown) if self.phase == Phase::Up => {
                self.phase = Phase::GoingDown
            }
            (MAIN_SESSION, reply) => self.replies.push_back(reply),
            other => return Some(other),
        }
        None
    }

    /// Why no command should be run in it, if there is a reason.
    pub fn trouble(&self) -> Option<&'static str> {
        match self.phase {
            Phase::Broken(how) => Some(how),
            Phase::Up if self.has_failed_to_start => Some("could not start"),
            _ => None,
        }
    }

    /// None if the VM has an agent, and so its console is only text.
    pub fn hear_console(&mut self, bytes: &[u8]) -> Option<Heard> {
        let mut heard = self.shell.as_mut()?.hear(bytes);
        self.stirred = Instant::now();
        for reply in heard.replies.drain(..) {
            match (&reply, self.phase) {
                (Reply::Ready, Phase::Starting) => {
                    (self.phase, self.has_had_shell) = (Phase::Up, true)
                }
                // The command may have begun a reboot, so the next one looks for a prompt again.
                (Reply::Exited(_), Phase::Up) => self.phase = Phase::Starting,
                _ => {}
            }
            self.replies.push_back(reply);
        }
        self.is_panicking |= heard.has_panicked;
        if heard.has_panicked && self.is_alive() {
            (self.phase, self.failure) = (Phase::Broken("crashed"), Some("crashed"));
        }
        Some(heard)
    }

    /// Returns the event that `byte` completes, having followed it.
    pub fn hear_log(&mut self, byte: u8) -> Option<Event> {
        self.log.feed(byte).inspect(|event| self.follow(event))
    }

    fn follow(&mut self, event: &Event) {
        self.is_panicking &=
            !matches!(event, Event::Crashed | Event::Rebooting | Event::PoweredOff);
        self.failed_device = match event {
            Event::Booting => None,
            Event::DeviceFailed { device, .. } => Some(*device),
            _ => self.failed_device,
        };
        match event {
            Event::Booting if self.shell.is_some() => {
                (self.shell, self.phase) = (Some(ConsoleShell::default()), Phase::Starting);
            }
            Event::Booting if self.phase == Phase::Off => self.phase = Phase::Starting,
            Event::Rebooting => self.phase = Phase::Starting,
            Event::PoweredOff => self.phase = Phase::Off,
            Event::Crashed if self.takes_commands() && self.failure != Some(LOST_VMM) => {
                self.phase = self.fail("crashed");
            }
            Event::LostDevice => self.phase = self.fail("has lost a device"),
            Event::WindowUnused { .. } if self.shell.is_some() => self.phase = WINDOW_UNUSED,
            Event::Panicked(_) => self.phase = self.fail(LOST_VMM),
            Event::VmmLeftStopped => self.phase = Phase::Broken(LOST_VMM),
            Event::Counters(counts) => self.counters = Some(*counts),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own_kernel() -> Port {
        let mut port = Port::new(Member { is_vm: true, ..Member::default() });
        port.shell = Some(ConsoleShell::default());
        port
    }

    fn at_its_shell() -> Port {
        let mut port = own_kernel();
        port.hear_console(b"# ");
        port.shell.as_mut().unwrap().answer_prompt().unwrap();
        port.hear_console(b"\xf7");
        assert_eq!(port.phase, Phase::Up);
        port
    }

    #[test]
    fn a_crash_of_a_guest_with_its_own_kernel_is_remembered_over_its_restart() {
        for (event, how) in [(Event::Crashed, "crashed"), (Event::LostDevice, "has lost a device")]
        {
            let mut port = at_its_shell();
            [event, Event::Booting].iter().for_each(|event| port.follow(event));
            assert_eq!((port.failure, port.phase), (Some(how), Phase::Starting));
        }
    }

    #[test]
    fn a_failed_device_counts_until_the_next_boot() {
        let mut port = at_its_shell();
        port.follow(&Event::DeviceFailed { device: 2, cause: console_wire::Text::of("") });
        port.follow(&Event::PoweredOff);
        assert_eq!(port.failed_device, Some(2));
        port.follow(&Event::Booting);
        assert_eq!(port.failed_device, None);
    }

    #[test]
    fn a_reboot_is_no_failure() {
        let mut port = at_its_shell();
        [Event::Rebooting, Event::Booting].iter().for_each(|event| port.follow(event));
        assert_eq!(port.failure, None);
    }

    #[test]
    fn a_guest_that_crashes_before_its_shell_is_not_waited_for() {
        let mut port = own_kernel();
        port.follow(&Event::Crashed);
        assert_eq!(port.phase, Phase::Broken("crashed"));
    }
}
