//! What each volume's source was like when it was imported. This is kept beside the disk, so that
//! a new disk depends on its sources' contents alone. Losing it loses no data.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use system_plan::system::Application;
use volumes::{BLOCK, Declared};
use walkdir::WalkDir;

use crate::application::fingerprint;
use crate::host::files::{data_ranges, with_suffix};
use crate::run::state::{read_json, write_json};

const CHUNK_BYTES: u64 = 64 << 10;

pub struct Sources {
    file: PathBuf,
    records: BTreeMap<String, Record>,
    saved: BTreeMap<String, Record>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    source: Option<Fingerprint>,
    is_imported: bool,
    /// Of the contents. Trestle 0.1 kept none.
    digest: Option<String>,
    /// The source as it was when it was last found to have other contents.
    changed: Option<Fingerprint>,
}

/// Quick to take. While it stays the same, the contents are not read.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Fingerprint {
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
    fn of(path: &Path) -> Result<Self> {
        let is_folder = path.is_dir();
        let mut all = Self { len: 0, modified: SystemTime::UNIX_EPOCH };
        for entry in WalkDir::new(path.canonicalize()?) {
            let found = entry?.metadata()?;
            all.len +=
                if is_folder { found.len().next_multiple_of(BLOCK) + BLOCK } else { found.len() };
            all.modified = all.modified.max(found.modified()?);
        }
        Ok(all)
    }
}

/// Of names and contents alone, which a checkout or a copy leaves as they were.
fn digest(path: &Path) -> Result<String> {
    let (root, mut hash) = (path.canonicalize()?, Sha256::new());
    for entry in WalkDir::new(&root).sort_by_file_name() {
        let entry = entry?;
        let target = entry.path_is_symlink().then(|| entry.path().read_link()).transpose()?;
        for text in [entry.path().strip_prefix(&root)?, &target.unwrap_or_default()] {
            hash.update([text.as_os_str().as_encoded_bytes(), b"\0"].concat());
        }
        if entry.file_type().is_file() {
            hash_contents(&File::open(entry.path())?, &mut hash)?;
        }
    }
    Ok(format!("{:x}", hash.finalize()))
}

/// Zeroes and holes count as the same, and holes take no time.
fn hash_contents(file: &File, hash: &mut Sha256) -> Result<()> {
    let (len, mut next) = (file.metadata()?.len(), 0);
    hash.update(len.to_le_bytes());
    for data in data_ranges(file, 0..len)? {
        next = next.max(data.start / CHUNK_BYTES * CHUNK_BYTES);
        while next < data.end {
            let mut chunk = vec![0; CHUNK_BYTES.min(len - next).try_into()?];
            file.read_exact_at(&mut chunk, next)?;
            if chunk != vec![0; chunk.len()] {
                hash.update(next.to_le_bytes());
                hash.update(chunk);
            }
            next += CHUNK_BYTES;
        }
    }
    Ok(())
}

impl Sources {
    pub fn beside(disk: &Path) -> Result<Self> {
        let file = with_suffix(disk, ".json");
        let saved: BTreeMap<_, _> =
            if disk.exists() { read_json(&file)?.unwrap_or_default() } else { BTreeMap::new() };
        Ok(Self { file, records: saved.clone(), saved })
    }

    pub fn compare(&mut self, volume: &Declared, source: &Path) -> Result<Relation> {
        // Format 1 knew a volume by the last part of its name.
        let former = volume.renamed_from.iter().map(|it| it.as_str()).chain([volume.name.base()]);
        let inherited = former.filter_map(|name| self.records.get(name)).next().cloned();
        let record =
            self.records.entry(volume.name.to_string()).or_insert(inherited.unwrap_or_default());
        if !record.is_imported {
            return Ok(Relation::Unrelated);
        }
        let now = Some(Fingerprint::of(source)?);
        if now == record.source && record.digest.is_none() {
            record.digest = Some(digest(source)?);
        } else if now != record.source && now != record.changed {
            let is_same = record.digest == Some(digest(source)?);
            *if is_same { &mut record.source } else { &mut record.changed } = now.clone();
        }
        Ok(if now == record.source { Relation::Same } else { Relation::Changed })
    }

    /// With None, the board is about to make the volume from nothing.
    pub fn note(&mut self, volume: &Declared, source: Option<&Path>) -> Result<()> {
        let record = Record {
            source: source.map(Fingerprint::of).transpose()?,
            is_imported: source.is_some(),
            digest: source.map(digest).transpose()?,
            changed: None,
        };
        self.records.insert(volume.name.to_string(), record);
        Ok(())
    }

    /// Returns whether it has changed. Importing it again loses nothing, so its contents are not compared.
    pub fn note_root(&mut self, application: &Application) -> Result<bool> {
        let record = Record { digest: Some(fingerprint(application)?), ..Record::default() };
        Ok(self.records.insert(application.disk.to_string(), record.clone()) != Some(record))
    }

    pub fn save(&self) -> Result<()> {
        if self.records == self.saved { Ok(()) } else { write_json(&self.file, &self.records) }
    }
}
