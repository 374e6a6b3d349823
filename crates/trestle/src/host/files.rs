//! Writing files so that a failure or a power cut damages none, and copying them with their holes.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};

use super::cache::remove_folder;
use super::process::{CommandOutcome, command};

pub fn with_suffix(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// For a file that nothing uses after a failure. The error names the file.
pub fn write(file: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<()> {
    fs::write(&file, bytes).with_context(|| format!("cannot write {}", file.as_ref().display()))
}

/// The same for a copy.
pub fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    let (from, to) = (from.as_ref(), to.as_ref());
    let copied = fs::copy(from, to).map(drop);
    copied.with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

/// A folder beside a file, for work on it. It goes when this does, or else when the next is made.
pub struct Scratch {
    folder: PathBuf,
    _lock: File,
}

impl Scratch {
    pub fn beside(file: &Path) -> Result<Self> {
        let folder = with_suffix(file, ".trestle-draft");
        let cannot = || format!("cannot write beside {}", file.display());
        if let Ok(earlier) = File::open(&folder) {
            ensure!(earlier.try_lock().is_ok(), "another command is writing {}", file.display());
            remove_folder(&folder).with_context(cannot)?;
        }
        fs::create_dir(&folder).with_context(cannot)?;
        let lock = File::open(&folder)?;
        lock.lock()?;
        Ok(Self { folder, _lock: lock })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = remove_folder(&self.folder);
    }
}

/// Replaces `target`, whole or not at all, with the file that `write` makes at the path it is given.
pub fn replace(target: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let scratch = Scratch::beside(target)?;
    write(&scratch.path("new")).with_context(|| format!("cannot write {}", target.display()))?;
    File::open(scratch.path("new"))?.sync_all()?;
    fs::rename(scratch.path("new"), target)?;
    sync_folder_of(target)
}

/// Copies files into a folder. All are written before any gets its name, so a full disk changes
/// none, and a power cut leaves each as it was or whole.
pub fn copy_all(files: &[PathBuf], folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let scratch = Scratch::beside(&folder.join("files"))?;
    let mut copy = command("cp");
    copy.args(["--reflink=auto", "--sparse=always", "--"])
        .args(files)
        .arg(scratch.folder())
        .read()?;
    let copies = fs::read_dir(scratch.folder())?.collect::<io::Result<Vec<_>>>()?;
    copies.iter().try_for_each(|copy| File::open(copy.path())?.sync_all())?;
    copies.iter().try_for_each(|copy| fs::rename(copy.path(), folder.join(copy.file_name())))?;
    Ok(File::open(folder)?.sync_all()?)
}

pub fn sync_folder_of(file: &Path) -> Result<()> {
    let file = std::path::absolute(file)?;
    Ok(File::open(file.parent().unwrap_or(&file))?.sync_all()?)
}

/// The parts of `range` that are not holes.
pub fn data_ranges(file: &File, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut next) = (Vec::new(), range.start);
    while next < range.end {
        let start = match lseek(file, next.cast_signed(), Whence::SeekData) {
            Err(Errno::ENXIO) => break,
            start => start?.cast_unsigned(),
        };
        next = lseek(file, start.cast_signed(), Whence::SeekHole)?.cast_unsigned();
        ranges.extend(Some(start..next.min(range.end)).filter(|data| !data.is_empty()));
    }
    Ok(ranges)
}

/// Makes `to`, from `start` on, the same as `range` of `from`. It takes time only for the data.
pub fn mirror(mut from: &File, range: Range<u64>, mut to: &File, start: u64) -> io::Result<()> {
    let place = |offset: u64| start + offset - range.start;
    for stale in data_ranges(to, start..place(range.end))? {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        match fallocate(
            to,
            flags,
            stale.start.cast_signed(),
            (stale.end - stale.start).cast_signed(),
        ) {
            // Such a file system has no holes in `from` either.
            Err(Errno::EOPNOTSUPP) => break,
            outcome => outcome?,
        }
    }
    for data in data_ranges(from, range.clone())? {
        from.seek(SeekFrom::Start(data.start))?;
        to.seek(SeekFrom::Start(place(data.start)))?;
        io::copy(&mut from.take(data.end - data.start), &mut to)?;
    }
    Ok(())
}
