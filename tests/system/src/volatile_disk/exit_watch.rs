//! Telling whether QEMU has begun to exit. It says so on its monitor before it flushes its disks.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::Result;
use trestle::run::qmp;

pub struct ExitWatch {
    monitor: UnixStream,
    heard: Vec<u8>,
}

impl ExitWatch {
    pub fn attach(qemu: &mut Command) -> Result<Self> {
        let mut monitor = qmp::attach(qemu, "exit-watch")?;
        // This turns events on.
        writeln!(monitor, r#"{{"execute": "qmp_capabilities"}}"#)?;
        monitor.set_nonblocking(true)?;
        Ok(Self { monitor, heard: Vec::new() })
    }

    pub fn has_begun(&mut self) -> bool {
        // It fails when there is nothing more yet, and keeps what it has read.
        _ = self.monitor.read_to_end(&mut self.heard);
        String::from_utf8_lossy(&self.heard).contains(r#""SHUTDOWN""#)
    }
}
