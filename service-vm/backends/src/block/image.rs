//! Opens and locks a raw image, and learns what direct I/O on it needs and guarantees.

use std::fs::{File, TryLockError};
use std::io::{self, Seek};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::fs::{Advice, AtFlags, SeekFrom, StatxFlags, fadvise, seek, statx};
use rustix::io::Errno;
use virtio_bindings::virtio_blk::VIRTIO_BLK_ID_BYTES;

use super::SECTOR;
use super::extents::Extents;

/// A killed predecessor keeps its lock until the kernel has wound up its I/O.
const LOCK_WAIT: Duration = Duration::from_secs(2);
const LOCK_RETRY: Duration = Duration::from_millis(10);

pub struct Image {
    pub(super) file: File,
    pub(super) read_only: bool,
    /// A whole number of blocks.
    pub(super) len: u64,
    /// Direct I/O takes only offsets and segment lengths that are multiples of this.
    pub(super) block_size: u32,
    pub(super) memory_alignment: u32,
    /// The start of the file's name.
    pub(super) serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    pub(super) written: Extents,
    /// A file system that does not vouch for direct I/O may buffer it, or copy on write.
    overwrites_in_place: bool,
}

impl Image {
    pub fn open(path: &Path, read_only: bool) -> anyhow::Result<Self> {
        let mut file = File::options()
            .read(true)
            .write(!read_only)
            .custom_flags(libc::O_DIRECT)
            .open(path)
            .context("cannot open it for direct I/O")?;
        lock(&file, read_only)?;

        let status = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)?;
        let overwrites_in_place = status.stx_dio_offset_align != 0;
        let block_size = status.stx_dio_offset_align.max(SECTOR);
        let memory_alignment = if overwrites_in_place { status.stx_dio_mem_align } else { SECTOR };
        let len = file.seek(io::SeekFrom::End(0))? / u64::from(block_size) * u64::from(block_size);
        let written = if overwrites_in_place && !read_only {
            written_extents(&file, len).context("cannot find its written extents")?
        } else {
            Extents::default()
        };
        let name = path.file_name().unwrap_or_default().as_bytes();
        let serial = std::array::from_fn(|index| name.get(index).copied().unwrap_or(0));
        Ok(Self {
            file,
            read_only,
            len,
            block_size,
            memory_alignment,
            serial,
            written,
            overwrites_in_place,
        })
    }

    /// Whether a direct write to these bytes would need a sync to outlive the service VM.
    pub fn write_needs_sync(&self, range: &Range<u64>) -> bool {
        !(self.overwrites_in_place && self.written.covers(range))
    }
}

fn lock(file: &File, shared: bool) -> anyhow::Result<()> {
    let start = Instant::now();
    loop {
        match if shared { file.try_lock_shared() } else { file.try_lock() } {
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_WAIT => sleep(LOCK_RETRY),
            Err(TryLockError::WouldBlock) => bail!("another process is using it"),
            result => return result.context("cannot lock it"),
        }
    }
}

fn written_extents(file: &File, len: u64) -> io::Result<Extents> {
    // Seeking counts any cached page as data, even over an extent that was never written. The
    // sync also commits the extents that a crashed predecessor left half done.
    file.sync_data()?;
    fadvise(file, 0, None, Advice::DontNeed)?;

    let mut extents = Extents::default();
    if file.metadata()?.file_type().is_block_device() {
        extents.insert(0..len);
        return Ok(extents);
    }
    let mut offset = 0;
    while offset < len && !extents.is_full() {
        let start = match seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            result => result?,
        };
        offset = seek(file, SeekFrom::Hole(start))?;
        extents.insert(start..offset);
    }
    Ok(extents)
}
