//! Starting processes and learning how they end. Process 1 must reap every orphan, so one thread
//! does all the waiting.

use std::collections::HashMap;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getsid};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

pub fn command(argv: &[impl AsRef<std::ffi::OsStr>]) -> Command {
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).env("PATH", PATH).env("HOME", "/root").stdin(Stdio::null());
    crate::sys::unblock_signals(&mut command);
    command
}

#[derive(Default)]
pub struct Children {
    waiting: Mutex<HashMap<i32, Sender<u8>>>,
    closed: AtomicBool,
}

impl Children {
    /// The receiver gets the status as a shell would report it.
    pub fn spawn(&self, command: &mut Command) -> Result<(Child, Receiver<u8>)> {
        // Held across the spawn, so that a quick exit is not reaped before it is expected.
        let mut waiting = self.waiting.lock().unwrap();
        let child = command.spawn().with_context(|| format!("{:?}", command.get_program()))?;
        let (sender, receiver) = channel();
        waiting.insert(child.id().cast_signed(), sender);
        Ok((child, receiver))
    }

    pub fn run(&self, command: &mut Command) -> Result<u8> {
        Ok(self.spawn(command)?.1.recv()?)
    }

    pub fn reap(&self) {
        let mut waiting = self.waiting.lock().unwrap();
        loop {
            let (pid, status) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) => (pid, code),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, 128 + signal as i32),
                _ => return,
            };
            if let Some(sender) = waiting.remove(&pid.as_raw()) {
                _ = sender.send(status.to_le_bytes()[0]);
            }
        }
    }

    /// Ends the console's shell, which ignores SIGTERM. Only it leads a session.
    pub fn hang_up(&self) {
        let waiting = self.waiting.lock().unwrap();
        let leaders = waiting
            .keys()
            .map(|&pid| Pid::from_raw(pid))
            .filter(|&pid| getsid(Some(pid)) == Ok(pid));
        leaders.for_each(|pid| _ = kill(pid, Signal::SIGHUP));
    }

    /// The VM is going down, so nothing is to be started again.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }
}
