//! The files in a container's archive, or in a folder with the same layout.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use super::entries::Entries;
use crate::host::decompress;
use crate::status::Step;
use crate::storage::ext4::View;
use crate::storage::folder::shown;

const LARGEST_DOCUMENT: u64 = 16 << 20;

pub enum Bundle {
    Folder(PathBuf),
    Archive(BTreeMap<PathBuf, View>),
}

/// With no `.` or `..`, so it cannot lead out of a folder.
fn plain(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => _ = plain.pop(),
            _ => {}
        }
        plain
    })
}

impl Bundle {
    /// A compressed archive is unpacked into `work`.
    pub fn open(source: &Path, work: &Path) -> Result<Self> {
        if source.is_dir() {
            return Ok(Self::Folder(source.into()));
        }
        let mut file = File::open(source)
            .context("cannot read it; make it with `podman save -o FILE IMAGE`")?;
        if decompress::identify(&file)?.0 != volumes::Format::Raw {
            let (mut step, mut unpacked) = (
                Step::begin(format_args!("unpacking {}", source.display())),
                tempfile::tempfile_in(work)?,
            );
            decompress::read(File::open(source)?, &mut step, |contents, _| {
                io::copy(contents, &mut unpacked).map(drop).context("it is damaged or cut short")
            })?;
            file = unpacked;
        }
        Self::index(&View::of_file(file, 0)?)
    }

    fn index(archive: &View) -> Result<Self> {
        let mut entries = Entries::new(BufReader::new(archive.reader()));
        let (mut files, mut links) = (BTreeMap::new(), Vec::new());
        while let Some(entry) = entries.next()? {
            let path = plain(&entry.path);
            if entry.kind.is_file() {
                files.insert(path, archive.part(entries.data().stream_position()?, entry.len)?);
                entries.data().seek_relative(entry.len.try_into()?)?;
            } else if entry.kind.is_symlink() {
                links.push((plain(&path.with_file_name(&entry.target)), path));
            } else if entry.kind.is_hard_link() {
                links.push((plain(&entry.target), path));
            }
        }
        ensure!(entries.has_end, "it is cut short");
        for (target, path) in links {
            files.extend(files.get(&target).cloned().map(|file| (path, file)));
        }
        Ok(Self::Archive(files))
    }

    pub fn find(&self, name: &str) -> Option<View> {
        match self {
            Self::Archive(files) => files.get(&plain(name.as_ref())).cloned(),
            Self::Folder(folder) => {
                let path = Some(folder.join(plain(name.as_ref()))).filter(|path| path.is_file())?;
                View::of_file(File::open(path).ok()?, 0).ok()
            }
        }
    }

    pub fn get(&self, name: &str) -> Result<View> {
        self.find(name)
            .with_context(|| format!("it is damaged: {} is missing", shown(name.as_ref())))
    }

    /// Also returns its bytes.
    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<(T, Vec<u8>)> {
        let (file, name) = (self.get(name)?, shown(name.as_ref()));
        ensure!(file.len() <= LARGEST_DOCUMENT, "{name} is larger than 16 MiB");
        let bytes = file.read_all()?;
        let parsed =
            serde_json::from_slice(&bytes).with_context(|| format!("{name} is damaged"))?;
        Ok((parsed, bytes))
    }
}
