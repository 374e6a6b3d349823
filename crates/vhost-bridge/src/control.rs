//! The socket on which `trestlectl` asks about one device, or changes its disk.

use std::fs;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use service_manifest::{DeviceRequest, DeviceStatus};

const REQUEST_DEADLINE: Duration = Duration::from_secs(5);

pub struct Control(UnixListener);

pub struct Caller(UnixStream);

impl Control {
    /// Connecting takes the right to write, which only the bridge's own user has.
    pub fn listen(path: &Path) -> Result<Self> {
        _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)
            .with_context(|| format!("cannot listen at {}", path.display()))?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    pub fn next(&self) -> Option<(DeviceRequest, Caller)> {
        let (stream, _) = self.0.accept().ok()?;
        stream.set_read_timeout(Some(REQUEST_DEADLINE)).ok()?;
        Some((serde_json::from_reader(&stream).ok()?, Caller(stream)))
    }
}

impl Caller {
    pub fn reply(self, result: Result<DeviceStatus>) {
        // A caller that has gone needs no answer.
        _ = serde_json::to_writer(self.0, &result.map_err(|error| format!("{error:#}")));
    }
}

impl AsRawFd for Control {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
