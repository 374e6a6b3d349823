//! Moving what is in a folder to another file system. The old files stay, as holes. A hole is never
//! copied, so after a power cut the move simply runs again.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, SeekFrom, Timespec, Timestamps, XattrFlags, lgetxattr,
    llistxattr, lsetxattr, mknodat, seek, syncfs, utimensat,
};
use rustix::io::Errno;
use volumes::BLOCK;
use walkdir::WalkDir;

use super::free_range;

/// Linux's limit, for one attribute and for a list of names.
const MAX_ATTRIBUTE_BYTES: usize = 1 << 16;

struct Mover<'a, F> {
    target: &'a Path,
    batch_bytes: F,
    room: u64,
    /// What the target has of the old files, but has yet to sync.
    copied: Vec<(PathBuf, Range<u64>)>,
    /// The new path of each file that has several, by its old inode.
    linked: HashMap<u64, PathBuf>,
}

pub fn move_contents(
    source: &Path,
    target: &Path,
    batch_bytes: impl Fn() -> Result<u64>,
) -> Result<()> {
    let room = batch_bytes()?;
    let mut mover = Mover { target, batch_bytes, room, copied: Vec::new(), linked: HashMap::new() };
    for entry in WalkDir::new(source).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let (old, new) = (entry.path(), target.join(entry.path().strip_prefix(source)?));
        mover.move_entry(old, &new, &entry.metadata()?).context(old.display().to_string())?;
    }
    let mut buffers = [(); 2].map(|()| vec![0; MAX_ATTRIBUTE_BYTES]);
    for entry in WalkDir::new(source) {
        let entry = entry?;
        let (old, new) = (entry.path(), target.join(entry.path().strip_prefix(source)?));
        copy_metadata(old, &new, &entry.metadata()?, &mut buffers)
            .context(old.display().to_string())?;
    }
    Ok(())
}

impl<F: Fn() -> Result<u64>> Mover<'_, F> {
    fn move_entry(&mut self, old: &Path, new: &Path, found: &Metadata) -> Result<()> {
        if !found.is_dir() && found.nlink() > 1 {
            let first = self.linked.entry(found.ino()).or_insert_with(|| new.into());
            if first != new {
                return allow_existing(fs::hard_link(first, new));
            }
        }
        // For its inode, and for a folder's block.
        self.spend(if found.is_dir() { BLOCK } else { BLOCK / 8 })?;
        match FileType::from_raw_mode(found.mode()) {
            FileType::RegularFile => self.move_data(old, new, found.len()),
            FileType::Directory => allow_existing(fs::create_dir(new)),
            FileType::Symlink => allow_existing(symlink(old.read_link()?, new)),
            kind => allow_existing(
                mknodat(CWD, new, kind, Mode::empty(), found.rdev()).map_err(Into::into),
            ),
        }
    }

    fn move_data(&mut self, old: &Path, new: &Path, len: u64) -> Result<()> {
        let source = File::open(old)?;
        let mut target = File::options().write(true).create(true).truncate(false).open(new)?;
        target.set_len(len)?;
        let mut next = 0;
        loop {
            let start = match seek(&source, SeekFrom::Data(next)) {
                Err(Errno::NXIO) => return Ok(()),
                start => start?,
            };
            // Whole blocks, as freeing part of one would leave zeroes that count as data.
            let hole = seek(&source, SeekFrom::Hole(start))?;
            next = hole.min(start + self.room).next_multiple_of(BLOCK);
            seek(&source, SeekFrom::Start(start))?;
            target.seek(io::SeekFrom::Start(start))?;
            io::copy(&mut (&source).take(next - start), &mut target)?;
            self.copied.push((old.into(), start..next));
            self.spend(next - start)?;
        }
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.room = self.room.saturating_sub(bytes);
        if self.room > 0 {
            return Ok(());
        }
        syncfs(File::open(self.target)?)?;
        for (old, range) in self.copied.drain(..) {
            let file = File::options().write(true).open(&old)?;
            let before = file.metadata()?;
            free_range(&file, range.start, range.end - range.start)?;
            set_times(&old, &before)?;
        }
        self.room = (self.batch_bytes)()?;
        Ok(())
    }
}

fn allow_existing(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// The owner comes first, as changing that clears parts of the mode and of the attributes.
fn copy_metadata(
    old: &Path,
    new: &Path,
    found: &Metadata,
    [names, value]: &mut [Vec<u8>; 2],
) -> Result<()> {
    lchown(new, Some(found.uid()), Some(found.gid()))?;
    if !found.is_symlink() {
        fs::set_permissions(new, Permissions::from_mode(found.mode()))?;
    }
    let len = llistxattr(old, &mut names[..])?;
    for name in names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let len = lgetxattr(old, name, &mut value[..])?;
        lsetxattr(new, name, &value[..len], XattrFlags::empty())?;
    }
    set_times(new, found)
}

fn set_times(path: &Path, from: &Metadata) -> Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: from.atime(), tv_nsec: from.atime_nsec() },
        last_modification: Timespec { tv_sec: from.mtime(), tv_nsec: from.mtime_nsec() },
    };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::os::unix::fs::FileExt;

    use anyhow::ensure;

    use super::*;

    fn sample(root: &Path) {
        fs::create_dir_all(root.join("a/empty")).unwrap();
        fs::write(
            root.join("a/long"),
            (0..50_000u32).map(|it| it.to_le_bytes()[0] | 1).collect::<Vec<_>>(),
        )
        .unwrap();
        fs::write(root.join("a/short"), "tail").unwrap();
        fs::hard_link(root.join("a/short"), root.join("same")).unwrap();
        symlink("/nowhere", root.join("link")).unwrap();
        File::create(root.join("sparse")).unwrap().write_all_at(b"end", 1 << 20).unwrap();
        fs::set_permissions(root.join("a/long"), Permissions::from_mode(0o751)).unwrap();
    }

    fn describe(root: &Path) -> Vec<String> {
        let entries = WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter();
        let lines = entries.map(Result::unwrap).map(|entry| {
            let (found, name) = (entry.metadata().unwrap(), entry.file_name());
            let data = if found.is_file() { fs::read(entry.path()).unwrap() } else { Vec::new() };
            let (mode, links, time) = (found.mode(), found.nlink(), found.modified().unwrap());
            format!(
                "{name:?} {mode:o} {links} {time:?} {:?} {data:?}",
                entry.path().read_link().ok()
            )
        });
        lines.collect()
    }

    #[test]
    fn a_move_that_is_stopped_after_any_batch_loses_nothing() {
        for stop in 1..8 {
            let [old, new] = [(); 2].map(|()| tempfile::tempdir().unwrap());
            sample(old.path());
            let (expected, batches) = (describe(old.path()), Cell::new(0));
            let stopping = || {
                ensure!(batches.replace(batches.get() + 1) < stop, "stopped");
                Ok(2 * BLOCK)
            };
            assert!(move_contents(old.path(), new.path(), stopping).is_err());
            move_contents(old.path(), new.path(), || Ok(BLOCK)).unwrap();
            assert!(describe(new.path()) == expected, "stopped after {stop}");
            assert_eq!(old.path().join("a/long").metadata().unwrap().blocks(), 0);
        }
    }
}
