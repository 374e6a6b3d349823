//! Passes a daemon's calls on after a pause, so that it has finished with its queue before the
//! driver adds to it.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::signals::{self, Signal};
use crate::sys;

const PAUSE: Duration = Duration::from_millis(10);

/// The relay ends when this is dropped.
pub struct LateCall {
    /// What to give the daemon.
    pub signal: Signal,
    _alive: UnixStream,
}

impl LateCall {
    pub fn new(real: &Signal) -> Result<Self> {
        let signal = Signal { kick: real.kick.try_clone()?, call: signals::new_eventfd()? };
        let (from, to) = (signal.call.try_clone()?, real.call.try_clone()?);
        let (_alive, ended) = UnixStream::pair()?;
        thread::Builder::new().spawn(move || {
            let watched = [from.as_raw_fd(), ended.as_raw_fd()];
            while sys::wait_readable(&watched, None).is_ok() {
                let has_ended = sys::wait_readable(&[ended.as_raw_fd()], Some(PAUSE));
                if has_ended != Ok(false) || signals::take(&from) && to.write(1).is_err() {
                    break;
                }
            }
        })?;
        Ok(Self { signal, _alive })
    }
}
