//! Changing the catalog, one process at a time.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use volumes::{CATALOG_FILE, Catalog, Id, VOLUME_FOLDER, Volume};

use crate::Store;

/// The lock, and the catalog as it will be once [`Change::commit`] is called.
pub struct Change<'a> {
    pub store: &'a Store,
    pub catalog: Catalog,
    _lock: File,
}

impl Store {
    pub(crate) fn change(&self) -> Result<Change<'_>> {
        self.change_from(|| self.catalog())
    }

    pub(crate) fn change_from(&self, read: impl FnOnce() -> Result<Catalog>) -> Result<Change<'_>> {
        fs::create_dir_all(self.run.parent().unwrap_or(&self.run))?;
        make_private_folder(&self.run)?;
        let lock = File::create(self.run.join("lock"))?;
        lock.lock()?;
        Ok(Change { store: self, catalog: read()?, _lock: lock })
    }
}

impl Change<'_> {
    pub fn volume(&mut self, id: &Id) -> Result<&mut Volume> {
        self.catalog.get_mut(id).with_context(|| format!("the board has no {id}"))
    }

    /// An empty file for a volume, in place of any that a failed attempt has left.
    pub fn create_file(&mut self, id: &Id) -> Result<(PathBuf, File)> {
        let file = self.catalog.new_file(id);
        make_private_folder(&self.store.path(VOLUME_FOLDER))?;
        delete(&self.store.path(&file))?;
        let mut options = File::options();
        let created =
            options.write(true).create_new(true).mode(0o600).open(self.store.path(&file))?;
        Ok((file, created))
    }

    /// The files that the catalog names must have been synced.
    pub fn commit(&mut self) -> Result<()> {
        self.write_catalog().context("cannot write the data disk's catalog")?;
        self.delete_discarded()
    }

    /// They leave the list too, or a later upload of the same name would be deleted.
    pub fn delete_discarded(&mut self) -> Result<()> {
        if self.catalog.discarded.is_empty() {
            return Ok(());
        }
        for file in std::mem::take(&mut self.catalog.discarded) {
            let path = self.store.path(file);
            delete(&path).with_context(|| format!("cannot delete {}", path.display()))?;
        }
        rustix::fs::syncfs(File::open(&self.store.root)?)?;
        self.commit()
    }

    fn write_catalog(&self) -> Result<()> {
        let folder = self.store.path(VOLUME_FOLDER);
        make_private_folder(&folder)?;
        // The next boot clears that folder of strays.
        let mut next = tempfile::NamedTempFile::new_in(&folder)?;
        next.write_all(&self.catalog.to_json()?)?;
        next.as_file().sync_all()?;
        File::open(folder)?.sync_all()?;
        next.persist(self.store.path(CATALOG_FILE))?;
        Ok(File::open(&self.store.root)?.sync_all()?)
    }
}

pub fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// A file or a folder, if it is there.
pub fn delete(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    }
}
