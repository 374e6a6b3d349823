//! Opens and locks a raw image, and learns what direct I/O on it needs and guarantees.

use std::fs::{File, TryLockError};
use std::io::{self, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use libc::iovec;
use rustix::fs::{Advice, AtFlags, SeekFrom, StatxFlags, fadvise, seek, statx};
use rustix::io::Errno;

use super::extents::Extents;
use super::zeroing::FAILED_ATTEMPTS_ALLOWED;
use super::{SECTOR, Serial};

/// A killed predecessor keeps its lock until the kernel has wound up its I/O.
const LOCK_WAIT: Duration = Duration::from_secs(2);
const LOCK_RETRY: Duration = Duration::from_millis(10);

/// The unit in which the guest addresses the disk.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum SectorSize {
    #[default]
    #[value(name = "512")]
    Bytes512 = 512,
    #[value(name = "4096")]
    Bytes4096 = 4096,
}

pub struct Image {
    pub(super) direct: File,
    /// The same file through the page cache, for the transfers that direct I/O cannot take.
    pub(super) buffered: File,
    /// The same file again, for direct transfers alone.
    pub(super) unpinned: Option<File>,
    pub(super) read_only: bool,
    pub(super) sector_size: u32,
    file_len: u64,
    pub(super) is_block_device: bool,
    /// Direct I/O takes only offsets and segment lengths that are multiples of this.
    media_block_size: u32,
    memory_alignment: u32,
    pub(super) serial: Serial,
    /// A discard never frees its blocks, not even for a moment.
    pub(super) keeps_blocks: bool,
    pub(super) written: Extents,
    /// A file system that does not vouch for direct I/O may buffer it, or copy on write.
    overwrites_in_place: bool,
    /// How many more may fail before extents are left unwritten.
    pub(super) zeroing_attempts: u8,
}

impl Image {
    pub fn open(path: &Path, read_only: bool) -> anyhow::Result<Self> {
        let open =
            |flags| File::options().read(true).write(!read_only).custom_flags(flags).open(path);
        let mut file = open(libc::O_DIRECT).context("cannot open it for direct I/O")?;
        lock(&file, read_only)?;
        let buffered = open(0).context("cannot open it for buffered I/O")?;
        // Read-ahead would outlast its request, and so could race with a direct write.
        fadvise(&buffered, 0, None, Advice::Random)?;

        let status = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)?;
        let overwrites_in_place = status.stx_dio_offset_align != 0;
        let media_block_size = status.stx_dio_offset_align.max(SECTOR);
        let memory_alignment = if overwrites_in_place { status.stx_dio_mem_align } else { SECTOR };
        let file_len = file.seek(io::SeekFrom::End(0))?;
        let is_block_device = file.metadata()?.file_type().is_block_device();
        let mut image = Self {
            direct: file,
            buffered,
            unpinned: None,
            read_only,
            sector_size: SectorSize::default() as u32,
            file_len,
            is_block_device,
            media_block_size,
            memory_alignment,
            serial: Serial::default(),
            keeps_blocks: false,
            written: Extents::default(),
            overwrites_in_place,
            zeroing_attempts: 0,
        };
        if overwrites_in_place && !read_only {
            image.find_written(0..file_len).context("cannot find its written extents")?;
            image.zeroing_attempts = FAILED_ATTEMPTS_ALLOWED;
        }
        Ok(image)
    }

    pub fn with_serial(self, serial: Serial) -> Self {
        Self { serial, ..self }
    }

    pub fn keeping_blocks(self, keeps_blocks: bool) -> Self {
        Self { keeps_blocks, ..self }
    }

    pub fn with_sector_size(self, size: SectorSize) -> Self {
        Self { sector_size: size as u32, ..self }
    }

    /// Treats the media as having blocks of at least this size, whatever the kernel reports.
    pub fn with_media_block_size(self, size: SectorSize) -> Self {
        Self { media_block_size: self.media_block_size.max(size as u32), ..self }
    }

    pub(super) fn sector_count(&self) -> u64 {
        self.file_len / u64::from(self.sector_size)
    }

    pub(super) fn len(&self) -> u64 {
        self.sector_count() * u64::from(self.sector_size)
    }

    /// A block of the media holds two to the power of this many sectors.
    pub(super) fn physical_block_exponent(&self) -> u8 {
        (self.media_block_size / self.sector_size).max(1).ilog2().to_le_bytes()[0]
    }

    /// A file system zeroes part of a block, but a block device does not.
    pub(super) fn can_erase_any_sector(&self) -> bool {
        !self.is_block_device || self.media_block_size <= self.sector_size
    }

    /// These bytes, if they are whole sectors of the disk.
    pub(super) fn range(&self, start: u64, len: u64) -> Option<Range<u64>> {
        let end = start.checked_add(len)?;
        // The sector size is a power of two.
        let is_whole = (start | len) & u64::from(self.sector_size - 1) == 0;
        (is_whole && end <= self.file_len).then_some(start..end)
    }

    pub(super) fn takes_direct_io(
        &self,
        offset: u64,
        segments: impl Iterator<Item = iovec>,
    ) -> bool {
        // Both alignments are powers of two.
        let (addresses, lengths) = segments.fold((0, 0), |(addresses, lengths), segment| {
            (addresses | segment.iov_base.addr(), lengths | segment.iov_len)
        });
        (offset | lengths as u64).is_multiple_of(self.media_block_size.into())
            && addresses.is_multiple_of(self.memory_alignment as usize)
    }

    /// Whether a direct write to these bytes would need a sync to outlive the service VM.
    pub fn write_needs_sync(&self, range: &Range<u64>) -> bool {
        !(self.overwrites_in_place && self.written.covers(range))
    }

    /// The first byte from `offset` on that may be other than zero.
    pub(super) fn next_data(&self, offset: u64) -> Result<Option<u64>, Errno> {
        if self.is_block_device {
            return Ok(Some(offset));
        }
        match seek(&self.direct, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Asks the file system which extents in `range` are written. No other I/O may be running.
    pub(super) fn find_written(&mut self, range: Range<u64>) -> io::Result<()> {
        // Seeking counts any cached page as data, even over an extent that was never written. The
        // sync also commits the extents that a crashed predecessor left half done.
        self.buffered.sync_data()?;
        fadvise(&self.buffered, 0, None, Advice::DontNeed)?;
        if self.is_block_device {
            self.written.insert(range);
            return Ok(());
        }
        let mut offset = range.start;
        while offset < range.end
            && !self.written.is_full()
            && let Some(start) = self.next_data(offset)?
        {
            offset = seek(&self.direct, SeekFrom::Hole(start))?;
            self.written.insert(start..offset);
        }
        Ok(())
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
