//! How signals cross a link.

mod local;
mod module;

use std::fs::File;
use std::io;

use sel4_virt_sys::{Link, Ring, Window};
use vmm_sys_util::eventfd::EventFd;

pub use local::{LocalFront, LocalPort};
pub use module::{ModulePort, Watch};

/// The bridge's end of one link.
///
/// Signals from 0 up are the queues', and [`sel4_virt_sys::CONTROL`] says that a side's state has
/// changed. Each is bound at most once in each direction. The caller keeps its eventfds open.
pub trait Port {
    fn link(&self) -> &Link;

    /// The memory shared with the guest, to be mapped from offset 0.
    fn window(&self) -> &File;

    /// From now on, `eventfd` is written when the front raises `signal`.
    fn bind_kick(&self, signal: u32, eventfd: &EventFd) -> io::Result<()>;

    /// From now on, `signal` is raised when `eventfd` is written.
    fn bind_call(&self, signal: u32, eventfd: &EventFd) -> io::Result<()>;

    /// Lets the port find a queue's requests itself, and spare the driver its kicks, until the
    /// result is dropped. The ring has been checked, and uses `EVENT_IDX`.
    fn watch(&self, _signal: u32, _ring: &Ring, _window: Window) -> io::Result<Option<Watch>> {
        Ok(None)
    }
}
