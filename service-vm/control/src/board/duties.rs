//! What the caretaker does unasked. No failure here may keep a person from reaching the board.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::signal::{SigSet, Signal};
use service_manifest::{ADMINISTRATOR_HOME, IDENTITY_DIRECTORY};
use slots::Identity;
use vm_control::keeper::Reason;

use super::logs::Saver;
use super::time::Lease;
use super::{Board, Bundles};

const PAUSE: Duration = Duration::from_secs(1);

/// None after a failure, which the console then shows.
fn attempt<T>(what: &str, outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| store::say(format_args!("trestlectl: {what}: {error:#}"))).ok()
}

/// Does `duty` each second, and reports the first of each run of failures.
fn repeat(what: String, mut duty: impl FnMut() -> Result<()> + Send + 'static) {
    thread::spawn(move || {
        let mut was_done = true;
        loop {
            was_done = if was_done { attempt(&what, duty()).is_some() } else { duty().is_ok() };
            thread::sleep(PAUSE);
        }
    });
}

impl Board {
    /// Runs in each boot of this VM. The other VMs wait for the first.
    pub(super) fn begin(&self) {
        let identity = self.updater.as_ref().map(|_| self.medium()?.identity());
        let identity = attempt("the card", identity.transpose()).flatten().unwrap_or_default();
        attempt("cannot use the card's identity", self.take_identity(&identity));
        attempt("cannot choose the guests' roots", self.choose_roots());
        if let Some(epoch) = self.epoch() {
            attempt("cannot restore the time", post::clock::follow(epoch));
            return;
        }
        let lease = attempt("cannot read the time", Lease::read()).flatten();
        attempt("cannot restore the time", lease.map_or(Ok(()), Lease::restore_time));
        attempt("cannot hand out the card's identity", self.hand_out(&identity));
        attempt("cannot save the time", self.publish_time(&mut None));
        attempt("cannot save a log", self.note_start(self.cause_of_start(lease)));
        attempt("cannot delete old roots", self.delete_unused());
    }

    fn cause_of_start(&self, lease: Option<Lease>) -> &'static str {
        match (Reason::of_status(self.post.status()), lease) {
            (Some(Reason::Hang), _) => "the watchdog reset the board, as seL4 had hung",
            (Some(Reason::RebootRequest), _) => "a reboot was asked for",
            (Some(Reason::PowerOffRequest), _) => "the board had been switched off",
            (Some(Reason::CrashOnTrial), _) => "a VM crashed in a version that was on trial",
            (Some(Reason::NotConfirmed), _) => "a version on trial did not come up in time",
            (Some(Reason::DeadCaretaker), _) => "the service VM with the board's disk stayed down",
            (None, Some(lease)) if lease.is_last => "the board had been shut down",
            (None, Some(_)) => "the power was cut",
            (None, None) => "this is the board's first start",
        }
    }

    fn take_identity(&self, identity: &Identity) -> Result<()> {
        let folder = Path::new(IDENTITY_DIRECTORY);
        let own_name = &self.manifest.ports[self.manifest.own_index];
        post::identity::unpack(&identity.part_for(own_name)?, folder)?;
        identity.name.as_ref().map(nix::unistd::sethostname).transpose()?;
        let admitted = Path::new(ADMINISTRATOR_HOME).join(".ssh/authorized_keys");
        if let (Ok(keys), true) = (fs::read(folder.join("authorized_keys")), admitted.exists()) {
            let keys = String::from_utf8_lossy(&keys).replace(['\r', '\u{feff}'], "");
            writeln!(File::options().append(true).open(admitted)?, "{keys}")?;
        }
        Ok(())
    }

    fn hand_out(&self, identity: &Identity) -> Result<()> {
        let vms = || self.manifest.ports.iter().zip(&self.manifest.takes_identity);
        for ((name, _), notice) in vms().zip(&self.notices) {
            notice.set_identity(&identity.part_for(name)?);
        }
        let is_taken = |wanted: &&String| vms().any(|(name, &takes)| name == *wanted && takes);
        if let Some(name) = identity.files.keys().find(|name| !is_taken(name)) {
            bail!("it has files for `{name}`, and no such VM takes any");
        }
        Ok(())
    }

    /// Returns when this VM shuts down.
    pub(super) fn attend(self) -> Result<()> {
        let board = &*Box::leak(Box::new(self));
        let ending = SigSet::from(Signal::SIGTERM);
        ending.thread_block()?;

        for name in board.manifest.bundled.keys() {
            let (bundles, mut ready_since) = (Bundles::of(board, name)?, None);
            let duty = move || bundles.as_ref().map_or(Ok(()), |it| it.attend(&mut ready_since));
            repeat(format!("cannot attend to {name}"), duty);
        }
        if board.updater.is_some() {
            thread::spawn(|| attempt("cannot confirm this version", board.confirm()));
        }
        if !board.manifest.time_servers.is_empty() {
            thread::spawn(|| board.follow_time_servers());
        }
        let lease = &*Box::leak(Box::new(Mutex::new(Lease::read().unwrap_or_default())));
        repeat("cannot save the time".into(), || board.publish_time(&mut lease.lock().unwrap()));
        let mut saver = Saver::default();
        repeat("cannot save the logs".into(), move || saver.save_if_due(board));

        ending.wait()?;
        // It stays locked, or the next second would bring a new lease.
        std::mem::forget(lease.lock());
        attempt("cannot save the time", board.end_lease());
        board.save_logs()
    }
}
