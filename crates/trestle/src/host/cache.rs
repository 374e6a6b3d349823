//! The cache. An entry is named by the hash of its inputs and appears whole or not at all, so
//! interrupted and simultaneous runs are safe.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::build::lock::Lock;
use crate::status::say;

pub struct Cache {
    root: PathBuf,
    /// Locked by every user of the cache, so that it is not cleaned under them.
    users: File,
    /// The versions that it is to fetch.
    pub pins: Lock,
    /// If not, an entry that is missing is an error.
    pub may_fill: bool,
}

/// `kind`, and a hash of `inputs`.
pub fn key<T: AsRef<[u8]>>(kind: &str, inputs: impl IntoIterator<Item = T>) -> String {
    let hash = inputs.into_iter().fold(Sha256::new(), |hash, input| {
        hash.chain_update(input.as_ref().len().to_le_bytes()).chain_update(input)
    });
    format!("{kind}-{:.20x}", hash.finalize())
}

/// A release archive has some entries in this folder, beside the tool.
pub const SHIPPED_FOLDER: &str = "prebuilt";

pub fn shipped(name: &str) -> Option<PathBuf> {
    let folder = std::env::current_exe().ok()?.with_file_name(SHIPPED_FOLDER);
    Some(folder.join(name)).filter(|entry| entry.exists())
}

impl Cache {
    pub fn open() -> Result<Self> {
        let base = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
        let base = base.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
        Self::at(&base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("trestle"))
    }

    pub fn at(root: &Path) -> Result<Self> {
        fs::create_dir_all(root.join("locks"))
            .with_context(|| format!("cannot create the cache {}", root.display()))?;
        let users = File::create(root.join("locks/users"))?;
        users.lock_shared()?;
        Ok(Self { root: root.canonicalize()?, users, pins: Lock::default(), may_fill: true })
    }

    /// Keeps everyone else out.
    pub fn claim(&self) -> Result<()> {
        self.users.try_lock().ok().context("another run is using the cache")
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// An entry that has been built, or that came with the tool.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        Some(self.root.join(name)).filter(|entry| entry.exists()).or_else(|| shipped(name))
    }

    /// Returns the entry's folder. If there is none yet, `fill` is given an empty one.
    pub fn entry(&self, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        if let Some(entry) = self.find(name) {
            return Ok(entry);
        }
        let entry = self.root.join(name);
        ensure!(self.may_fill, "{name} has not been built");
        let _lock = self.lock(name)?;
        if !entry.exists() {
            let partial = self.root.join(format!("{name}.partial"));
            remove_folder(&partial)?;
            fs::create_dir(&partial)?;
            fill(&partial).inspect_err(|_| _ = remove_folder(&partial))?;
            fs::rename(&partial, &entry)?;
        }
        Ok(entry)
    }

    /// A folder that incremental builds keep their objects in, for one run at a time.
    pub fn workshop(&self, name: &str) -> Result<(PathBuf, File)> {
        let (folder, lock) = (self.root.join(name), self.lock(name)?);
        fs::create_dir_all(&folder)?;
        Ok((folder, lock))
    }

    pub fn lock(&self, name: &str) -> Result<File> {
        let file = File::create(self.root.join("locks").join(name))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            say(format_args!("waiting for another run to finish with {name}"));
        }
        file.lock()?;
        Ok(file)
    }
}

pub fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", folder.display())),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn a_failed_build_leaves_no_entry() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path()).unwrap();
        let failure = cache.entry("x", |folder| {
            fs::write(folder.join("half"), "")?;
            anyhow::bail!("interrupted")
        });
        assert!(failure.is_err());
        assert_eq!(fs::read_dir(cache.entry("x", |_| Ok(())).unwrap()).unwrap().count(), 0);
    }

    #[test]
    fn simultaneous_runs_build_an_entry_once() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, builds) = (Cache::at(folder.path()).unwrap(), AtomicU32::new(0));
        let fill = |folder: &Path| {
            builds.fetch_add(1, Ordering::Relaxed);
            Ok(fs::write(folder.join("file"), vec![0; 1 << 20])?)
        };
        std::thread::scope(|scope| {
            (0..8).for_each(|_| _ = scope.spawn(|| cache.entry("x", fill).unwrap()))
        });
        assert_eq!(builds.into_inner(), 1);
    }

    #[test]
    fn keys_tell_where_one_input_ends() {
        assert_ne!(key("k", ["ab", "c"]), key("k", ["a", "bc"]));
    }
}
