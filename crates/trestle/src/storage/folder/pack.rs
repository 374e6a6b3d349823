//! Making a folder's image from a host folder.

use std::collections::{BTreeMap, btree_map};
use std::fs::{self, File, Metadata};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use rustix::buffer::spare_capacity;
use rustix::fs::{lgetxattr, llistxattr, major, minor};
use rustix::io::Errno;

use crate::host::process::{CommandOutcome, command};
use crate::status::Step;
use crate::storage::ext4::{
    Attribute, Content, FileKind, Filler, Name, NewInode, Properties, ROOT, Time, View,
};

/// With this and a fixed time, the same folder always gives the same image.
const UUID: &str = "74726573-746c-4520-a666-6f6c64657273";
/// Linux's limit on an attribute's value, and on a file's list of them.
const LONGEST_ATTRIBUTE: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owners {
    Kept,
    /// For files that are the user's only because the user has unpacked them.
    Root,
}

/// Makes `image`, sparse and `len` long. `source` may be a link, but no link in it is followed.
pub fn pack(source: &Path, image: &Path, len: u64, owners: Owners, step: &mut Step) -> Result<()> {
    let epoch = std::env::var("SOURCE_DATE_EPOCH").ok().filter(|text| !text.is_empty());
    let epoch = epoch.map(|text| text.parse()).transpose();
    let epoch = epoch.context("SOURCE_DATE_EPOCH is not a number of seconds")?;
    pack_as_of(
        epoch.map(|seconds| Time { seconds, nanoseconds: 0 }),
        source,
        image,
        len,
        owners,
        step,
    )
}

pub(super) fn pack_as_of(
    latest: Option<Time>,
    source: &Path,
    image: &Path,
    len: u64,
    owners: Owners,
    step: &mut Step,
) -> Result<()> {
    let path = source.canonicalize().with_context(|| cannot_copy(source))?;
    let image = format(&std::path::absolute(image)?, len, step)?;
    let mut packer = Packer {
        image: identity(&image.metadata()?),
        filler: Filler::new(image)?,
        latest,
        owners,
        folders: vec![Folder { found: path.metadata()?, path, number: ROOT, parent: ROOT }],
        linked: BTreeMap::new(),
    };
    while let Some(folder) = packer.folders.pop() {
        packer.add_folder(&folder, step)?;
    }
    packer.linked.into_values().try_for_each(|inode| packer.filler.add(inode))?;
    packer.filler.finish()
}

/// An empty file system, for a [`Filler`].
pub fn format(image: &Path, len: u64, step: &mut Step) -> Result<File> {
    let file = File::options().read(true).write(true).create(true).truncate(true).open(image);
    let file = file.with_context(|| format!("cannot write {}", image.display()))?;
    file.set_len(len)?;
    let mut mke2fs = command("mke2fs");
    mke2fs.env("E2FSPROGS_FAKE_TIME", "1").env("MKE2FS_CONFIG", "/dev/null");
    mke2fs.env_remove("SOURCE_DATE_EPOCH").args(volumes::folder::repeatable_mke2fs_options(UUID));
    // e2fsprogs takes what follows a `?` in a path for options.
    mke2fs.current_dir(image.parent().unwrap_or(image));
    mke2fs.arg("--").arg(image.file_name().unwrap_or_default()).run_in(step)?;
    Ok(file)
}

struct Packer {
    filler: Filler,
    image: Identity,
    latest: Option<Time>,
    owners: Owners,
    /// Those that have a number, but have yet to be read.
    folders: Vec<Folder>,
    /// Files that have other names, which may be in the folder too.
    linked: BTreeMap<Identity, NewInode>,
}

struct Folder {
    path: PathBuf,
    found: Metadata,
    number: u32,
    parent: u32,
}

type Identity = (u64, u64);

fn identity(found: &Metadata) -> Identity {
    (found.dev(), found.ino())
}

impl Packer {
    fn add_folder(&mut self, folder: &Folder, step: &mut Step) -> Result<()> {
        let listed = fs::read_dir(&folder.path).and_then(|entries| {
            entries.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>, _>>()
        });
        let mut listed = listed.with_context(|| cannot_copy(&folder.path))?;
        listed.sort_unstable();
        let mut names = Vec::new();
        for name in listed {
            let path = folder.path.join(&name);
            let (inode, kind) =
                self.add(&path, folder.number).with_context(|| cannot_copy(&path))?;
            super::item::show_now_and_then(step, inode.into(), &path);
            names.push(Name { name, inode, kind });
        }
        let content = Content::Folder { parent: folder.parent, names: &names };
        let inode = self.make(folder.number, content, &folder.path, &folder.found);
        self.filler.add(inode.with_context(|| cannot_copy(&folder.path))?)
    }

    fn add(&mut self, path: &Path, parent: u32) -> Result<(u32, FileKind)> {
        let found = path.symlink_metadata()?;
        let kind = FileKind::of_mode(found.mode()).context("it is of no known kind")?;
        ensure!(identity(&found) != self.image, "the board's disk is inside the folder");
        if let btree_map::Entry::Occupied(mut inode) = self.linked.entry(identity(&found)) {
            inode.get_mut().count_another_name()?;
            return Ok((inode.get().number, kind));
        }
        let number = self.filler.new_number()?;
        let inode = match kind {
            FileKind::Folder => {
                self.folders.push(Folder { path: path.into(), found, number, parent });
                return Ok((number, kind));
            }
            FileKind::File => {
                // It may have become a link or a FIFO by now.
                let file =
                    File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
                self.make(number, Content::File(&View::of_file(file, 0)?), path, &found)?
            }
            FileKind::Link => self.make(number, Content::Link(&path.read_link()?), path, &found)?,
            _ => self.make(number, Content::Special(kind), path, &found)?,
        };
        match found.nlink() {
            1 => self.filler.add(inode)?,
            _ => _ = self.linked.insert(identity(&found), inode),
        }
        Ok((number, kind))
    }

    fn make(
        &mut self,
        number: u32,
        content: Content,
        path: &Path,
        found: &Metadata,
    ) -> Result<NewInode> {
        let modified = Time { seconds: found.mtime(), nanoseconds: found.mtime_nsec().try_into()? };
        let (user, group) =
            if self.owners == Owners::Root { (0, 0) } else { (found.uid(), found.gid()) };
        let properties = Properties {
            permissions: (found.mode() & 0o7777).try_into()?,
            user,
            group,
            modified: modified.min(self.latest.unwrap_or(modified)),
            device: (major(found.rdev()), minor(found.rdev())),
        };
        self.filler.make(number, content, &properties, &attributes(path)?)
    }
}

fn attributes(path: &Path) -> Result<Vec<Attribute>> {
    let mut names = Vec::with_capacity(LONGEST_ATTRIBUTE);
    match llistxattr(path, spare_capacity(&mut names)) {
        Err(Errno::OPNOTSUPP) => return Ok(Vec::new()),
        listed => listed?,
    };
    let read = |name: &[u8]| {
        let mut value = Vec::with_capacity(LONGEST_ATTRIBUTE);
        lgetxattr(path, name, spare_capacity(&mut value))?;
        Ok(Attribute { name: name.into(), value })
    };
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}

fn cannot_copy(path: &Path) -> String {
    format!("cannot copy {}", path.display())
}
