//! Asynchronous I/O on one image, behind a safe interface.

#![expect(unsafe_code, reason = "the kernel uses a submission's memory after the call returns")]

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use io_uring::register::Restriction;
use io_uring::types::{Fixed, FsyncFlags};
use io_uring::{IoUring, opcode, squeue};
use libc::iovec;
use vm_memory::GuestMemoryMmap;

use super::Image;
use super::protocol::{Direction, Transfer};
use crate::buffers::{Buffers, MAX_SEGMENTS};

const DIRECT: Fixed = Fixed(0);
const BUFFERED: Fixed = Fixed(1);
const FOR_SYNCING: Fixed = Fixed(2);
const OPERATIONS: [u8; 5] = [
    opcode::Read::CODE,
    opcode::Readv::CODE,
    opcode::Write::CODE,
    opcode::Writev::CODE,
    opcode::Fsync::CODE,
];
const SUBMISSIONS: u32 = 256;

/// Names the request that an operation belongs to.
#[derive(Clone, Copy)]
pub struct Tag {
    pub queue: u16,
    pub request: u16,
}

/// How a transfer reaches the media.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Direct,
    Buffered,
}

pub struct Uring {
    ring: IoUring,
    /// The segments of operations that the kernel has not yet seen. It never grows, so never moves.
    segments: Vec<iovec>,
    /// Every mapping that an unfinished operation may touch.
    mappings: Vec<Arc<GuestMemoryMmap>>,
    unfinished: usize,
}

// SAFETY: the pointers are into `mappings`, which any thread may use.
unsafe impl Send for Uring {}

impl Uring {
    /// The caller keeps at most `depth` operations unfinished.
    pub fn new(image: &Image, depth: u32) -> io::Result<Self> {
        // Cooperative: a completion need not interrupt the worker, which is never long in user mode.
        let ring = IoUring::builder()
            .setup_coop_taskrun()
            .setup_submit_all()
            .setup_r_disabled()
            .setup_cqsize(depth.max(SUBMISSIONS))
            .build(SUBMISSIONS)?;
        let direct = image.unpinned.as_ref().unwrap_or(&image.direct);
        let [direct, buffered, for_syncing] =
            [direct, &image.buffered, &image.direct].map(AsRawFd::as_raw_fd);
        // A lock on standard input is thereby held until a killed process's I/O has ended.
        let files = [direct, buffered, for_syncing, io::stdin().as_raw_fd()];
        ring.submitter().register_files(&files)?;
        // seccomp does not see what goes through the ring.
        let allowed = OPERATIONS.map(Restriction::sqe_op).into_iter();
        let fixed = [Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits())];
        ring.submitter().register_restrictions(&mut allowed.chain(fixed).collect::<Vec<_>>())?;
        ring.submitter().register_enable_rings()?;
        let segments = Vec::with_capacity(4 * MAX_SEGMENTS);
        Ok(Self { ring, segments, mappings: Vec::new(), unfinished: 0 })
    }

    pub fn transfer(
        &mut self,
        tag: Tag,
        transfer: &Transfer,
        buffers: &Buffers,
        route: Route,
    ) -> io::Result<()> {
        let file = if route == Route::Direct { DIRECT } else { BUFFERED };
        let offset = transfer.disk.start;
        self.make_room(buffers.segment_count())?;
        if !self.mappings.iter().any(|mapping| Arc::ptr_eq(mapping, buffers.memory())) {
            self.mappings.push(buffers.memory().clone());
        }
        let first = self.segments.len();
        for segment in buffers.segments(transfer.data.clone()).take(MAX_SEGMENTS) {
            // The kernel has work to do for each segment, and a window's buffers often adjoin.
            match self.segments[first..].last_mut() {
                Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == segment.iov_base => {
                    last.iov_len += segment.iov_len;
                }
                _ => self.segments.push(segment),
            }
        }
        let segments = &self.segments[first..];
        let count = u32::try_from(segments.len()).map_err(io::Error::other)?;
        let flags = if transfer.durable { libc::RWF_DSYNC } else { 0 };
        // One segment needs no vector for the kernel to copy.
        let only = segments.first().filter(|_| count == 1);
        let only = only.and_then(|it| Some((it.iov_base.cast(), u32::try_from(it.iov_len).ok()?)));
        let entry = match (transfer.direction, only) {
            (Direction::Read, Some((base, len))) => {
                opcode::Read::new(file, base, len).offset(offset).build()
            }
            (Direction::Write, Some((base, len))) => {
                opcode::Write::new(file, base, len).offset(offset).rw_flags(flags).build()
            }
            (Direction::Read, None) => {
                opcode::Readv::new(file, segments.as_ptr(), count).offset(offset).build()
            }
            (Direction::Write, None) => opcode::Writev::new(file, segments.as_ptr(), count)
                .offset(offset)
                .rw_flags(flags)
                .build(),
        };
        self.push(tag, entry)
    }

    pub fn sync_data(&mut self, tag: Tag) -> io::Result<()> {
        self.make_room(0)?;
        self.push(tag, opcode::Fsync::new(FOR_SYNCING).flags(FsyncFlags::DATASYNC).build())
    }

    fn make_room(&mut self, segments: usize) -> io::Result<()> {
        let spare = self.segments.capacity() - self.segments.len();
        if segments > spare || self.ring.submission().is_full() {
            self.submit()?;
        }
        Ok(())
    }

    fn push(&mut self, tag: Tag, entry: squeue::Entry) -> io::Result<()> {
        let entry = entry.user_data(u64::from(tag.queue) << 16 | u64::from(tag.request));
        // SAFETY: an entry points only to `segments`, which stay put until the kernel has copied
        // them, and through those into `mappings`, which stay until nothing is unfinished.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)?;
        self.unfinished += 1;
        Ok(())
    }

    /// Hands the kernel everything that is queued. Makes no system call if nothing is.
    pub fn submit(&mut self) -> io::Result<()> {
        while !self.ring.submission().is_empty() {
            self.enter(0)?;
        }
        self.segments.clear();
        Ok(())
    }

    pub fn is_busy(&self) -> bool {
        self.unfinished > 0
    }

    /// Sleeps until there is likely to be a completion.
    pub fn wait(&mut self) -> io::Result<()> {
        self.submit()?;
        self.enter(1)
    }

    fn enter(&self, completions: usize) -> io::Result<()> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        match self.ring.submit_and_wait(completions) {
            Err(error) if !matches!(error.kind(), Interrupted | WouldBlock) => Err(error),
            _ => Ok(()),
        }
    }

    pub fn next_completion(&mut self) -> Option<(Tag, io::Result<usize>)> {
        let entry = self.ring.completion().next()?;
        self.unfinished -= 1;
        if self.unfinished == 0 {
            self.mappings.clear();
        }
        let [request_low, request_high, queue_low, queue_high, ..] =
            entry.user_data().to_le_bytes();
        let tag = Tag {
            queue: u16::from_le_bytes([queue_low, queue_high]),
            request: u16::from_le_bytes([request_low, request_high]),
        };
        let result = entry.result();
        Some((tag, usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))))
    }
}

impl AsRawFd for Uring {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        while self.is_busy() && self.wait().is_ok() {
            while self.next_completion().is_some() {}
        }
        // Whatever could not be waited for may still be using them.
        self.mappings.drain(..).for_each(std::mem::forget);
    }
}
