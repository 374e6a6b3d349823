//! A device's eventfds. They are bound once and outlive its backends.

use std::io;

use anyhow::{Context, Result};
use sel4_virt_sys::CONTROL;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::Port;

/// Both directions of one signal.
pub struct Signal {
    pub kick: EventFd,
    pub call: EventFd,
}

impl Signal {
    pub fn new() -> io::Result<Self> {
        Ok(Self { kick: new_eventfd()?, call: new_eventfd()? })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { kick: self.kick.try_clone()?, call: self.call.try_clone()? })
    }

    pub fn bind(port: &impl Port, number: u32) -> Result<Self> {
        let signal = Self::new()?;
        port.bind_kick(number, &signal.kick)
            .and_then(|()| port.bind_call(number, &signal.call))
            .with_context(|| match number {
                CONTROL => "cannot bind the control signal".into(),
                queue => format!("cannot bind the signals of queue {queue}"),
            })?;
        Ok(signal)
    }
}

pub fn new_eventfd() -> io::Result<EventFd> {
    EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)
}

/// Clears an eventfd. True if it had been written.
pub fn take(eventfd: &EventFd) -> bool {
    eventfd.read().is_ok()
}
