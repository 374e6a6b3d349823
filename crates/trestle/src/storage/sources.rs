//! What each volume's source was like when it was imported. This is kept beside the disk, so that
//! a new disk depends on its sources' contents alone. Losing it loses no data.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use volumes::{BLOCK, Declared};

use crate::host::files::with_suffix;
use crate::run::state::{read_json, write_json};

pub struct Sources {
    file: PathBuf,
    records: BTreeMap<String, Record>,
    is_changed: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    source: Option<Fingerprint>,
    is_imported: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    len: u64,
    modified: SystemTime,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    Same,
    Changed,
    /// The volume did not come from this source, as far as is known.
    Unrelated,
}

impl Fingerprint {
    /// Of a file, or of all that is in a folder.
    pub fn of(path: &Path) -> Result<Self> {
        let is_folder = path.is_dir();
        let mut all = Self { len: 0, modified: SystemTime::UNIX_EPOCH };
        for entry in walkdir::WalkDir::new(path.canonicalize()?) {
            let found = entry?.metadata()?;
            all.len +=
                if is_folder { found.len().next_multiple_of(BLOCK) + BLOCK } else { found.len() };
            all.modified = all.modified.max(found.modified()?);
        }
        Ok(all)
    }
}

impl Sources {
    pub fn beside(disk: &Path) -> Result<Self> {
        let file = with_suffix(disk, ".json");
        let records = if disk.exists() { read_json(&file)? } else { None };
        Ok(Self { file, records: records.unwrap_or_default(), is_changed: false })
    }

    pub fn compare(&mut self, volume: &Declared, now: &Fingerprint) -> Relation {
        let name = volume.name.as_str();
        // Format 1 knew a volume by the last part of its name.
        let former = volume.renamed_from.iter().map(|it| it.as_str()).chain([volume.name.base()]);
        let inherited = former.filter_map(|name| self.records.get(name)).next().cloned();
        if let Some(record) = inherited.filter(|_| !self.records.contains_key(name)) {
            self.records.insert(name.into(), record);
            self.is_changed = true;
        }
        match self.records.get(name) {
            Some(Record { source: Some(then), is_imported: true }) if then == now => Relation::Same,
            Some(Record { is_imported: true, .. }) => Relation::Changed,
            _ => Relation::Unrelated,
        }
    }

    /// With None, the board is about to make the volume from nothing.
    pub fn note(&mut self, volume: &Declared, source: Option<Fingerprint>) {
        let record = Record { is_imported: source.is_some(), source };
        self.is_changed |=
            self.records.insert(volume.name.to_string(), record.clone()) != Some(record);
    }

    pub fn save(&self) -> Result<()> {
        if self.is_changed { write_json(&self.file, &self.records) } else { Ok(()) }
    }
}
