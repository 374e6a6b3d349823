//! A system's lock file: the version of each input. Debian and crates.io never change what a version
//! holds, and the versions of Trestle and of the SDK end in a hash of their contents.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::inputs::{self, Input};
use crate::host::cache::{Cache, key};
use crate::host::files::replace;

const HEADING: &str =
    "# What this system is built from. `trestle build-image --lock` writes this file.\n";
const REMEDY: &str = "`build-image --lock` pins what this machine has";

#[derive(Clone, Debug, Default)]
pub struct Lock {
    /// None if the system has no lock file.
    file: Option<PathBuf>,
    pins: BTreeMap<String, String>,
}

impl Lock {
    pub fn beside(system: &Path) -> PathBuf {
        system.with_extension("lock")
    }

    pub fn read(file: &Path) -> Result<Self> {
        match fs::read_to_string(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            text => {
                let pins =
                    text.map_err(anyhow::Error::new).and_then(|text| Ok(toml::from_str(&text)?));
                Ok(Self {
                    file: Some(file.into()),
                    pins: pins.with_context(|| format!("cannot read {}", file.display()))?,
                })
            }
        }
    }

    /// Keeps the pins of what only other boards need.
    pub fn update(file: &Path, inputs: &BTreeSet<Input>) -> Result<()> {
        let (mut pins, mut fresh) = (Self::read(file)?.pins, BTreeMap::new());
        for Input { name, version, .. } in inputs.iter().filter(|input| input.needs_pin()) {
            let other = fresh.insert(name.clone(), version.clone()).unwrap_or(version.clone());
            ensure!(
                other == *version,
                "the cache has {name} {other} and {version}; run `trestle clean` first"
            );
        }
        pins.append(&mut fresh);
        replace(file, |new| Ok(fs::write(new, HEADING.to_owned() + &toml::to_string(&pins)?)?))
    }

    pub fn check(&self, inputs: &BTreeSet<Input>) -> Result<()> {
        let Some(file) = self.file.as_deref().map(Path::display) else { return Ok(()) };
        inputs.iter().filter(|input| input.needs_pin()).try_for_each(
            |Input { name, version, .. }| {
                let pinned = self
                    .pins
                    .get(name)
                    .with_context(|| format!("{file} does not pin {name}; {REMEDY}"))?;
                ensure!(
                    pinned == version,
                    "{file} pins {name} {pinned}, but only {version} can be had; {REMEDY}"
                );
                Ok(())
            },
        )
    }

    /// apt then takes these versions, where its mirror still has them.
    pub fn apt_preferences(&self) -> String {
        let is_word = |text: &str| !text.contains(char::is_whitespace);
        let pins = self.pins.iter().filter(|(name, version)| is_word(name) && is_word(version));
        pins.map(|(name, version)| {
            format!("Package: {name}\nPin: version {version}\nPin-Priority: 1001\n\n")
        })
        .collect()
    }
}

impl Cache {
    /// Like [`Cache::entry`], for one that holds Debian's packages: if the usual entry has other
    /// versions than the lock file, this is another.
    pub fn pinned_entry(
        &self,
        name: &str,
        fill: impl FnOnce(&Path) -> Result<Vec<Input>>,
    ) -> Result<(PathBuf, Vec<Input>)> {
        let differs = |input: &Input| {
            self.pins.pins.get(&input.name).is_some_and(|pin| *pin != input.version)
        };
        let has_other_versions =
            |usual: PathBuf| !inputs::recorded(&usual).is_ok_and(|all| !all.iter().any(differs));
        let is_other = self.find(name).is_some_and(has_other_versions);
        let name = if is_other { key(name, [self.pins.apt_preferences()]) } else { name.into() };
        let entry = self.entry(&name, |entry| inputs::record(entry, &fill(entry)?))?;
        inputs::recorded(&entry).map(|inputs| (entry, inputs))
    }
}
