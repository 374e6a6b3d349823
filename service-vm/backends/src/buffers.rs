//! Checked pieces of one mapping, in the form that vectored I/O takes.

#![expect(unsafe_code, reason = "the kernel reads and writes the window through raw pointers")]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use libc::{c_int, iovec};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, VolatileSlice,
};

/// The most segments that Linux takes in one call.
pub const MAX_SEGMENTS: usize = 1024;

/// A run of bytes that is scattered over a mapping.
///
/// Every segment lies inside `memory`, which this keeps mapped. The guest may change the bytes at
/// any time, so no reference to them is ever made.
pub struct Buffers {
    memory: Arc<GuestMemoryMmap>,
    segments: Vec<iovec>,
    len: usize,
}

// SAFETY: the pointers are into `memory`, which any thread may use.
unsafe impl Send for Buffers {}

impl Buffers {
    pub fn new(memory: Arc<GuestMemoryMmap>) -> Self {
        Self { memory, segments: Vec::new(), len: 0 }
    }

    /// One page-aligned segment of the daemon's own memory.
    pub fn private(len: usize) -> io::Result<Self> {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), len)]);
        let mut buffers = Self::new(Arc::new(memory.map_err(io::Error::other)?));
        buffers.push(GuestAddress(0), len).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(buffers)
    }

    pub fn memory(&self) -> &Arc<GuestMemoryMmap> {
        &self.memory
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn segment_count(&self) -> usize {
        self.segments.len()
    }

    /// Appends a range of guest addresses, or fails if any of it is outside the window.
    pub fn push(&mut self, address: GuestAddress, len: usize) -> Option<()> {
        if let Some(slice) = crate::contiguous::find(&self.memory, address, len) {
            self.segments.push(segment(&slice));
        } else {
            let before = self.segments.len();
            for slice in self.memory.get_slices(address, len) {
                let Ok(slice) = slice else {
                    self.segments.truncate(before);
                    return None;
                };
                self.segments.push(segment(&slice));
            }
        }
        self.len += len;
        Some(())
    }

    pub fn clear(&mut self) {
        self.segments.clear();
        self.len = 0;
    }

    /// Forgets the first `count` segments.
    pub fn drop_front(&mut self, count: usize) {
        self.len -= self.segments.drain(..count).map(|segment| segment.iov_len).sum::<usize>();
    }

    /// The guest's address and length of each segment, if the mapping is one region.
    pub fn guest_ranges(&self) -> impl Iterator<Item = (u64, usize)> {
        self.memory.iter().take(1).flat_map(|region| {
            self.segments.iter().map(|segment| {
                let offset = segment.iov_base.addr() - region.as_ptr().addr();
                (region.start_addr().0 + offset as u64, segment.iov_len)
            })
        })
    }

    /// The segments that hold `range`, as far as it exists.
    pub fn segments(&self, range: Range<usize>) -> impl Iterator<Item = iovec> {
        let mut next = 0;
        self.segments
            .iter()
            .map_while(move |segment| {
                let start = next;
                next += segment.iov_len;
                (start < range.end).then(|| iovec {
                    iov_base: segment.iov_base.wrapping_byte_add(range.start.saturating_sub(start)),
                    iov_len: next.min(range.end).saturating_sub(start.max(range.start)),
                })
            })
            .filter(|segment| segment.iov_len > 0)
    }

    fn slices(&self, offset: usize, len: usize) -> impl Iterator<Item = VolatileSlice<'_>> {
        self.segments(offset..offset + len).map(|segment| {
            // SAFETY: the segment is inside `memory`, which outlives this borrow of `self`.
            unsafe { VolatileSlice::new(segment.iov_base.cast(), segment.iov_len) }
        })
    }

    fn copy_to(&self, offset: usize, bytes: &mut [u8]) {
        let slices = self.slices(offset, bytes.len());
        slices.fold(0, |done, slice| done + slice.copy_to(&mut bytes[done..]));
    }

    /// Copies out the bytes at `offset`. Any beyond the end read as zero.
    pub fn read<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.copy_to(offset, &mut bytes);
        bytes
    }

    /// Copies out a range. Any bytes beyond the end read as zero.
    pub fn to_vec(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.copy_to(range.start, &mut bytes);
        bytes
    }

    /// Copies in as much of `bytes` as fits at `offset`.
    pub fn write(&self, offset: usize, mut bytes: &[u8]) {
        for slice in self.slices(offset, bytes.len()) {
            slice.copy_from(bytes);
            bytes = &bytes[slice.len()..];
        }
    }

    /// Copies a range of `source` to `offset`.
    pub fn copy_from(&self, offset: usize, source: &Self, range: Range<usize>) {
        let mut next = range.start;
        for to in self.slices(offset, range.len()) {
            let mut filled = 0;
            for from in source.slices(next, to.len()) {
                if let Ok(rest) = to.offset(filled) {
                    from.copy_to_volatile_slice(rest);
                }
                filled += from.len();
            }
            next += filled;
        }
    }

    /// Writes all the bytes as one packet.
    pub fn send(&self, fd: BorrowedFd) -> io::Result<usize> {
        write_segments(fd, &self.segments)
    }

    /// Writes as much of `range` as a stream takes.
    pub fn write_to(&self, fd: BorrowedFd, range: Range<usize>) -> io::Result<usize> {
        write_segments(fd, &self.segments(range).collect::<Vec<_>>())
    }

    /// Fills as much of `range` as a stream has bytes for.
    pub fn read_from(&self, fd: BorrowedFd, range: Range<usize>) -> io::Result<usize> {
        let segments: Vec<_> = self.segments(range).collect();
        let count = c_int::try_from(segments.len()).map_err(io::Error::other)?;
        // SAFETY: there are `count` segments, all inside `memory`, and nothing holds a reference
        // to those bytes.
        byte_count(unsafe { libc::readv(fd.as_raw_fd(), segments.as_ptr(), count) })
    }

    /// Fills as much of `range` as a file has from `offset` on.
    pub fn load(&self, file: BorrowedFd, range: Range<usize>, offset: u64) -> io::Result<usize> {
        let segments: Vec<_> = self.segments(range).collect();
        let count = c_int::try_from(segments.len()).map_err(io::Error::other)?;
        let offset = offset.try_into().map_err(io::Error::other)?;
        // SAFETY: there are `count` segments, all inside `memory`, and nothing holds a reference
        // to those bytes.
        byte_count(unsafe { libc::preadv(file.as_raw_fd(), segments.as_ptr(), count, offset) })
    }

    /// Writes as much of `range` as a file has room for.
    pub fn store(&self, file: BorrowedFd, range: Range<usize>, at: Position) -> io::Result<usize> {
        let segments: Vec<_> = self.segments(range).collect();
        let (offset, flags) = match at {
            Position::At(offset) => (i64::try_from(offset).map_err(io::Error::other)?, 0),
            Position::End => (0, libc::RWF_APPEND),
        };
        let (fd, pointer, count) = (file.as_raw_fd(), segments.as_ptr(), segments.len());
        // SAFETY: there are `count` segments, which the kernel only reads. The offset's second
        // word is for 32-bit machines.
        let len =
            unsafe { libc::syscall(libc::SYS_pwritev2, fd, pointer, count, offset, 0, flags) };
        usize::try_from(len).map_err(|_| io::Error::last_os_error())
    }

    /// Reads one packet. What does not fit goes to the first segment of `spill`.
    pub fn receive(&mut self, fd: BorrowedFd, spill: &Self) -> io::Result<Received> {
        let direct = self.segments.len().min(MAX_SEGMENTS - 1);
        let room = self.len - self.segments[direct..].iter().map(|s| s.iov_len).sum::<usize>();
        let count = c_int::try_from(direct + 1).map_err(io::Error::other)?;
        self.segments.insert(direct, spill.segments[0]);
        // SAFETY: there are at least `count` segments, each inside the mapping of `self` or of
        // `spill`, and nothing holds a reference to those bytes.
        let len = byte_count(unsafe { libc::readv(fd.as_raw_fd(), self.segments.as_ptr(), count) });
        self.segments.remove(direct);
        len.map(|len| Received { len, spilled: len.saturating_sub(room) })
    }
}

/// Where in a file to write.
#[derive(Clone, Copy)]
pub enum Position {
    At(u64),
    End,
}

#[derive(Clone, Copy)]
pub struct Received {
    pub len: usize,
    /// How many of the packet's last bytes are in the spill buffer.
    pub spilled: usize,
}

fn segment(slice: &VolatileSlice) -> iovec {
    iovec { iov_base: slice.ptr_guard_mut().as_ptr().cast(), iov_len: slice.len() }
}

fn write_segments(fd: BorrowedFd, segments: &[iovec]) -> io::Result<usize> {
    let count = c_int::try_from(segments.len()).map_err(io::Error::other)?;
    // SAFETY: there are `count` segments. The kernel checks their addresses, and only reads them.
    byte_count(unsafe { libc::writev(fd.as_raw_fd(), segments.as_ptr(), count) })
}

fn byte_count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
