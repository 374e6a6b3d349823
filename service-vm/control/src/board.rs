//! The board itself: its updates, its reset and its power.

use std::fs::{self, File};
use std::io::{IsTerminal, Write, stdin, stdout};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use post::{Post, flag, status};
use serde_json::json;
use service_manifest::{INIT_MANIFEST, Init};
use slots::{Medium, Slot, UPDATER_MANIFEST, Updater};

const POLL_PAUSE: Duration = Duration::from_millis(200);
/// Every VM has to stay ready this long, as one that crashes at once has not come up.
const STEADY: Duration = Duration::from_secs(10);
const INSTALL_LOCK: &str = "/run/trestle-update.lock";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the running version, and what the other system slot has
    Status,
    /// Shut the guests down, then the service VMs, and reset the board
    Reboot,
    /// The same, but switch the board off
    Poweroff,
    /// Confirm the running version once every VM is ready. Init runs this
    #[command(hide = true)]
    Confirm,
}

pub struct Board {
    system: Updater,
    post: Post,
}

impl Board {
    /// Whether this service VM is the updater.
    pub fn is_ours() -> bool {
        Path::new(UPDATER_MANIFEST).exists()
    }

    pub fn open() -> Result<Self> {
        let others = "this is for the service VM that has `storage`, in a system with [update]";
        ensure!(Self::is_ours(), others);
        let init: Init = serde_json::from_slice(&fs::read(INIT_MANIFEST)?)?;
        let post = Post::map(init.post.context("the board has no keeper")?)?;
        Ok(Self { system: serde_json::from_slice(&fs::read(UPDATER_MANIFEST)?)?, post })
    }

    fn medium(&self) -> Result<Medium> {
        let file = File::options().read(true).write(true).open(&self.system.device);
        file.map(Medium).with_context(|| format!("cannot open {}", self.system.device))
    }

    fn running(&self) -> Slot {
        Slot::ALL[usize::from(self.post.has(status::SECOND_SLOT))]
    }

    pub fn version(&self) -> u64 {
        self.system.version
    }

    pub fn is_confirmed(&self) -> Result<bool> {
        Ok(self.medium()?.confirmed()? == self.running())
    }

    pub fn run(&self, command: Command, as_json: bool) -> Result<()> {
        match command {
            Command::Status => return self.show(as_json),
            Command::Reboot => self.stop(flag::REBOOT),
            Command::Poweroff => self.stop(flag::POWER_OFF),
            Command::Confirm => self.confirm()?,
        }
        Ok(())
    }

    pub fn update(&self, as_json: bool) -> Result<()> {
        ensure!(!stdin().is_terminal(), "the update comes on standard input: `update <FILE`");
        let (medium, lock) = (self.medium()?, File::create(INSTALL_LOCK)?);
        ensure!(lock.try_lock().is_ok(), "another update is being installed");
        // Until then, the other slot is the one to go back to.
        let running = self.version();
        ensure!(self.is_confirmed()?, "version {running} is not confirmed yet; see `board status`");
        let version =
            medium.install(stdin().lock(), &self.system).context("the update is refused")?;
        Ok(match as_json {
            true => writeln!(stdout(), "{}", json!({ "installed": version })),
            false => writeln!(stdout(), "version {version} is installed; `board reboot` tries it"),
        }?)
    }

    fn stop(&self, request: u32) {
        self.post.say(request);
        while !self.post.has(status::STOPPING) {
            sleep(POLL_PAUSE);
        }
    }

    /// Does not return, or init would run it again.
    fn confirm(&self) -> Result<()> {
        let (medium, running) = (self.medium()?, self.running());
        let mut unready_at = Instant::now();
        // A version that U-Boot has fallen back to becomes the confirmed one too.
        let mut is_confirmed = self.is_confirmed()?;
        while !is_confirmed {
            sleep(POLL_PAUSE);
            if !self.post.has(status::ALL_READY) || self.post.has(status::STOPPING) {
                unready_at = Instant::now();
            } else if unready_at.elapsed() >= STEADY {
                medium.confirm(running)?;
                is_confirmed = true;
                store::say(format_args!(
                    "trestlectl: version {} is confirmed",
                    self.system.version
                ));
            }
        }
        self.post.say(flag::CONFIRM);
        loop {
            std::thread::park();
        }
    }

    fn show(&self, as_json: bool) -> Result<()> {
        let (medium, running, version) = (self.medium()?, self.running(), self.system.version);
        let is_confirmed = self.is_confirmed()?;
        let other_version = medium.header(running.other()).ok().map(|it| it.manifest.version);
        let other_state = match other_version {
            None => "empty",
            Some(_) if medium.pending()? == Some(running.other()) => "pending",
            Some(_) if !is_confirmed && !self.post.has(status::ON_TRIAL) => "damaged",
            Some(_) if !is_confirmed => "confirmed",
            Some(other) if other > version => "failed",
            Some(_) => "former",
        };
        let state = if is_confirmed { "confirmed" } else { "on trial" };
        if as_json {
            let other = json!({ "version": other_version, "state": other_state });
            let (board, slot) = (&self.system.target.board, format!("{running:?}"));
            let all = json!({ "board": board, "version": version, "slot": slot, "state": state, "other": other });
            return Ok(writeln!(stdout(), "{all}")?);
        }
        let other = other_version.map(|version| format!("version {version}, ")).unwrap_or_default();
        writeln!(stdout(), "running: version {version}, {state}, in slot {running:?}")?;
        Ok(writeln!(stdout(), "other:   {other}{other_state}")?)
    }
}
