//! The user's services: keeping them running, labelling their output, and waiting for them.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::{Signal, killpg};
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};
use nix::unistd::Pid;
use service_manifest::{Process, Readiness, Service};

use crate::children::Children;
use crate::identity::Identity;
use crate::{RESPAWN_PAUSE, say, sys};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A service that has run this long has stopped failing.
const STEADY_RUN: Duration = Duration::from_secs(10);
const PORT_CHECK_PAUSE: Duration = Duration::from_millis(50);
const COMMAND_CHECK_PAUSE: Duration = Duration::from_millis(250);
const LATE_CHECK_PAUSE: Duration = Duration::from_secs(2);
const CHECK_LIMIT: Duration = Duration::from_secs(30);
const LONGEST_LINE: u64 = 4096;

pub struct Started {
    service: &'static Service,
    children: &'static Children,
    attempts: Arc<Attempts>,
}

#[derive(Default)]
struct Attempts {
    /// Whether the first could run its program.
    first: OnceLock<bool>,
    has_any_run: AtomicBool,
}

pub fn start(service: &'static Service, children: &'static Children) -> Started {
    let attempts = Arc::new(Attempts::default());
    let shared = attempts.clone();
    thread::spawn(move || supervise(service, children, &shared));
    Started { service, children, attempts }
}

impl Started {
    pub fn becomes_ready_in_time(&self) -> bool {
        let Service { name, process, ready_seconds } = self.service;
        let (begun, is_command) =
            (Instant::now(), matches!(process.ready, Some(Readiness::Command(_))));
        // That has been reported, and waiting is not likely to mend it.
        if !self.attempts.first.wait() {
            return false;
        }
        while let Err(reason) = self.check() {
            if begun.elapsed().as_secs() >= *ready_seconds {
                say(format_args!("init: {name} is not ready after {ready_seconds} s: {reason:#}"));
                return false;
            }
            thread::sleep(if is_command { COMMAND_CHECK_PAUSE } else { PORT_CHECK_PAUSE });
        }
        true
    }

    pub fn await_late(&self) {
        while self.check().is_err() {
            thread::sleep(LATE_CHECK_PAUSE);
        }
        say(format_args!("init: {} is ready", self.service.name));
    }

    /// Fails with the reason that it is not ready.
    fn check(&self) -> Result<()> {
        ensure!(self.attempts.has_any_run.load(Ordering::Relaxed), "it has not started");
        match &self.service.process.ready {
            None => Ok(()),
            Some(Readiness::Port(port)) => check_port(*port),
            Some(Readiness::Command(argv)) => {
                check_command(argv, &self.service.process, self.children)
            }
        }
    }
}

fn supervise(service: &Service, children: &Children, attempts: &Attempts) {
    let (name, mut pause, mut failures) = (&service.name, RESPAWN_PAUSE, 0);
    let mut has_succeeded = false;
    while !children.is_closed() {
        let begun = Instant::now();
        let outcome = run(service, children, || {
            attempts.has_any_run.store(true, Ordering::Relaxed);
            _ = attempts.first.set(true);
        });
        let has_failed = !matches!(outcome, Ok(0));
        if !has_failed || begun.elapsed() >= STEADY_RUN {
            (pause, failures) = (RESPAWN_PAUSE, 0);
        }
        if has_failed && !children.is_closed() {
            (pause, failures) = (LONGEST_PAUSE.min(2 * pause), failures + 1);
            let how = match outcome {
                Ok(status) => format!("ended with status {status}"),
                Err(error) => format!("did not start: {error:#}"),
            };
            say(format_args!(
                "init: {name} {how}; failure {failures}, next attempt in {pause:.1?}"
            ));
        } else if !children.is_closed() && !std::mem::replace(&mut has_succeeded, true) {
            say(format_args!(
                "init: {name} ended with status 0, and starts again each time it does"
            ));
        }
        _ = attempts.first.set(false);
        thread::sleep(pause);
    }
}

fn run(
    Service { name, process, .. }: &Service,
    children: &Children,
    on_start: impl Fn(),
) -> Result<u8> {
    let (mut command, identity) = command(&process.command, process, children)?;
    let (screen, terminal) = open_terminal()?;
    // So that it can open /dev/stdout.
    fchown(&terminal, identity.map(|it| it.user.as_raw()), None)?;
    command.stdout(terminal.try_clone()?).stderr(terminal);
    let stop_signal = process.stop_signal.as_deref().and_then(parse_signal);
    let (child, status) = children.spawn_with(&mut command, stop_signal)?;
    drop(command);
    on_start();
    let label = name.clone();
    thread::spawn(move || show_lines(&label, screen));
    let status = status.recv()?;
    // What it has left behind would keep its ports from the next attempt.
    _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
    Ok(status)
}

fn parse_signal(text: &str) -> Option<Signal> {
    let named = || format!("SIG{}", text.to_uppercase().trim_start_matches("SIG")).parse().ok();
    text.parse::<i32>().map_or_else(|_| named(), |number| number.try_into().ok())
}

/// With the process's user, environment and folder, in a process group of its own.
fn command(
    argv: &[String],
    process: &Process,
    children: &Children,
) -> Result<(Command, Option<Identity>)> {
    ensure!(!argv.is_empty(), "it has no command");
    let mut command = children.command(argv);
    let identity = process.user.as_deref().map(Identity::find).transpose()?;
    if let Some(identity) = &identity {
        command.env("HOME", &identity.home).envs(children.environment());
        sys::run_as(&mut command, identity.clone());
    }
    if let Some(folder) = &process.folder {
        ensure!(Path::new(folder).is_dir(), "there is no folder {folder}");
        command.current_dir(folder);
    }
    command.envs(&process.environment).process_group(0);
    Ok((command, identity))
}

/// On a pipe, most programs would hold their output back until they had a page of it.
fn open_terminal() -> Result<(impl Read + use<>, File)> {
    let screen = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    unlockpt(&screen)?;
    let mut options = File::options();
    let terminal =
        options.write(true).custom_flags(nix::libc::O_NOCTTY).open(ptsname_r(&screen)?)?;
    let mut settings = tcgetattr(&terminal)?;
    settings.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&terminal, SetArg::TCSANOW, &settings)?;
    Ok((screen, terminal))
}

fn show_lines(label: &str, screen: impl Read) {
    let mut screen = BufReader::new(screen);
    loop {
        let mut line = Vec::new();
        // A terminal ends with an error, which may follow half a line.
        _ = screen.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
        if line.is_empty() {
            return;
        }
        say(format_args!("{label}: {}", String::from_utf8_lossy(&line).trim_end()));
    }
}

fn check_port(port: u16) -> Result<()> {
    let hosts: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let is_open = hosts.iter().any(|host| TcpStream::connect_timeout(host, CHECK_LIMIT).is_ok());
    ensure!(is_open, "nothing listens on port {port} of the loopback address");
    Ok(())
}

fn check_command(argv: &[String], process: &Process, children: &Children) -> Result<()> {
    let ((mut command, _), line) = (command(argv, process, children)?, argv.join(" "));
    let (child, status) = children.spawn(command.stdout(Stdio::null()).stderr(Stdio::null()))?;
    let status = status.recv_timeout(CHECK_LIMIT);
    _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
    let status = status.ok().with_context(|| format!("`{line}` does not end"))?;
    ensure!(status == 0, "`{line}` ends with status {status}");
    Ok(())
}
