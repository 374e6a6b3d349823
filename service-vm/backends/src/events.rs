//! Any number of descriptors and a timer, as the one event source that a device may have.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::timerfd::TimerFd;

/// The token for a descriptor whose events need only wake the device.
pub const ANONYMOUS: u64 = u64::MAX;

/// Reports edges only, so a device that cannot act on an event yet is not woken for it again.
pub struct Events {
    epoll: Epoll,
    timer: TimerFd,
    alarm: Option<Instant>,
}

impl Events {
    pub fn new() -> io::Result<Self> {
        let events = Self { epoll: Epoll::new()?, timer: TimerFd::new()?, alarm: None };
        events.watch(&events.timer, EventSet::IN, ANONYMOUS)?;
        Ok(events)
    }

    /// Watches `file` until it is closed. A second call replaces the first.
    pub fn watch(&self, file: &impl AsRawFd, wanted: EventSet, token: u64) -> io::Result<()> {
        let event = EpollEvent::new(wanted | EventSet::EDGE_TRIGGERED, token);
        match self.epoll.ctl(ControlOperation::Add, file.as_raw_fd(), event) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.epoll.ctl(ControlOperation::Modify, file.as_raw_fd(), event)
            }
            result => result,
        }
    }

    /// Wakes the device at `time` or earlier, so ask again on each wake. Needs `timerfd_settime`.
    pub fn wake_by(&mut self, time: Instant) -> io::Result<()> {
        let now = Instant::now();
        if self.alarm.is_none_or(|alarm| alarm <= now || time < alarm) {
            // Zero would stop the timer.
            let delay = time.saturating_duration_since(now).max(Duration::from_nanos(1));
            self.timer.reset(delay, None)?;
            self.alarm = Some(time);
        }
        Ok(())
    }

    /// The events since the last call. It never waits.
    pub fn take(&self) -> io::Result<Vec<EpollEvent>> {
        let mut events = Vec::new();
        let mut batch = [EpollEvent::default(); 32];
        loop {
            let count = self.epoll.wait(0, &mut batch)?;
            events.extend(&batch[..count]);
            if count < batch.len() {
                return Ok(events);
            }
        }
    }
}

impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}

pub fn would_block(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}
