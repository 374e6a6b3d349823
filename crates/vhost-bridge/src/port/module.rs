use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use sel4_virt_sys::module::{Binding, DEVICE_DIRECTORY, WatchedRing};
use sel4_virt_sys::{Link, Ring, Window};
use vm_control::Desk;
use vmm_sys_util::eventfd::EventFd;

use super::Port;
use crate::sys::{self, Mapped};

/// A link to another VM's VMM, through the `sel4-virt` kernel module.
pub struct ModulePort {
    link: Mapped<Link>,
    link_file: Arc<File>,
    window: File,
}

/// Until this is dropped, the module may write to a ring.
pub struct Watch {
    link_file: Arc<File>,
    signal: u32,
}

impl Drop for Watch {
    fn drop(&mut self) {
        let none = WatchedRing { signal: self.signal, ..WatchedRing::default() };
        sys::set_ring(&self.link_file, &none).expect("the module has taken this signal before");
    }
}

fn open(label: &str, role: &str) -> Result<File> {
    let path = Path::new(DEVICE_DIRECTORY).join(label).join(role);
    let file = File::options().read(true).write(true).open(&path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

impl ModulePort {
    /// Nobody else can open the link until this is dropped.
    pub fn open(label: &str) -> Result<Self> {
        let (link_file, window) = (open(label, "link")?, open(label, "window")?);
        let link = sys::map_link(&link_file).context("cannot map the link page")?;
        Ok(Self { link, link_file: link_file.into(), window })
    }

    /// The window of a link to a managed guest's VMM, for the rest of the process's life.
    pub fn desk(label: &str) -> Result<&'static Desk> {
        let desk: &Mapped<Desk> = Box::leak(Box::new(sys::map_desk(&open(label, "window")?)?));
        Ok(desk)
    }
}

impl Port for ModulePort {
    fn link(&self) -> &Link {
        &self.link
    }

    fn window(&self) -> &File {
        &self.window
    }

    fn bind_kick(&self, signal: u32, eventfd: &EventFd) -> io::Result<()> {
        Ok(sys::bind_kick(&self.link_file, &Binding { signal, eventfd: eventfd.as_raw_fd() })?)
    }

    fn bind_call(&self, signal: u32, eventfd: &EventFd) -> io::Result<()> {
        Ok(sys::bind_call(&self.link_file, &Binding { signal, eventfd: eventfd.as_raw_fd() })?)
    }

    fn watch(&self, signal: u32, ring: &Ring, window: Window) -> io::Result<Option<Watch>> {
        let watched = WatchedRing {
            signal,
            is_present: 1,
            available_index: ring.available_index() - window.base,
            available_event: ring.available_event() - window.base,
            used_index: ring.used_index() - window.base,
        };
        sys::set_ring(&self.link_file, &watched)?;
        Ok(Some(Watch { link_file: self.link_file.clone(), signal }))
    }
}
