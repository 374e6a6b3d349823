//! Output that no client has read, in a file that outlives the backend.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use zerocopy::IntoBytes;

const CAPACITY: u64 = 1 << 20;
/// The file starts with `start` and `end`. A circular buffer follows.
const HEADER_LEN: u64 = 16;

pub struct Spool {
    file: File,
    /// Positions in all the output that there has ever been.
    start: u64,
    end: u64,
}

impl Spool {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(HEADER_LEN + CAPACITY)?;
        let mut header = [0_u64; 2];
        file.read_exact_at(header.as_mut_bytes(), 0)?;
        let [start, end] = header;
        let is_sound = start <= end && end - start <= CAPACITY && end < u64::MAX / 2;
        let (start, end) = if is_sound { (start, end) } else { (0, 0) };
        Ok(Self { file, start, end })
    }

    pub fn has_room_for(&self, len: usize) -> bool {
        self.end - self.start + len as u64 <= CAPACITY
    }

    /// Drops the oldest bytes if there is no room.
    pub fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (offset, len) = locate(self.end, bytes.len());
            self.file.write_all_at(&bytes[..len], offset)?;
            self.end += len as u64;
            bytes = &bytes[len..];
        }
        self.start = self.start.max(self.end.saturating_sub(CAPACITY));
        self.save()
    }

    /// Up to `limit` of the oldest bytes. It is empty only if the spool is.
    pub fn oldest(&self, limit: usize) -> io::Result<Vec<u8>> {
        let (offset, len) = locate(self.start, at_most(self.end - self.start, limit));
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    pub fn consume(&mut self, len: usize) -> io::Result<()> {
        self.start += len as u64;
        self.save()
    }

    fn save(&self) -> io::Result<()> {
        self.file.write_all_at([self.start, self.end].as_bytes(), 0)
    }
}

/// Where `position` is in the file, and how many of `len` bytes come before the buffer wraps.
fn locate(position: u64, len: usize) -> (u64, usize) {
    let offset = position % CAPACITY;
    (HEADER_LEN + offset, at_most(CAPACITY - offset, len))
}

fn at_most(len: u64, limit: usize) -> usize {
    usize::try_from(len).map_or(limit, |len| len.min(limit))
}
