//! Deadlines for the `vhost` crate, which retries for ever when a socket times out.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

/// A deadline passes in parts, so that time in which the whole service VM stood still hardly counts.
const WAITS: u32 = 8;

/// Runs `exchange`, and shuts `socket` down under it if it takes longer than `deadline`.
pub fn guard<T>(
    socket: &UnixStream,
    deadline: Duration,
    exchange: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (done, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let watchdog = thread::Builder::new().spawn_scoped(scope, move || {
            let is_silent =
                |_| finished.recv_timeout(deadline / WAITS) == Err(RecvTimeoutError::Timeout);
            let expired = (0..WAITS).all(is_silent);
            if expired {
                let _ = socket.shutdown(Shutdown::Both);
            }
            expired
        })?;
        let result = exchange();
        drop(done);
        ensure!(matches!(watchdog.join(), Ok(false)), "no answer within {deadline:?}");
        result
    })
}
