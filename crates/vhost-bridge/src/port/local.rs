//! Does in one process what the kernel module does between VMs.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, PoisonError};

use sel4_virt_sys::Link;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::EventFd;

use super::Port;

const SIGNALS: usize = u32::BITS as usize;

/// The locks also keep the link's `taken` and `raised` words to one writer at a time.
struct Shared {
    link: &'static Link,
    kicks: Mutex<[Option<EventFd>; SIGNALS]>,
    calls: Epoll,
    raising: Mutex<()>,
}

/// A link to a front in the same process.
pub struct LocalPort {
    shared: Arc<Shared>,
    window: File,
}

/// The front's side of a [`LocalPort`]. Its descriptor is readable when there are calls to
/// [`collect`](Self::collect). Any thread may use it.
#[derive(Clone)]
pub struct LocalFront(Arc<Shared>);

impl LocalPort {
    pub fn new(link: &'static Link, window: File) -> io::Result<(Self, LocalFront)> {
        let (kicks, raising) = Default::default();
        let shared = Arc::new(Shared { link, kicks, calls: Epoll::new()?, raising });
        Ok((Self { shared: shared.clone(), window }, LocalFront(shared)))
    }
}

impl Port for LocalPort {
    fn link(&self) -> &Link {
        self.shared.link
    }

    fn window(&self) -> &File {
        &self.window
    }

    fn bind_kick(&self, signal: u32, eventfd: &EventFd) -> io::Result<()> {
        let mut kicks = self.shared.kicks.lock().unwrap_or_else(PoisonError::into_inner);
        let kick = kicks.get_mut(signal as usize).ok_or(io::ErrorKind::InvalidInput)?;
        *kick = Some(eventfd.try_clone()?);
        Ok(())
    }

    fn bind_call(&self, signal: u32, eventfd: &EventFd) -> io::Result<()> {
        let bit = 1u32.checked_shl(signal).ok_or(io::ErrorKind::InvalidInput)?;
        // Every write is an edge, so the eventfd never has to be read.
        let event = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, bit.into());
        self.shared.calls.ctl(ControlOperation::Add, eventfd.as_raw_fd(), event)
    }
}

impl LocalFront {
    /// Delivers the signals that the front has raised, with one system call for each.
    pub fn wake(&self) -> io::Result<()> {
        let kicks = self.0.kicks.lock().unwrap_or_else(PoisonError::into_inner);
        let mut pending = self.0.link.bridge_end().take();
        while pending != 0 {
            if let Some(kick) = &kicks[pending.trailing_zeros() as usize] {
                kick.write(1)?;
            }
            pending &= pending - 1;
        }
        Ok(())
    }

    /// Raises the calls made since the last time, with one system call that never blocks. True if
    /// the front has a new signal to poll for.
    pub fn collect(&self) -> io::Result<bool> {
        let mut events = [EpollEvent::default(); SIGNALS];
        let count = self.0.calls.wait(0, &mut events)?;
        let bits = events[..count].iter().filter_map(|event| u32::try_from(event.data()).ok());
        let signals = bits.fold(0, |signals, bit| signals | bit);
        let _raising = self.0.raising.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(self.0.link.bridge_end().raise(signals))
    }
}

impl AsRawFd for LocalFront {
    fn as_raw_fd(&self) -> RawFd {
        self.0.calls.as_raw_fd()
    }
}
