//! Starting processes and learning how they end. Process 1 must reap every orphan, so one thread
//! does all the waiting.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getsid};
use service_manifest::{BUILT_IN_ROOT, Service};

use crate::sys;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const LIBRARIES: &str = "/usr/lib/aarch64-linux-gnu";

struct Waiter {
    status: Sender<u8>,
    stop_signal: Option<Signal>,
}

#[derive(Default)]
pub struct Children {
    waiting: Mutex<HashMap<i32, Waiter>>,
    closed: AtomicBool,
    /// Where Trestle's own programs are. Empty unless an application has the root.
    built_in_root: &'static str,
    environment: BTreeMap<String, String>,
}

fn plain_command(argv: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).env("PATH", PATH).env("HOME", "/root").stdin(Stdio::null());
    sys::unblock_signals(&mut command);
    command
}

impl Children {
    pub fn use_application(&mut self, container: Option<&Service>) {
        self.built_in_root = BUILT_IN_ROOT;
        self.environment = container.map(|it| it.process.environment.clone()).unwrap_or_default();
    }

    /// One of the user's.
    pub fn command(&self, argv: &[impl AsRef<OsStr>]) -> Command {
        let mut command = plain_command(argv);
        command.envs(&self.environment);
        command
    }

    pub fn environment(&self) -> &BTreeMap<String, String> {
        &self.environment
    }

    /// One of Trestle's, which sees the built-in root.
    pub fn built_in_command(&self, argv: &[impl AsRef<OsStr>]) -> Command {
        let mut command = plain_command(argv);
        if !self.built_in_root.is_empty() {
            sys::change_root(&mut command, self.built_in_root);
        }
        command
    }

    /// A program of the built-in root's, which sees the user's root.
    pub fn borrowed_command(&self, program: &str, arguments: &[impl AsRef<OsStr>]) -> Command {
        let libraries = self.built_in_path(LIBRARIES);
        let linker = format!("{libraries}/ld-linux-aarch64.so.1");
        let mut command = plain_command(&[&linker, "--library-path", &libraries]);
        command.arg(self.built_in_path(program)).args(arguments);
        command
    }

    pub fn built_in_path(&self, path: &str) -> String {
        format!("{}{path}", self.built_in_root)
    }

    /// The receiver gets the status as a shell would report it.
    pub fn spawn(&self, command: &mut Command) -> Result<(Child, Receiver<u8>)> {
        self.spawn_with(command, None)
    }

    /// At a shutdown it gets `stop_signal`, and time to act on that, before any other.
    pub fn spawn_with(
        &self,
        command: &mut Command,
        stop_signal: Option<Signal>,
    ) -> Result<(Child, Receiver<u8>)> {
        // Held across the spawn, so that a quick exit is not reaped before it is expected.
        let mut waiting = self.waiting.lock().unwrap();
        let child = command.spawn();
        let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let (status, receiver) = channel();
        waiting.insert(child.id().cast_signed(), Waiter { status, stop_signal });
        Ok((child, receiver))
    }

    pub fn run(&self, command: &mut Command) -> Result<u8> {
        Ok(self.spawn(command)?.1.recv()?)
    }

    /// An error calls it `argv`.
    pub fn succeed(
        &self,
        mut command: Command,
        argv: &[impl std::borrow::Borrow<str>],
    ) -> Result<()> {
        let status = self.run(&mut command)?;
        ensure!(status == 0, "`{}` ended with status {status}", argv.join(" "));
        Ok(())
    }

    /// Returns whether any child is left.
    pub fn reap(&self) -> bool {
        let mut waiting = self.waiting.lock().unwrap();
        loop {
            let (pid, status) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) => (pid, code),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, 128 + signal as i32),
                other => return other.is_ok(),
            };
            if let Some(waiter) = waiting.remove(&pid.as_raw()) {
                _ = waiter.status.send(status.to_le_bytes()[0]);
            }
        }
    }

    /// Returns whether any process has one.
    pub fn send_stop_signals(&self) -> bool {
        let waiting = self.waiting.lock().unwrap();
        let signals = waiting.iter().filter_map(|(&pid, it)| Some((pid, it.stop_signal?)));
        signals.filter(|&(pid, signal)| kill(Pid::from_raw(pid), signal).is_ok()).count() > 0
    }

    pub fn has_stop_signals(&self) -> bool {
        self.waiting.lock().unwrap().values().any(|waiter| waiter.stop_signal.is_some())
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
