//! A write cache in front of a file, and what a power cut leaves of it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use trestle::run::nbd::Change;

const SECTOR: u64 = 512;
const BLOCK: u64 = 4096;
/// A trim can cover the whole disk, and is then torn into larger pieces.
const MAX_PIECES_OF_ZEROES: u64 = 256;

/// Which of the unflushed changes reach the file at a cut.
#[derive(Clone, Copy)]
pub enum Survivors {
    None,
    /// A random share of the pieces of this many bytes.
    Pieces(u64),
    All,
}

impl Survivors {
    pub fn of_seed(seed: u64) -> Self {
        [Self::None, Self::Pieces(SECTOR), Self::Pieces(BLOCK), Self::All][(seed % 4) as usize]
    }
}

struct Entry {
    change: Change,
    /// It survives any cut. It waits here all the same, so that no older change lands on top of it.
    is_durable: bool,
}

pub struct Cache {
    file: File,
    /// The oldest is first.
    entries: Vec<Entry>,
}

impl Cache {
    pub fn new(file: File) -> Self {
        Self { file, entries: Vec::new() }
    }

    pub fn read(&self, start: u64, len: usize) -> io::Result<Vec<u8>> {
        let (mut bytes, wanted) = (vec![0; len], start..start + len as u64);
        self.file.read_exact_at(&mut bytes, start)?;
        for Entry { change, .. } in &self.entries {
            let changed = extent(change);
            let overlap = changed.start.max(wanted.start)..changed.end.min(wanted.end);
            if overlap.is_empty() {
                continue;
            }
            let part = &mut bytes[indices(&overlap, start)];
            match change {
                Change::Write { offset, data } => {
                    part.copy_from_slice(&data[indices(&overlap, *offset)]);
                }
                Change::Zero(_) => part.fill(0),
            }
        }
        Ok(bytes)
    }

    pub fn add(&mut self, change: Change, is_durable: bool) {
        self.entries.push(Entry { change, is_durable });
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.entries.drain(..).try_for_each(|entry| entry.change.apply(&self.file))
    }

    /// Each piece of each change survives by its own chance. So a place may be left with any of
    /// its unflushed versions, just as if the disk had stored them in any order.
    pub fn lose_power(&mut self, survivors: Survivors, random: &mut Rng) -> io::Result<()> {
        let percent = random.u8(10..=90);
        for Entry { change, is_durable } in self.entries.drain(..) {
            match (survivors, is_durable) {
                (Survivors::All, _) | (_, true) => change.apply(&self.file)?,
                (Survivors::None, _) => {}
                (Survivors::Pieces(size), _) => pieces(&change, size)
                    .filter(|_| random.u8(..100) < percent)
                    .try_for_each(|piece| piece.apply(&self.file))?,
            }
        }
        Ok(())
    }
}

fn extent(change: &Change) -> Range<u64> {
    match change {
        Change::Write { offset, data } => *offset..offset + data.len() as u64,
        Change::Zero(range) => range.clone(),
    }
}

/// Where `range` of the disk is in a buffer that begins at `base`.
fn indices(range: &Range<u64>, base: u64) -> Range<usize> {
    let index = |offset: u64| usize::try_from(offset - base).expect("it is in the buffer");
    index(range.start)..index(range.end)
}

/// Splits `change` where the disk's offset is a multiple of `size`.
fn pieces(change: &Change, size: u64) -> impl Iterator<Item = Change> {
    let Range { start, end } = extent(change);
    let size = match change {
        Change::Write { .. } => size,
        Change::Zero(_) => (end - start).div_ceil(MAX_PIECES_OF_ZEROES).next_multiple_of(size),
    };
    (start / size..end.div_ceil(size)).map(move |number| {
        let piece = start.max(number * size)..end.min((number + 1) * size);
        match change {
            Change::Write { offset, data } => {
                Change::Write { offset: piece.start, data: data[indices(&piece, *offset)].into() }
            }
            Change::Zero(_) => Change::Zero(piece),
        }
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const LEN: usize = 1 << 20;

    fn write(offset: u64, byte: u8, len: usize) -> Change {
        Change::Write { offset, data: vec![byte; len] }
    }

    /// Its file is full of ones.
    fn cache() -> Cache {
        let mut cache = Cache::new(tempfile::tempfile().unwrap());
        cache.add(write(0, 1, LEN), false);
        cache.flush().unwrap();
        cache
    }

    fn after_cut(mut cache: Cache, seed: u64) -> Vec<u8> {
        cache.lose_power(Survivors::of_seed(seed), &mut Rng::with_seed(seed)).unwrap();
        cache.read(0, LEN).unwrap()
    }

    #[test]
    fn a_read_sees_the_latest_of_overlapping_changes() {
        let mut cache = cache();
        cache.add(write(2, 7, 4), false);
        cache.add(Change::Zero(4..8), false);
        cache.add(write(5, 9, 1), false);
        assert_eq!(cache.read(1, 8).unwrap(), [1, 7, 7, 0, 9, 0, 0, 1]);
        assert_eq!(cache.read(3, 2).unwrap(), [7, 0]);
    }

    #[test]
    fn a_seed_leaves_nothing_or_some_sectors_or_some_blocks_or_all() {
        let left = |seed| {
            let mut cache = cache();
            cache.add(write(0, 2, LEN), false);
            after_cut(cache, seed)
        };
        let is_torn =
            |seed, size| left(seed).chunks(size).any(|it| it.contains(&1) && it.contains(&2));
        assert!(!left(0).contains(&2) && !left(3).contains(&1));
        assert!(is_torn(1, 4096) && !is_torn(1, 512));
        assert!(is_torn(2, LEN) && !is_torn(2, 4096));
        assert!(left(1) == left(1) && left(1) != left(5));
    }

    #[test]
    fn a_durable_write_survives_and_hides_older_ones() {
        for seed in 0..4 {
            let mut cache = cache();
            cache.add(write(0, 2, LEN), false);
            cache.add(write(0, 3, LEN), true);
            assert!(after_cut(cache, seed) == [3; LEN]);
        }
    }

    #[test]
    fn zeroes_take_no_room() {
        let mut cache = cache();
        cache.add(Change::Zero(0..LEN as u64), false);
        cache.flush().unwrap();
        assert_eq!(cache.file.metadata().unwrap().blocks(), 0);
    }
}
