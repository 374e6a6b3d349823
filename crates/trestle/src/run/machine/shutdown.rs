//! Shutting a system down.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use console_wire::Stream;
use console_wire::agent::Request;

use super::{Machine, Phase, Port, Stopped};
use crate::run::console_shell::{self, ConsoleShell};

const SHUTDOWN_LIMIT: Duration = Duration::from_secs(60);
/// After a time-out a VM may well be stuck.
const LATE_SHUTDOWN_LIMIT: Duration = Duration::from_secs(15);
/// A kernel that is told not to reset after a panic never says that its report is over.
const PANIC_REPORT_LIMIT: Duration = Duration::from_secs(5);

impl Machine {
    /// Powers off the guests and then the service VMs, so that every disk is left clean.
    pub fn shut_down(mut self) -> Result<()> {
        let outcome = self.power_off_every_vm();
        // A board that its disk has stopped looks like one that has powered off.
        match self.qemu.as_mut().and_then(|qemu| qemu.end().disk_fault.clone()) {
            Some(fault) => Err(fault.into()),
            None => outcome,
        }
    }

    fn power_off_every_vm(&mut self) -> Result<()> {
        self.screen.attach(None);
        let is_late = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        let limit = if is_late { LATE_SHUTDOWN_LIMIT } else { SHUTDOWN_LIMIT };
        self.deadline = Some(Instant::now() + limit);
        // The VMs are shutting down already, and would start again.
        while self.is_restarting && self.ports.iter().any(|it| it.member.is_vm && it.is_alive()) {
            self.step()?;
        }
        self.press_power_buttons(false);
        let mut outcome =
            self.hear_out_panics().and_then(|()| self.power_off_through_shells(limit * 2 / 3));
        for services in [false, true] {
            self.deadline = Some(Instant::now() + limit);
            if is_signal(&outcome) {
                return outcome;
            }
            self.press_power_buttons(services);
            let result = self.power_off(services);
            outcome = if is_signal(&result) { result } else { outcome.and(result) };
        }
        if is_signal(&outcome) {
            return outcome;
        }
        outcome.map_err(|error| anyhow!("the shutdown was not clean: {error}"))
    }

    /// A command fails at the first words of a panic, but the user needs the rest.
    fn hear_out_panics(&mut self) -> Result<()> {
        let begun = Instant::now();
        while self.ports.iter().any(|port| port.is_panicking)
            && begun.elapsed() < PANIC_REPORT_LIMIT
        {
            self.step_within(console_shell::QUIET)?;
        }
        Ok(())
    }

    /// This also keeps a restart policy from starting the VMs again.
    fn press_power_buttons(&self, services: bool) {
        let vms = self
            .ports
            .iter()
            .enumerate()
            .filter(|(_, it)| it.member.is_vm && it.member.is_service == services);
        vms.for_each(|(index, _)| {
            self.send(index, Stream::Log, vec![console_wire::event::REQUEST_SHUTDOWN])
        });
    }

    /// Types `poweroff` in each guest without an agent whose shell is reached within `patience`.
    fn power_off_through_shells(&mut self, patience: Duration) -> Result<()> {
        let has_shell =
            |port: &Port| port.shell.as_ref().is_some_and(ConsoleShell::has_ever_prompted);
        let mut sought: Vec<usize> = (0..self.ports.len()).collect();
        sought.retain(|&index| has_shell(&self.ports[index]) && self.ports[index].is_alive());
        for &index in &sought {
            let port = &mut self.ports[index];
            let keys = port.shell.as_mut().map_or("", ConsoleShell::interrupt);
            (port.phase, port.stirred) = (Phase::Starting, Instant::now());
            self.send(index, Stream::Console, keys.into());
        }
        let begun = Instant::now();
        while !sought.is_empty() && begun.elapsed() < patience {
            self.step_within(console_shell::QUIET)?;
            for &index in &sought {
                self.approach_shell(index);
                if self.ports[index].phase == Phase::Up {
                    self.send(index, Stream::Console, console_shell::POWER_OFF.as_bytes().into());
                    self.ports[index].phase = Phase::GoingDown;
                }
            }
            sought.retain(|&index| self.ports[index].phase == Phase::Starting);
        }
        for port in self.ports.iter().filter(|port| port.shell.is_some()) {
            if !matches!(port.phase, Phase::GoingDown | Phase::Off) {
                let name = &port.member.name;
                self.screen.line(&format!("trestle: {name}: found no shell, so its power is cut"));
            }
        }
        Ok(())
    }

    fn power_off(&mut self, services: bool) -> Result<()> {
        // Without its service VM a guest cannot write anything more, and may wait for ever.
        let is_orphaned = self.ports.iter().any(|port| port.member.is_service && !port.is_alive());
        loop {
            let mut is_done = true;
            for index in 0..self.ports.len() {
                let port = &self.ports[index];
                let will_stop = port.member.has_agent || port.phase == Phase::GoingDown;
                if will_stop && port.member.is_service == services && port.is_alive() {
                    is_done &= is_orphaned && !services;
                    if port.phase == Phase::Up {
                        self.request(index, &Request::PowerOff);
                        self.ports[index].phase = Phase::GoingDown;
                    }
                }
            }
            if is_done {
                return Ok(());
            }
            match self.step() {
                Err(_) if self.ports.iter().all(|port| port.phase == Phase::Off) => return Ok(()),
                result => result?,
            }
        }
    }
}

fn is_signal(result: &Result<()>) -> bool {
    matches!(result.as_ref().map_err(anyhow::Error::downcast_ref), Err(Some(Stopped::Signal(_))))
}
