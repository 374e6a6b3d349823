//! Makes part of an image read as zeroes, and keeps its room in the file system.

use std::io;
use std::ops::Range;
use std::sync::Once;

use rustix::fs::{FallocateFlags, fallocate, fdatasync, fstatvfs};
use rustix::io::Errno;

use super::Image;
use super::protocol::Failure;

/// 256 MiB, which bounds how long one request holds up its disk.
pub const MAX_ERASE_BYTES: u32 = 256 << 20;
/// The most room that the image is without at any time.
const PIECE_BYTES: u64 = 32 << 20;

const KEEP_BLOCKS: FallocateFlags = FallocateFlags::ZERO_RANGE;
const FREE_BLOCKS: FallocateFlags = FallocateFlags::PUNCH_HOLE;
const ALLOCATE: FallocateFlags = FallocateFlags::empty();

impl Image {
    /// The zeroes are on the media when this returns. With `unmap`, the media also learns that it
    /// need not store them. No other I/O may be running.
    pub(super) fn erase(&mut self, range: Range<u64>, unmap: bool) -> Result<(), Failure> {
        self.written.remove(&range);
        self.erase_in_pieces(range, unmap && !self.keeps_blocks).map_err(|error| match error {
            // EINVAL is a block device's answer for part of a block.
            Errno::OPNOTSUPP | Errno::INVAL => Failure::Unsupported,
            _ => Failure::Io,
        })
    }

    fn erase_in_pieces(&self, range: Range<u64>, unmap: bool) -> Result<(), Errno> {
        let mut next = range.start;
        while let Some(start) = self.next_data(next)?.filter(|&start| start < range.end) {
            let piece = start..range.end.min((start + 1).next_multiple_of(PIECE_BYTES));
            let mode = if unmap && self.can_risk_room()? { FREE_BLOCKS } else { KEEP_BLOCKS };
            let erased = match self.fallocate(mode, &piece) {
                // A hole reads as zeroes too, and more file systems can make one.
                Err(Errno::OPNOTSUPP | Errno::INVAL) if mode == KEEP_BLOCKS => {
                    self.fallocate(FREE_BLOCKS, &piece)
                }
                outcome => outcome,
            };
            // ext4 discards freed blocks only once their release is in its journal.
            let synced = erased.and_then(|()| fdatasync(&self.direct));
            synced.and(self.reserve(&piece))?;
            next = piece.end;
        }
        // A predecessor may have been killed halfway through this request.
        self.reserve(&range)
    }

    /// Whether other writers would have more to take than a freed piece.
    fn can_risk_room(&self) -> Result<bool, Errno> {
        let room = fstatvfs(&self.direct)?;
        Ok(self.is_block_device || room.f_bavail * room.f_frsize >= PIECE_BYTES)
    }

    fn reserve(&self, range: &Range<u64>) -> Result<(), Errno> {
        static REPORTED: Once = Once::new();
        match self.fallocate(ALLOCATE, range) {
            // A block device has no room to lose, and some file systems cannot reserve any.
            Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
            Err(error) => {
                let cause = io::Error::from(error);
                let message = "discarded room could not be reserved again, so writes may fail";
                REPORTED.call_once(|| crate::log(format_args!("{message}: {cause}")));
                Err(error)
            }
        }
    }

    fn fallocate(&self, mode: FallocateFlags, range: &Range<u64>) -> Result<(), Errno> {
        let len = range.end - range.start;
        fallocate(&self.direct, mode | FallocateFlags::KEEP_SIZE, range.start, len)
    }
}
