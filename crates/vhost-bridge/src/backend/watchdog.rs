//! Deadlines for the `vhost` crate, which retries for ever when a socket times out.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

/// Runs `exchange`, and shuts `socket` down under it if it takes longer than `deadline`.
pub fn guard<T>(
    socket: &UnixStream,
    deadline: Duration,
    exchange: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (done, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let watchdog = thread::Builder::new().spawn_scoped(scope, move || {
            let expired = finished.recv_timeout(deadline) == Err(RecvTimeoutError::Timeout);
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
