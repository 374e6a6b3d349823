//! The files that a manager brings, and deleting what no guest uses.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, fallocate, linkat, open};
use volumes::{Declared, Id, Name, UPLOAD_FOLDER};

use crate::Store;
use crate::change::{delete, make_private_folder};
use crate::room::check_room;

const CHUNK_BYTES: u64 = 1 << 20;

/// A file that has no name yet, so nothing is left of it if this is dropped or the power goes.
pub struct Nameless(pub File);

pub struct Upload<'a> {
    store: &'a Store,
    target: PathBuf,
    file: Nameless,
}

fn upload_path(name: &str) -> Result<PathBuf> {
    let is_plain = !name.is_empty() && !name.contains('/') && !name.starts_with('.');
    ensure!(is_plain, "`{name}` is not a plain file name");
    Ok(Path::new(UPLOAD_FOLDER).join(name))
}

impl Store {
    pub fn receive(&self, name: &str, source: impl Read) -> Result<Upload<'_>> {
        ensure!(self.root.exists(), "this service VM has no disk");
        let target = upload_path(name)?;
        self.check_free(&target)?;
        make_private_folder(&self.path(UPLOAD_FOLDER))?;
        Ok(Upload { store: self, target, file: self.receive_nameless(name, source)? })
    }

    /// Takes all of `source`, into room that is promised to no guest. An error calls it `name`.
    pub fn receive_nameless(&self, name: &str, mut source: impl Read) -> Result<Nameless> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = File::from(open(&self.root, flags, Mode::RUSR | Mode::WUSR)?);
        let zeroes = vec![0; CHUNK_BYTES.try_into()?];
        let (mut len, mut chunk) = (0, Vec::new());
        while let count @ 1.. = source.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? as u64 {
            if !zeroes.starts_with(&chunk) {
                self.take_room(&file, len, count).with_context(|| format!("cannot save {name}"))?;
                file.write_all_at(&chunk, len)?;
            }
            len += count;
            chunk.clear();
        }
        file.set_len(len)?;
        file.sync_all()?;
        Ok(Nameless(file))
    }

    /// The lock is not held while the source is awaited.
    fn take_room(&self, file: &File, start: u64, len: u64) -> Result<()> {
        let change = self.change()?;
        check_room(len, change.spare_bytes()?)?;
        Ok(fallocate(file, FallocateFlags::empty(), start, len)?)
    }

    fn check_free(&self, target: &Path) -> Result<()> {
        let id = Id::Upload(target.into());
        let is_taken = self.catalog()?.get(&id).is_some() || self.path(target).try_exists()?;
        ensure!(!is_taken, "{id} exists already");
        Ok(())
    }

    /// Those that have never been attached, and so are not in the catalog.
    pub fn loose_uploads(&self) -> Result<Vec<PathBuf>> {
        let catalog = self.catalog()?;
        let files = self.list(UPLOAD_FOLDER)?.into_iter();
        let files = files.map(|entry| Path::new(UPLOAD_FOLDER).join(entry.file_name()));
        Ok(files.filter(|file| catalog.get(&Id::Upload(file.clone())).is_none()).collect())
    }

    pub fn remove_upload(&self, name: &str) -> Result<()> {
        let file = upload_path(name)?;
        let (id, path) = (Id::Upload(file.clone()), self.path(file));
        let change = self.change()?;
        let is_volume = change.catalog.get(&id).is_some();
        ensure!(
            is_volume || path.try_exists()?,
            "there is no {id}; a disk or folder needs --unused"
        );
        if is_volume {
            drop(change);
            return self.remove(&id, &[]);
        }
        delete(&path)?;
        Ok(File::open(self.path(UPLOAD_FOLDER))?.sync_all()?)
    }

    pub fn remove_volume(&self, name: &Name, system: &[Declared]) -> Result<()> {
        self.remove(&Id::Named(name.clone()), system)
    }

    fn remove(&self, id: &Id, system: &[Declared]) -> Result<()> {
        let mut change = self.change()?;
        let file = change.volume(id)?.file.clone();
        change.catalog.check_unused(id, system)?;
        delete(&self.ready_mark(&file))?;
        change.catalog.remove(id);
        change.commit()
    }
}

impl Upload<'_> {
    /// Gives the file its name.
    pub fn keep(self) -> Result<()> {
        let Self { store, target, file } = self;
        let mut change = store.change()?;
        change.delete_discarded()?;
        store.check_free(&target)?;
        file.link(&store.path(target))?;
        Ok(rustix::fs::syncfs(file.0)?)
    }
}

impl AsRef<File> for Nameless {
    fn as_ref(&self) -> &File {
        &self.0
    }
}

impl Nameless {
    pub fn link(&self, path: &Path) -> Result<()> {
        let nameless = format!("/proc/self/fd/{}", self.0.as_raw_fd());
        Ok(linkat(CWD, nameless, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}
