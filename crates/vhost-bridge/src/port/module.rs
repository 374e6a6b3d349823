use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result};
use sel4_virt_sys::Link;
use sel4_virt_sys::module::{Binding, DEVICE_DIRECTORY};
use vmm_sys_util::eventfd::EventFd;

use super::Port;
use crate::sys;

/// A link to another VM's VMM, through the `sel4-virt` kernel module.
pub struct ModulePort {
    link: &'static Link,
    link_file: File,
    window: File,
}

impl ModulePort {
    /// Takes the link for the rest of the process's life.
    pub fn open(label: &str) -> Result<Self> {
        let open = |role| {
            let path = Path::new(DEVICE_DIRECTORY).join(label).join(role);
            let file = File::options().read(true).write(true).open(&path);
            file.with_context(|| format!("cannot open {}", path.display()))
        };
        let (link_file, window) = (open("link")?, open("window")?);
        let link = sys::map_link(&link_file).context("cannot map the link page")?;
        Ok(Self { link, link_file, window })
    }
}

impl Port for ModulePort {
    fn link(&self) -> &Link {
        self.link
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
}
