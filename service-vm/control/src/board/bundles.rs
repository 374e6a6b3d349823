//! One guest's own updates. Each is a file, whose name is its state, and is tried once.

use std::fs::{self, File};
use std::io::{BufRead, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use service_manifest::{BundledGuest, DeviceRequest, DiskChange};
use slots::{HEADER_BYTES, Header, Incoming, Manifest};
use store::Store;
use vm_control::keeper::GRACE_SECONDS;
use vm_control::{Order, Refusal, Report, State, Verb};

use super::updates::if_whole;
use super::{Board, STEADY, lasting, lock, passing, read_json, rename_lastingly};
use crate::guest::{Guest, counter, order, state};

const PENDING: &str = "pending";
const ON_TRIAL: &str = "on trial";
const CONFIRMED: &str = "confirmed";
const FAILED: &str = "failed";

pub struct Bundles<'a> {
    board: &'a Board,
    plan: &'a BundledGuest,
    guest: Guest,
    folder: PathBuf,
}

/// It is in RAM, so a trial does not outlast the caretaker.
#[derive(Serialize, Deserialize)]
struct Trial {
    crashes_before: u64,
    /// On the caretaker's monotonic clock.
    deadline: Duration,
}

fn uptime() -> Result<Duration> {
    Ok(nix::time::ClockId::CLOCK_MONOTONIC.now()?.into())
}

impl<'a> Bundles<'a> {
    /// None for a guest that cannot be updated alone.
    pub fn of(board: &'a Board, name: &str) -> Result<Option<Self>> {
        let Some(plan) = board.manifest.bundled.get(name) else { return Ok(None) };
        let folder = lasting(&format!("bundles/{name}"));
        Ok(Some(Self { board, plan, guest: Guest::named(name)?, folder }))
    }

    fn name(&self) -> &str {
        &self.guest.0.name
    }

    fn lock(&self) -> Result<File> {
        lock(&format!("guest-{}", self.name()))
    }

    fn trial_file(&self) -> Result<PathBuf> {
        passing(&format!("trial-{}", self.name()))
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        rename_lastingly(&self.folder.join(from), &self.folder.join(to))
    }

    fn check(&self, manifest: &Manifest) -> Result<()> {
        let (new, system) = (manifest.version, self.board.system()?.version);
        ensure!(
            new > system,
            "it is version {new}, and a bundle has to be newer than the system, which is {system}"
        );
        ensure!(
            manifest.bundle.as_ref().is_some_and(|bundle| bundle.shape == self.plan.shape),
            "the running system gives {} other memory, vCPUs, devices or disks; update the whole system",
            self.name()
        );
        Ok(())
    }

    /// The bundle in that state, if there is one that this system can run.
    fn find(&self, state: &str) -> Option<Manifest> {
        let header = Header::read(File::open(self.folder.join(state)).ok()?).ok()?;
        self.check(&header.manifest).ok().map(|()| header.manifest)
    }

    /// The one that runs, or ran last. None if that is not a bundle.
    pub(super) fn current(&self) -> Result<Option<Manifest>> {
        let version = self.guest.tell(Verb::Report)?.label;
        let mut found = [ON_TRIAL, CONFIRMED].into_iter().filter_map(|state| self.find(state));
        Ok(found.find(|manifest| manifest.version == version))
    }

    /// Each version, with its state.
    pub fn all(&self) -> Vec<(u64, &'static str)> {
        let found = |state| Some((self.find(state)?.version, state));
        [CONFIRMED, ON_TRIAL, PENDING, FAILED].into_iter().filter_map(found).collect()
    }

    /// Deletes those that can never run again. Returns those that can.
    pub(super) fn prune(&self) -> Result<Vec<Manifest>> {
        let _lock = self.lock()?;
        let mut kept = Vec::new();
        for state in [PENDING, ON_TRIAL, CONFIRMED, FAILED] {
            let file = self.folder.join(state);
            if !file.try_exists()? {
                continue;
            }
            match if_whole(Header::read(File::open(&file)?))?.filter(|it| self.check(it).is_ok()) {
                None => fs::remove_file(file)?,
                Some(manifest) => kept.extend((state != FAILED).then_some(manifest)),
            }
        }
        Ok(kept)
    }

    pub(super) fn install(&self, update: &mut Incoming<impl BufRead>) -> Result<()> {
        let (name, new) = (self.name(), update.header.manifest.version);
        self.check(&update.header.manifest)?;
        if let Some(Manifest { version, .. }) = self.find(ON_TRIAL) {
            bail!("version {version} of {name} is still on trial");
        } else if let Some(old) = self.find(CONFIRMED).filter(|old| old.version > new) {
            bail!("it is version {new}, and {name} has confirmed version {}", old.version);
        }
        let header = update.header.to_bytes()?;
        let file = Store::default().receive_nameless("it", header.chain(update.image()))?;
        self.board.take_roots(update)?;

        let _lock = self.lock()?;
        fs::create_dir_all(&self.folder)?;
        for stale in ["new", FAILED].map(|state| self.folder.join(state)) {
            stale.exists().then(|| fs::remove_file(stale)).transpose()?;
        }
        file.link(&self.folder.join("new"))?;
        self.rename("new", PENDING)
    }

