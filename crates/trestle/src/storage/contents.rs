//! Reading what is on a data disk.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use service_manifest::{Listed, Listing};
use system_plan::System;
use volumes::format_1::{self, Content, Entry};
use volumes::{CATALOG_FILE, Catalog, Declared, Form, Id, Notice, UPLOAD_FOLDER, Volume};

use super::DataDisk;
use super::ext4::{FileKind, FileSystem, Inode, View};

pub(super) struct Contents {
    pub files: FileSystem,
    /// As the board will have it once it has booted this system.
    pub catalog: Catalog,
    pub system: Vec<Declared>,
    pub notices: Vec<Notice>,
    /// The volumes that guests could write in the board's last boot.
    pub last_written: Vec<Id>,
}

impl DataDisk {
    /// Finishes what a power cut left undone. None if there is no disk yet.
    pub(super) fn open(&self, system: &System) -> Result<Option<Contents>> {
        self.check_not_running()?;
        self.finish_pending()?;
        if !self.file.try_exists()? {
            return Ok(None);
        }
        if self.file_system()?.needs_recovery() {
            self.replay_journal()?;
        }
        self.read(system).map(Some)
    }

    /// Changes nothing, and so needs a disk that was shut down cleanly.
    pub(super) fn read(&self, system: &System) -> Result<Contents> {
        let system = system.volumes().into_iter().map(|volume| volume.declared).collect();
        let contents = self.file_system().and_then(|files| Contents::read(files, system));
        contents.with_context(|| format!("cannot use {}", self.file.display()))
    }

    /// QEMU locks some bytes of each disk that it has open.
    fn check_not_running(&self) -> Result<()> {
        let Ok(file) = File::open(&self.file) else { return Ok(()) };
        let mut lock = libc::flock {
            l_type: libc::F_WRLCK.try_into()?,
            l_whence: libc::SEEK_SET.try_into()?,
            l_start: 0,
            l_len: 0,
            l_pid: 0,
        };
        fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock))?;
        let is_free = i32::from(lock.l_type) == libc::F_UNLCK;
        ensure!(is_free, "an emulator is using {}", self.file.display());
        Ok(())
    }

    fn file_system(&self) -> Result<FileSystem> {
        let damaged = || match self.start {
            0 => "it is not a disk of this board; a Pi's card needs `--board rpi4`",
            _ => "it is not a whole card of this board",
        };
        FileSystem::open(View::of_file(File::open(&self.file)?, self.start)?).with_context(damaged)
    }

    /// `is_ours` if this tool may repair the file, as no board or other program is using it.
    pub(super) fn expect(&self, system: &System, is_ours: bool) -> Result<Contents> {
        let contents = if is_ours { self.open(system)? } else { Some(self.read(system)?) };
        contents.with_context(|| format!("there is no disk {} yet", self.file.display()))
    }

    pub fn list(&self, system: &System, is_ours: bool) -> Result<Listing> {
        let contents = self.expect(system, is_ours)?;
        let Contents { catalog, system, .. } = &contents;
        let volumes = catalog.volumes.iter();
        // One whose file is damaged or gone is listed too, so that it can be removed.
        let volumes = volumes
            .map(|it| Ok(Listed::volume(it, contents.len(it).unwrap_or(0), catalog, system)));
        let uploads = contents.loose_uploads()?.into_iter();
        let uploads = uploads.map(|upload| Ok(Listed::upload(&upload.id, contents.len(&upload)?)));
        volumes.chain(uploads).collect::<Result<_>>().map(Listing::of)
    }
}

impl Contents {
    fn read(files: FileSystem, system: Vec<Declared>) -> Result<Self> {
        ensure!(
            !files.needs_recovery(),
            "it is mounted, or was not shut down cleanly; unmount it, or run e2fsck on it"
        );
        let mut catalog = match files.find(CATALOG_FILE.as_ref())? {
            Some(file) => Catalog::parse(&files.content(&file)?.read_all()?)?,
            None => format_1::catalog(format_1_entries(&files)?, &system),
        };
        let promised = catalog.volumes.iter().filter(|volume| volume.is_promised);
        let last_written = promised.map(|volume| volume.id.clone()).collect();
        let notices = catalog.follow(&system);
        Ok(Self { files, catalog, system, notices, last_written })
    }

    pub fn inode(&self, file: &Path) -> Result<Inode> {
        self.files.find(file)?.with_context(|| format!("the disk has lost {}", file.display()))
    }

    pub fn view(&self, volume: &Volume) -> Result<View> {
        self.files.content(&self.inode(&volume.file)?)
    }

    /// A disk's size, or the length of a folder's file.
    pub fn len(&self, volume: &Volume) -> Result<u64> {
        match volume.form {
            Form::Qcow2 => Ok(volumes::qcow2::disk_size(self.view(volume)?.reader())?),
            _ => Ok(self.inode(&volume.file)?.len),
        }
    }

    /// A manager's files that have never been attached, as if they were volumes.
    pub fn loose_uploads(&self) -> Result<Vec<Volume>> {
        let files = list(&self.files, UPLOAD_FOLDER)?.into_iter();
        let files = files.filter(|(_, inode)| inode.kind == FileKind::File);
        let files = files.map(|(name, _)| Path::new(UPLOAD_FOLDER).join(name));
        let uploads = files.map(|file| Volume::new(Id::Upload(file.clone()), Form::RawDisk, file));
        Ok(uploads.filter(|upload| self.catalog.get(&upload.id).is_none()).collect())
    }

    /// By a name that [`DataDisk::list`] shows, or by the last part of one if that is enough.
    pub fn find(&self, wanted: &str) -> Result<Volume> {
        let all = [self.catalog.volumes.clone(), self.loose_uploads()?].concat();
        let wanted = wanted.parse::<volumes::Name>().map_err(anyhow::Error::msg)?;
        let is_named = |volume: &&Volume| volume.id.to_string() == wanted.as_str();
        let ends_so = |volume: &&Volume| volume.id.to_string().ends_with(&format!("/{wanted}"));
        let alike: Vec<&Volume> = all.iter().filter(ends_so).collect();
        let found =
            all.iter().find(is_named).or(alike.first().copied().filter(|_| alike.len() == 1));
        found.cloned().with_context(|| {
            let names: Vec<String> = all.iter().map(|volume| volume.id.to_string()).collect();
            let names = if names.is_empty() { "nothing".into() } else { names.join(", ") };
            format!("the board has no {wanted}; it has {names}")
        })
    }
}

/// Empty if there is no such folder.
fn list(files: &FileSystem, folder: &str) -> Result<Vec<(std::ffi::OsString, Inode)>> {
    files.find(folder.as_ref())?.map_or(Ok(Vec::new()), |folder| files.entries(&folder))
}

fn format_1_entries(files: &FileSystem) -> Result<Vec<Entry>> {
    let mut volumes = list(files, volumes::VOLUME_FOLDER)?;
    volumes.retain(|(name, _)| !name.as_encoded_bytes().starts_with(b"."));
    ensure!(volumes.is_empty(), "it has volumes, but has lost its {CATALOG_FILE}");
    let entries = list(files, format_1::FOLDER)?.into_iter().map(|(name, inode)| {
        let content = match inode.kind {
            FileKind::Link => Content::Link(files.link_target(&inode)?),
            FileKind::Folder => Content::Folder,
            _ => Content::File,
        };
        Ok(Entry { name: name.to_string_lossy().into(), content })
    });
    entries.collect()
}
