//! The channel on which a daemon makes requests of us.
//!
//! It has its own thread, since a daemon may answer nothing else until it is acknowledged.

use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use nix::sys::socket;
use vhost::vhost_user::{
    Error, Frontend, FrontendReqHandler, HandlerResult, VhostUserFrontend,
    VhostUserFrontendReqHandler,
};
use vmm_sys_util::eventfd::EventFd;

use crate::signals;

struct ConfigChanged(EventFd);

impl VhostUserFrontendReqHandler for ConfigChanged {
    fn handle_config_change(&self) -> HandlerResult<u64> {
        self.0.write(1).map(|()| 0)
    }
}

pub struct Requests {
    changed: Arc<ConfigChanged>,
    channel: RawFd,
    /// The thread hands the handler back, which keeps `channel` open until it is joined.
    thread: Option<JoinHandle<FrontendReqHandler<ConfigChanged>>>,
}

impl Requests {
    /// A malformed request shuts `connection` down.
    pub fn open(frontend: &mut Frontend, connection: UnixStream, acks: bool) -> Result<Self> {
        let changed = Arc::new(ConfigChanged(signals::new_eventfd()?));
        let mut handler = FrontendReqHandler::new(changed.clone())?;
        handler.set_reply_ack_flag(acks);
        frontend.set_backend_request_fd(&handler.get_tx_raw_fd()).context("SET_BACKEND_REQ_FD")?;
        let channel = handler.as_raw_fd();
        let thread = thread::Builder::new().spawn(move || {
            while let Ok(_) | Err(Error::ReqHandlerError(_)) = handler.handle_request() {}
            let _ = connection.shutdown(Shutdown::Both);
            handler
        })?;
        Ok(Self { changed, channel, thread: Some(thread) })
    }

    pub fn take_config_change(&self) -> bool {
        signals::take(&self.changed.0)
    }
}

impl AsRawFd for Requests {
    /// Readable when there is a config change to take.
    fn as_raw_fd(&self) -> RawFd {
        self.changed.0.as_raw_fd()
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        let _ = socket::shutdown(self.channel, socket::Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}
