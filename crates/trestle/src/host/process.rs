//! Running other programs.
#![expect(unsafe_code, reason = "hooks between fork and exec")]

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use crate::status::Step;

const LINES_KEPT: usize = 25;

/// Also looks in the system folders, which ordinary users on Debian do not have on their path.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// A command that has no input, and that ends if the thread that spawns it does.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let found = program.as_ref().to_str().and_then(find);
    let mut command = Command::new(found.as_deref().map_or(program.as_ref(), AsRef::as_ref));
    command.stdin(Stdio::null());
    // SAFETY: the hook makes one system call, which is safe after a fork.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGTERM)?)) };
    command
}

/// Lets `command`, and no other child, inherit a descriptor that stays open until it is spawned.
pub fn inherit(command: &mut Command, descriptor: &impl AsRawFd) -> RawFd {
    let raw = descriptor.as_raw_fd();
    // SAFETY: the hook makes one system call, on a number; a stale one only makes it fail.
    unsafe {
        command.pre_exec(move || Ok(Errno::result(libc::fcntl(raw, libc::F_SETFD, 0)).map(drop)?))
    };
    raw
}

/// The same for a descriptor that `command` is to keep open, until it is dropped.
pub fn hand_over(command: &mut Command, descriptor: impl Into<OwnedFd>) -> RawFd {
    let descriptor = descriptor.into();
    let raw = inherit(command, &descriptor);
    // SAFETY: the hook does nothing but own the descriptor.
    unsafe {
        command.pre_exec(move || {
            let _kept = &descriptor;
            Ok(())
        })
    };
    raw
}

/// Makes `command` run in these namespaces, which are files from `/proc/PID/ns`.
pub fn join_namespaces(command: &mut Command, namespaces: Vec<File>) {
    let join = move || namespaces.iter().try_for_each(|file| Ok(setns(file, CloneFlags::empty())?));
    // SAFETY: the hook makes only system calls.
    unsafe { command.pre_exec(join) };
}

/// A process that is killed when this is dropped.
pub struct Background(pub Child);

impl Background {
    /// Its output goes nowhere.
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub trait CommandOutcome {
    /// Shows progress in `step`. A failure's error ends with the last lines of output.
    fn run_in(&mut self, step: &mut Step) -> Result<()>;
    /// Returns standard output.
    fn read(&mut self) -> Result<String>;
}

impl CommandOutcome for Command {
    fn run_in(&mut self, step: &mut Step) -> Result<()> {
        let name = self.get_program().display().to_string();
        let (reader, writer) = std::io::pipe()?;
        let spawned = self.stdout(writer.try_clone()?).stderr(writer).spawn();
        // Closes our copies of the pipe.
        self.stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = spawned.with_context(|| format!("cannot run {name}"))?;
        let mut tail = VecDeque::new();
        for line in BufReader::new(reader).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            step.show(&line);
            tail.push_back(line);
            tail.drain(..tail.len().saturating_sub(LINES_KEPT));
        }
        let status = child.wait()?;
        if !status.success() {
            bail!("{name} failed ({status}):\n{}", Vec::from(tail).join("\n"));
        }
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let name = self.get_program().display().to_string();
        let output = self.output().with_context(|| format!("cannot run {name}"))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{name} failed ({}): {}", output.status, errors.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
