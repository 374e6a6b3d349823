//! Has ext4 mark a whole extent as written before its first write, so that writes to it need no sync.
//!
//! Mounted with `dioread_lock` and a large `extent_max_zeroout_kb`, ext4 answers a buffered write to
//! an unwritten extent by zeroing the rest with one command to the disk. `trestle-disk` sets that up
//! where the disk has such a command. Elsewhere, a few attempts show that it does not work.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};

use super::Image;

/// In a row. One may fail by chance, at the edge of an extent.
pub const FAILED_ATTEMPTS_ALLOWED: u8 = 3;
const BLOCK_BYTES: u64 = 4096;
const LONGEST_EXTENT_BYTES: u64 = 128 << 20;
/// Less does not repay holding up the whole disk.
const SHORTEST_GAP_BYTES: u64 = 1 << 20;

impl Image {
    /// The start of the unwritten part of a write, if zeroing is worth an attempt there.
    pub(super) fn place_to_zero(&self, write: &Range<u64>) -> Option<u64> {
        if self.zeroing_attempts == 0 || self.written.is_full() {
            return None;
        }
        let gap = self.written.gap_from(write.start);
        let place = gap.start.max(write.start);
        (place < write.end && place + SHORTEST_GAP_BYTES <= gap.end.min(self.len()))
            .then_some(place)
    }

    /// Changes nothing that a guest can read. No other I/O may be running, as the kernel would
    /// zero a direct write that is under way.
    pub(super) fn zero_extent_at(&mut self, place: u64) {
        // ext4 would only add an extent's first block to the written one before it.
        let first = place.next_multiple_of(BLOCK_BYTES);
        let second = first + BLOCK_BYTES;
        let has_worked =
            self.write_zero_at(second).is_ok() && self.written.covers(&(first..second));
        self.zeroing_attempts =
            if has_worked { FAILED_ATTEMPTS_ALLOWED } else { self.zeroing_attempts - 1 };
    }

    fn write_zero_at(&mut self, offset: u64) -> io::Result<()> {
        // Only the file system knows for sure that there is no data.
        if seek(&self.direct, SeekFrom::Hole(offset))? == offset {
            self.buffered.write_all_at(&[0], offset)?;
        }
        let gap = self.written.gap_from(offset);
        let start = gap.start.max(offset.saturating_sub(LONGEST_EXTENT_BYTES));
        self.find_written(start..gap.end.min(offset + LONGEST_EXTENT_BYTES))
    }
}
