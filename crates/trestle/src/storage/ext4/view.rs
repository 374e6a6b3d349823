//! Bytes that are made of pieces of one host file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::BLOCK_LEN;

const CHUNK: u64 = 1 << 20;
/// A damaged inode can claim any length.
const MOST_IN_MEMORY: u64 = 256 << 20;

/// What no piece covers is a hole, and reads as zeroes. A view of a view is as direct as the first.
#[derive(Clone)]
pub struct View {
    file: Arc<File>,
    len: u64,
    /// In order, and apart.
    pieces: Arc<[Piece]>,
}

struct Piece {
    range: Range<u64>,
    in_file: u64,
}

impl View {
    /// From `start` to the end of a file or a block device.
    pub fn of_file(mut file: File, start: u64) -> Result<Self> {
        let len = file.seek(SeekFrom::End(0))?.saturating_sub(start);
        Ok(Self {
            file: file.into(),
            len,
            pieces: [Piece { range: 0..len, in_file: start }].into(),
        })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn part(&self, start: u64, len: u64) -> Result<Self> {
        self.rearranged(len, [(0, start..start.saturating_add(len))])
    }

    /// A view of `len` bytes that has ranges of this one at the given places, which are in order.
    pub(super) fn rearranged(
        &self,
        len: u64,
        parts: impl IntoIterator<Item = (u64, Range<u64>)>,
    ) -> Result<Self> {
        let mut pieces = Vec::new();
        for (place, part) in parts.into_iter().filter(|(place, _)| *place < len) {
            ensure!(part.end <= self.len, "it is cut short");
            let part = part.start..part.end.min(part.start.saturating_add(len - place));
            let moved = |offset| offset - part.start + place;
            pieces.extend(self.pieces_in(part.clone()).map(|Piece { range, in_file }| Piece {
                range: moved(range.start)..moved(range.end),
                in_file,
            }));
        }
        Ok(Self { file: self.file.clone(), len, pieces: pieces.into() })
    }

    fn pieces_in(&self, wanted: Range<u64>) -> impl Iterator<Item = Piece> {
        let first = self.pieces.partition_point(|piece| piece.range.end <= wanted.start);
        self.pieces[first..].iter().map_while(move |piece| {
            let range = piece.range.start.max(wanted.start)..piece.range.end.min(wanted.end);
            let in_file = piece.in_file + (range.start - piece.range.start);
            (!range.is_empty()).then_some(Piece { range, in_file })
        })
    }

    /// All but the holes.
    pub fn stored_ranges(&self) -> Vec<Range<u64>> {
        merged(self.pieces.iter().map(|piece| piece.range.clone()))
    }

    pub(super) fn read_at(&self, buffer: &mut [u8], start: u64) -> io::Result<()> {
        let end = start.checked_add(buffer.len() as u64).filter(|end| *end <= self.len);
        let end = end.ok_or_else(|| io::Error::other("it is cut short"))?;
        buffer.fill(0);
        for Piece { range, in_file } in self.pieces_in(start..end) {
            let part = &mut buffer[index(range.start - start)..index(range.end - start)];
            self.file.read_exact_at(part, in_file)?;
        }
        Ok(())
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        ensure!(self.len <= MOST_IN_MEMORY, "{} bytes are too many to read at once", self.len);
        let mut all = vec![0; index(self.len)];
        self.read_at(&mut all, 0)?;
        Ok(all)
    }

    pub fn reader(&self) -> impl Read + Seek + use<> {
        Reader { view: self.clone(), position: 0 }
    }

    /// Makes an empty file the same as this. It takes time and room only for the data.
    pub fn copy_to(&self, file: &File) -> Result<()> {
        file.set_len(self.len)?;
        self.for_each_run(|start, run| Ok(file.write_all_at(run, start)?))
    }

    /// Visits, in order, the blocks that are not all zeroes: many at a time, and with their offset.
    pub fn for_each_run(&self, mut visit: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let mut buffer = vec![0; index(self.len.min(CHUNK))];
        let mut next = 0;
        while let Some(data) = self.next_data(next)? {
            let start = data - data % BLOCK_LEN as u64;
            next = self.len.min(start + CHUNK);
            let chunk = &mut buffer[..index(next - start)];
            self.read_at(chunk, start)?;
            let blocks = (0..).step_by(BLOCK_LEN).zip(chunk.chunks(BLOCK_LEN));
            let blocks = blocks.filter(|(_, block)| **block != [0; BLOCK_LEN][..block.len()]);
            for run in merged(blocks.map(|(offset, block)| offset..offset + block.len() as u64)) {
                visit(start + run.start, &chunk[index(run.start)..index(run.end)])?;
            }
        }
        Ok(())
    }

    /// Skips this view's holes and the host file's. It never seeks a hole, which can be far away.
    fn next_data(&self, start: u64) -> Result<Option<u64>> {
        for Piece { range, in_file } in self.pieces_in(start..self.len) {
            let skipped = match lseek(&*self.file, in_file.cast_signed(), Whence::SeekData) {
                Err(Errno::ENXIO) => continue,
                // A block device has no holes.
                Err(Errno::EINVAL) => 0,
                data => data?.cast_unsigned().saturating_sub(in_file),
            };
            if skipped < range.end - range.start {
                return Ok(Some(range.start + skipped));
            }
        }
        Ok(None)
    }
}

/// Joins each range to the one before, if they meet.
pub(super) fn merged(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut all: Vec<Range<u64>> = Vec::new();
    for range in ranges.into_iter().filter(|range| !range.is_empty()) {
        match all.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => all.push(range),
        }
    }
    all
}

pub(super) fn index(offset: u64) -> usize {
    offset.try_into().expect("an offset in a buffer")
}

struct Reader {
    view: View,
    position: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.view.len.saturating_sub(self.position).min(buffer.len() as u64);
        self.view.read_at(&mut buffer[..index(len)], self.position.min(self.view.len))?;
        self.position += len;
        Ok(index(len))
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.view.len.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
