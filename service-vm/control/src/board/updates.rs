//! Installing and confirming a system, and keeping the roots that the installed versions need.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write, stdin, stdout};
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use post::{flag, status};
use serde_json::json;
use service_manifest::Verity;
use slots::{Header, Incoming, Manifest, Medium, Slot, Updater};
use store::Store;

use super::{Board, Bundles, POLL_PAUSE, STEADY, passing};

/// None for a header that is absent or damaged. A failure to read one is no reason to delete anything.
pub(super) fn if_whole(header: Result<Header>) -> Result<Option<Manifest>> {
    match header {
        Err(error) if error.is::<std::io::Error>() => Err(error),
        header => Ok(header.ok().map(|header| header.manifest)),
    }
}

impl Board {
    pub(super) fn system(&self) -> Result<&Updater> {
        self.updater.as_ref().context("the system file has no [update] table")
    }

    pub(super) fn medium(&self) -> Result<Medium> {
        let device = &self.system()?.device;
        let file = File::options().read(true).write(true).open(device);
        file.map(Medium).with_context(|| format!("cannot open {device}"))
    }

    pub(super) fn running(&self) -> Slot {
        Slot::ALL[usize::from(self.post.has(status::SECOND_SLOT))]
    }

    pub(super) fn running_manifest(&self) -> Result<Manifest> {
        Ok(self.medium()?.header(self.running()).context("the running slot")?.manifest)
    }

    /// None without `[update]`.
    pub fn version(&self) -> Option<u64> {
        self.updater.as_ref().map(|updater| updater.version)
    }

    pub fn is_confirmed(&self) -> Result<bool> {
        Ok(self.medium()?.confirmed()? == self.running())
    }

    pub fn update(&self, as_json: bool) -> Result<()> {
        let running = self.system()?.version;
        ensure!(!stdin().is_terminal(), "the update comes on standard input: `update <FILE`");
        let lock = File::create(passing("update.lock")?)?;
        ensure!(lock.try_lock().is_ok(), "another update is being installed");
        // Until then, the other slot is the one to go back to.
        ensure!(self.is_confirmed()?, "version {running} is not confirmed yet; see `board status`");
        let Manifest { version, bundle, .. } = self
            .install(BufReader::with_capacity(1 << 16, stdin()))
            .context("the update is refused")?;
        let text = match bundle.map(|bundle| bundle.guest) {
            guest if as_json => json!({ "installed": version, "guest": guest }).to_string(),
            None => format!("version {version} is installed; `board reboot` tries it"),
            Some(it) => format!("version {version} of {it} is installed; `reboot {it}` tries it"),
        };
        Ok(writeln!(stdout(), "{text}")?)
    }

    fn install(&self, source: impl BufRead) -> Result<Manifest> {
        let mut update = Incoming::open(source, self.system()?)?;
        match update.header.manifest.bundle.clone() {
            None => {
                let outcome = self.medium()?.install(&mut update, |it| self.take_roots(it));
                // Its roots are of no use without the rest.
                outcome.inspect_err(|_| _ = self.delete_unused())?
            }
            Some(bundle) => {
                let bundles = Bundles::of(self, &bundle.guest)?.with_context(|| {
                    format!("the running system cannot update {} alone", bundle.guest)
                })?;
                bundles.install(&mut update)?
            }
        }
        Ok(update.header.manifest)
    }

    pub(super) fn take_roots(&self, update: &mut Incoming<impl BufRead>) -> Result<()> {
        let store = Store::default();
        self.delete_unused()?;
        update.take_roots(
            |guest, root| store.receive_nameless(&format!("the root of {guest}"), root),
            |verity, file| store.add_root(verity.volume(), &file),
        )
    }

    /// Deletes the bundles that the system has overtaken, and the roots that nothing needs.
    pub(super) fn delete_unused(&self) -> Result<()> {
        if self.updater.is_none() || !self.is_confirmed()? {
            return Ok(());
        }
        let mut manifests = vec![self.running_manifest()?];
        manifests.extend(if_whole(self.medium()?.header(self.running().other()))?);
        for name in self.manifest.bundled.keys() {
            manifests.extend(Bundles::of(self, name)?.map_or(Ok(Vec::new()), |it| it.prune())?);
        }
        let roots = manifests.iter().flat_map(|manifest| manifest.roots.values());
        Store::default().keep_roots(&Vec::from_iter(roots.map(Verity::volume)))
    }

    /// Tells the store which root each guest runs on, before any is served.
    pub(super) fn choose_roots(&self) -> Result<()> {
        for (name, device) in &self.manifest.roots {
            let bundle = Bundles::of(self, name)?.map_or(Ok(None), |it| it.current())?;
            let manifest = bundle.map_or_else(|| self.running_manifest(), Ok)?;
            let root = manifest.roots.get(name).with_context(|| format!("{name} has none"))?;
            Store::default().choose_root(&device.volume, &root.volume())?;
        }
        Ok(())
    }

    /// Returns once the running version is confirmed.
    pub(super) fn confirm(&self) -> Result<()> {
        let mut unready_at = Instant::now();
        // A version that U-Boot has fallen back to becomes the confirmed one too.
        if !self.is_confirmed()? {
            while unready_at.elapsed() < STEADY {
                sleep(POLL_PAUSE);
                if !self.post.has(status::ALL_READY) || self.is_stopping() {
                    unready_at = Instant::now();
                }
            }
            self.medium()?.confirm(self.running())?;
            self.note(&format!("version {} is confirmed", self.system()?.version));
        }
        self.post.say(flag::CONFIRM);
        Ok(())
    }
}