    /// Whether the guest's next start is of other images than its last.
    pub fn has_change(&self) -> bool {
        [PENDING, ON_TRIAL].iter().any(|state| self.find(state).is_some())
    }

    /// A guest that is stopped during its trial has not come up.
    pub fn end_trial(&self) -> Result<()> {
        let _lock = self.lock()?;
        self.fail_trial("it was stopped")
    }

    fn fail_trial(&self, why: &str) -> Result<()> {
        let Some(Manifest { version, .. }) = self.find(ON_TRIAL) else { return Ok(()) };
        self.board.note(&format!("version {version} of {} has failed: {why}", self.name()));
        self.rename(ON_TRIAL, FAILED)
    }

    /// Starts the newest version that has not failed. `base` has the choice of memory and devices.
    pub fn start(&self, base: Order) -> Result<()> {
        let _lock = self.lock()?;
        self.start_locked(base)
    }

    fn start_locked(&self, base: Order) -> Result<()> {
        let report = self.guest.tell(Verb::Report)?;
        ensure!(state(&report)? == State::Off, "{}: {}", self.name(), Refusal::NotOff);
        self.fail_trial("it was stopped")?;
        if self.find(PENDING).is_some() {
            let deadline = uptime()? + Duration::from_secs(self.plan.trial_seconds);
            let trial = Trial { crashes_before: counter(&report, "crashes"), deadline };
            fs::write(self.trial_file()?, serde_json::to_vec(&trial)?)?;
            self.rename(PENDING, ON_TRIAL)?;
        }
        for state in [ON_TRIAL, CONFIRMED] {
            let Some(manifest) = self.find(state) else { continue };
            // A failure here is not the bundle's, and must not start an older version.
            self.serve_root(&manifest)?;
            match self.start_bundle(state, &manifest, base) {
                Ok(()) => return Ok(()),
                Err(error) if state == ON_TRIAL => self.fail_trial(&format!("{error:#}"))?,
                // The user's own choice of memory or vCPUs may be the cause.
                Err(error) if base.memory_mebibytes != 0 || base.vcpus != 0 => return Err(error),
                Err(error) => self.board.note(&format!("{error:#}; the system's version starts")),
            }
        }
        self.serve_root(&self.board.running_manifest()?)?;
        self.guest.connect()?.order(Order { verb: Verb::Start as u32, ..base }).map(drop)
    }

    fn start_bundle(&self, state: &str, manifest: &Manifest, base: Order) -> Result<()> {
        let mut file = File::open(self.folder.join(state))?;
        let lens = manifest.bundle.as_ref().context("it is not a bundle")?.lens;
        let mut start = Order { verb: Verb::StartLoaded as u32, label: manifest.version, ..base };
        file.seek(SeekFrom::Start(HEADER_BYTES as u64))?;
        file.read_exact(&mut start.signature)?;
        self.guest.load_and_start(lens.map(|len| (&file).take(len)), start)
    }

    fn serve_root(&self, manifest: &Manifest) -> Result<()> {
        let Some(device) = self.board.manifest.roots.get(self.name()) else { return Ok(()) };
        let root = manifest.roots.get(self.name()).context("it has no root")?.volume();
        crate::disk::ask_patiently(&device.label, &DeviceRequest::Change(DiskChange::Root(root)))
    }

    /// Starts the guest with the board, and judges its trial. For the caretaker, each second.
    pub(super) fn attend(&self, ready_since: &mut Option<Instant>) -> Result<()> {
        let _lock = self.lock()?;
        let report = self.guest.tell(Verb::Report)?;
        let is_off = state(&report)? == State::Off;
        let on_trial = self.find(ON_TRIAL);
        let is_ready = on_trial.is_some() && self.is_ready(&report)?;
        *ready_since = is_ready.then(|| ready_since.unwrap_or_else(Instant::now));
        if self.board.is_stopping() {
            return Ok(());
        } else if is_off && counter(&report, "boots") == 0 {
            self.fail_trial("the board was reset")?;
            let is_wanted = self.plan.starts_with_board;
            return if is_wanted { self.start_locked(order(Verb::Start)) } else { Ok(()) };
        }
        let Some(Manifest { version, .. }) = on_trial else { return Ok(()) };
        let failure = match read_json::<Trial>(self.trial_file()?)? {
            None => "its manager was restarted",
            Some(trial) if counter(&report, "crashes") > trial.crashes_before => "it has crashed",
            Some(_) if ready_since.is_some_and(|since| since.elapsed() >= STEADY) => {
                self.rename(ON_TRIAL, CONFIRMED)?;
                self.board.note(&format!("version {version} of {} is confirmed", self.name()));
                return Ok(());
            }
            Some(trial) if uptime()? >= trial.deadline => "it has not come up in time",
            Some(_) => return Ok(()),
        };
        self.guest.shut_down(Verb::Stop, GRACE_SECONDS)?;
        self.fail_trial(failure)?;
        if self.board.is_stopping() { Ok(()) } else { self.start_locked(order(Verb::Start)) }
    }

    fn is_ready(&self, report: &Report) -> Result<bool> {
        Ok(match self.plan.says_when_ready {
            true => report.is_ready != 0,
            false => state(report)? == State::Running,
        })
    }
}
