//! QEMU's process, from its start to its end.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::build::Output;
use crate::run::disk_watch::{DiskFault, DiskWatch};

/// How QEMU ended.
#[derive(Default)]
pub struct Ending {
    pub disk_fault: Option<DiskFault>,
    /// Its standard error. That is kept in memory, as this machine's disk may be full.
    pub complaints: String,
}

pub struct QemuProcess {
    child: Child,
    /// None once it has ended.
    observer: Option<JoinHandle<Ending>>,
    ending: Ending,
    _boot_files: Output,
}

impl QemuProcess {
    /// A fault of the disk kills it.
    pub fn start(mut qemu: Command, boot_files: Output, disk: DiskWatch) -> Result<Self> {
        let (mut errors, their_errors) = std::io::pipe()?;
        // In a group of its own, so that Ctrl-C reaches only us and the shutdown can be clean.
        let child = qemu.stderr(their_errors).process_group(0).spawn();
        let child = child.context("cannot start QEMU")?;
        let id = Pid::from_raw(child.id().cast_signed());
        let observer = thread::spawn(move || {
            let killer =
                thread::spawn(move || disk.wait().inspect(|_| _ = kill(id, Signal::SIGKILL)));
            let mut complaints = Vec::new();
            _ = errors.read_to_end(&mut complaints);
            let complaints = String::from_utf8_lossy(&complaints).trim().into();
            Ending { disk_fault: killer.join().unwrap_or_default(), complaints }
        });
        let (observer, ending) = (Some(observer), Ending::default());
        Ok(Self { child, observer, ending, _boot_files: boot_files })
    }

    /// None once it has ended, as another process may then have the number.
    pub fn id(&self) -> Option<u32> {
        self.observer.as_ref().map(|_| self.child.id())
    }

    pub fn end(&mut self) -> &Ending {
        if let Some(observer) = self.observer.take() {
            // QEMU finishes its disk writes on this signal.
            _ = kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM);
            // This comes first, because the observer uses QEMU's number.
            self.ending = observer.join().unwrap_or_default();
            _ = self.child.wait();
        }
        &self.ending
    }
}

impl Drop for QemuProcess {
    fn drop(&mut self) {
        self.end();
    }
}
