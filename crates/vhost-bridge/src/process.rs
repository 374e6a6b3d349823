//! A child process that cannot outlive its owner.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::{Settings, sys};

/// Dropping it returns only when the process, and all of its group, have exited.
pub struct Process {
    pub name: String,
    child: Child,
    /// Also its process group. It is reaped only on drop, so the number cannot be reused earlier.
    pid: Pid,
    exited: OwnedFd,
    exit_deadline: Duration,
}

impl Process {
    pub fn spawn(mut command: Command, input: Stdio, settings: &Settings) -> Result<Self> {
        let name = command.get_program().display().to_string();
        // A daemon that sandboxes itself serves from a child, which we have to be able to wait for.
        set_child_subreaper(true)?;
        sys::end_with_this_thread(command.stdin(input).stdout(io::stderr()).process_group(0));
        let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
        let pid = Pid::from_raw(child.id().cast_signed());
        let exited = sys::open_pidfd(pid)
            .inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))
            .with_context(|| format!("cannot watch {name}"))?;
        Ok(Self { name, child, pid, exited, exit_deadline: settings.exit_deadline })
    }

    /// Fails if the process has exited, or does so within `time`.
    pub fn expect_alive(&self, time: Duration) -> Result<()> {
        self.judge(self.wait(time)?)
    }

    fn wait(&self, time: Duration) -> Result<WaitStatus> {
        sys::wait_readable(&[self.as_raw_fd()], Some(time))?;
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        Ok(waitid(Id::Pid(self.pid), flags)?)
    }

    fn judge(&self, status: WaitStatus) -> Result<()> {
        match status {
            WaitStatus::Exited(_, code) => bail!("{} exited with status {code}", self.name),
            WaitStatus::Signaled(_, signal, _) => bail!("{} was ended by {signal}", self.name),
            _ => ensure!(status == WaitStatus::StillAlive, "{} has stopped", self.name),
        }
        Ok(())
    }
}

impl AsRawFd for Process {
    /// Readable once the process has exited.
    fn as_raw_fd(&self) -> RawFd {
        self.exited.as_raw_fd()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Each of these fails only if there is nothing left to end.
        let _ = killpg(self.pid, Signal::SIGTERM);
        let _ = self.wait(self.exit_deadline);
        let _ = killpg(self.pid, Signal::SIGKILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
        // With no deadline, as one that is stuck in the kernel may yet write to the window.
        while let Ok(_) | Err(Errno::EINTR) = waitid(Id::PGid(self.pid), WaitPidFlag::WEXITED) {}
    }
}
