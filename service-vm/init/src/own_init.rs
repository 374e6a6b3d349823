//! A root file system's own init. It becomes process 1, and Trestle's goes on beside it, for the
//! agent, the watchdog, the power button and DHCP.

use std::io::{PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use service_manifest::OWN_INIT;

use crate::children::Children;
use crate::{say, sys};

/// systemd gives a device 90 seconds to appear.
const BOOT_LIMIT: Duration = Duration::from_secs(120);
const SHUTDOWN_SCRIPTS_LIMIT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub struct OwnInit {
    /// Process 1 waits for a byte from this.
    go_ahead: PipeWriter,
    has_started: AtomicBool,
    is_systemd: bool,
}

impl OwnInit {
    /// Returns in a new process.
    pub fn fork() -> Result<Self> {
        let program = Path::new(OWN_INIT).canonicalize().context(OWN_INIT)?;
        let (mut waiting, go_ahead) = std::io::pipe()?;
        if sys::fork()? {
            return Ok(Self {
                go_ahead,
                has_started: false.into(),
                is_systemd: program.ends_with("systemd"),
            });
        }
        drop(go_ahead);
        let error = match waiting.read_exact(&mut [0]) {
            Ok(()) => Command::new(OWN_INIT).exec(),
            Err(error) => error,
        };
        say(format_args!("init: cannot run {OWN_INIT}: {error}"));
        std::process::exit(1)
    }

    /// Waits for systemd to finish its boot. No other init tells when it has.
    pub fn start(&self, children: &Children) -> Result<()> {
        self.has_started.store(true, Ordering::Relaxed);
        (&self.go_ahead).write_all(&[0])?;
        let begun = Instant::now();
        while self.is_systemd && begun.elapsed() < BOOT_LIMIT {
            std::thread::sleep(RETRY_PAUSE);
            if ["running", "degraded", "maintenance"].contains(&state(children, true)?.as_str()) {
                break;
            }
        }
        Ok(())
    }

    pub fn has_started(&self) -> bool {
        self.has_started.load(Ordering::Relaxed)
    }

    /// Only systemd can be asked. Any other init shows it by signalling this process, which may
    /// be some time after the request. So this waits if a shutdown `is_likely`.
    pub fn is_stopping(&self, is_likely: bool, children: &Children) -> bool {
        let is_known = || {
            children.is_closed()
                || self.is_systemd && state(children, false).is_ok_and(|it| it == "stopping")
        };
        let begun = Instant::now();
        while !is_known() {
            if !is_likely || begun.elapsed() > SHUTDOWN_SCRIPTS_LIMIT {
                return false;
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        true
    }

    pub fn power_off(&self, children: &Children) {
        let argv: &[&str] =
            if self.is_systemd { &["systemctl", "poweroff"] } else { &["poweroff"] };
        if let Err(error) = children.spawn(&mut children.command(argv)) {
            say(format_args!("init: {error:#}"));
        }
    }
}

fn state(children: &Children, waits: bool) -> Result<String> {
    let mut systemctl = children.command(&["systemctl", "is-system-running"]);
    systemctl.args(waits.then_some("--wait")).stdout(Stdio::piped()).stderr(Stdio::null());
    let output = children.spawn(&mut systemctl)?.0.stdout.context("no output pipe")?;
    Ok(std::io::read_to_string(output)?.trim().into())
}

/// Whether only process 1, this one and the kernel's threads are left.
pub fn are_others_gone() -> bool {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let programs = entries.filter(|entry| entry.path().join("exe").read_link().is_ok());
    let mut pids = programs.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    pids.all(|pid| pid == 1 || pid == std::process::id())
}

/// Whether a script's last command, if it is run, asks for a reboot or a shutdown.
pub fn ends_vm(script: &[u8]) -> bool {
    let script = String::from_utf8_lossy(script);
    let last = script.split([';', '&', '|', '\n']).rfind(|part| !part.trim().is_empty());
    let program = last.and_then(|command| command.split_whitespace().next()?.rsplit('/').next());
    matches!(program, Some("reboot" | "poweroff" | "halt"))
}
