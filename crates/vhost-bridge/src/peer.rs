//! The front as the bridge sees it: its latest session, and our answer.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use anyhow::{Context, Result};
use sel4_virt_sys::{BridgeEnd, CONTROL, Health, Offer, Session, Unreadable};
use zerocopy::FromZeros;

use crate::signals::{self, Signal};
use crate::{Port, sys};

pub struct Peer<'a> {
    pub offer: Offer,
    /// A private copy of the latest session that could be read. It may hold any bits.
    pub session: Option<Session>,
    link: BridgeEnd<'a>,
    control: Signal,
    label: &'a str,
    last_line: String,
}

impl<'a> Peer<'a> {
    pub fn new(label: &'a str, port: &'a impl Port) -> Result<Self> {
        // Even if we fail, a running guest keeps what an earlier bridge gave it.
        let Offer { config, memo, .. } =
            port.link().front_end().read().unwrap_or(Offer::new_zeroed());
        Ok(Self {
            offer: Offer { config, memo, ..Offer::new_zeroed() },
            session: None,
            link: port.link().bridge_end(),
            control: Signal::bind(port, CONTROL)?,
            label,
            last_line: String::new(),
        })
    }

    pub fn read(&mut self) {
        signals::take(&self.control.kick);
        match self.link.read() {
            Ok(session) => self.session = Some(session),
            Err(Unreadable::NotYet) => {}
            Err(error) => {
                self.log(&error.into());
                // An answer lets the front see the mismatch too.
                self.session = Some(Session::new_zeroed());
            }
        }
    }

    /// Publishes the offer as the answer to the session last read.
    pub fn answer(&mut self, health: Health) -> Result<()> {
        let Some(session) = &self.session else { return Ok(()) };
        (self.offer.applied, self.offer.health) = (session.generation, health);
        self.link.publish(&self.offer);
        self.control.call.write(1).context("cannot signal the front")
    }

    /// Sleeps, and returns whether the session has changed and whether each of `others` is readable.
    pub fn wait(&self, others: &[RawFd], timeout: Option<Duration>) -> Result<Vec<bool>> {
        let sources = [self.control.kick.as_raw_fd()].into_iter().chain(others.iter().copied());
        sys::poll(sources, timeout).context("cannot wait for the front")
    }

    /// Leaves out a repeat of the last line, as a serial console is slow.
    pub fn log(&mut self, problem: &anyhow::Error) {
        let line = format!("vhost-bridge: {}: {problem:#}\n", self.label);
        if line != self.last_line {
            let _ = io::stderr().write_all(line.as_bytes());
            self.last_line = line;
        }
    }

    /// Makes the next problem a new one.
    pub fn forget_log(&mut self) {
        self.last_line.clear();
    }
}
