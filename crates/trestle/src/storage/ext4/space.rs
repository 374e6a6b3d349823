//! Handing out a new file system's blocks and inodes in order, and recording that at the end.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use zerocopy::{FromZeros, IntoBytes};

use super::checksum::Checksum;
use super::extents::Tree;
use super::inode::RawInode;
use super::superblock::{Descriptor, SUPERBLOCK_START};
use super::view::index;
use super::{BLOCK_LEN, FileSystem, View, split, split_16};

const BLOCK: u64 = BLOCK_LEN as u64;
const FULL: &str = "the folder's volume is full";
/// Of a group: its bitmaps have never been written.
const NO_INODE_BITMAP: u16 = 1;
const NO_BLOCK_BITMAP: u16 = 2;

pub struct Space {
    file: File,
    /// As mke2fs left it.
    pub empty: FileSystem,
    pub seed: Checksum,
    /// For each group, from last to first.
    free: Vec<Vec<Range<u64>>>,
    /// Those before it are full.
    group: usize,
    last_inode: u32,
    /// For each group.
    folders: Vec<u16>,
    /// Of the blocks handed out so far.
    pub used_bytes: u64,
}

impl Space {
    /// Takes back mke2fs's root folder and `lost+found`. All that is free then reads as zeroes.
    pub fn of_new(file: File) -> Result<Self> {
        let empty = FileSystem::open(View::of_file(file.try_clone()?, 0)?)?;
        let superblock = &empty.superblock;
        let seed = superblock.seed().filter(|_| superblock.can_be_filled());
        let seed = seed.context("mke2fs did not make what it was asked to")?;
        for inode in [empty.root()?, empty.inode(superblock.first_inode.get())?] {
            for old in empty.data_blocks(&inode)? {
                file.write_all_at(&vec![0; index(old.end - old.start)], old.start)?;
            }
            file.write_all_at(RawInode::new_zeroed().as_bytes(), empty.inode_start(inode.number)?)?;
        }
        let (last_inode, folders) = (superblock.first_inode.get() - 1, vec![0; empty.groups.len()]);
        let free = free_blocks(&empty)?;
        Ok(Self { file, empty, seed, free, group: 0, last_inode, folders, used_bytes: 0 })
    }

    pub fn new_inode(&mut self) -> Result<u32> {
        ensure!(self.last_inode < self.empty.superblock.inodes.get(), FULL);
        self.last_inode += 1;
        Ok(self.last_inode)
    }

    pub fn count_folder(&mut self, inode: u32) {
        self.folders[((inode - 1) / self.empty.superblock.inodes_per_group.get()) as usize] += 1;
    }

    pub fn write_inode(&self, number: u32, inode: RawInode) -> Result<()> {
        let seed = inode.seed(self.seed, number);
        Ok(self
            .file
            .write_all_at(inode.sealed(seed).as_bytes(), self.empty.inode_start(number)?)?)
    }

    /// Writes as much as fits in the next run of free blocks, and returns the blocks that it took.
    pub fn store(&mut self, data: &mut &[u8]) -> Result<Range<u64>> {
        let blocks = self.take((data.len() as u64).div_ceil(BLOCK))?;
        let (now, later) =
            data.split_at(data.len().min(index(blocks.end - blocks.start) * BLOCK_LEN));
        self.file.write_all_at(now, blocks.start * BLOCK)?;
        *data = later;
        Ok(blocks)
    }

    /// `make` is given the block's number, which this returns too.
    pub fn store_block(&mut self, make: impl FnOnce(u64) -> [u8; BLOCK_LEN]) -> Result<u64> {
        let number = self.take(1)?.start;
        self.file.write_all_at(&make(number), number * BLOCK)?;
        Ok(number)
    }

    fn take(&mut self, most: u64) -> Result<Range<u64>> {
        loop {
            let runs = self.free.get_mut(self.group).context(FULL)?;
            let Some(run) = runs.pop() else {
                self.group += 1;
                continue;
            };
            let end = run.end.min(run.start + most);
            runs.extend((end < run.end).then_some(end..run.end));
            self.used_bytes += (end - run.start) * BLOCK;
            return Ok(run.start..end);
        }
    }

    /// Like Linux, it leaves the backups of the superblock and the descriptors as they are.
    pub fn finish(self) -> Result<()> {
        let (mut superblock, mut free) = (self.empty.superblock.clone(), 0);
        for (group, mut descriptor) in (0u32..).zip(self.empty.groups.iter().cloned()) {
            self.record_blocks(group, &mut descriptor)?;
            self.record_inodes(group, &mut descriptor)?;
            descriptor.checksum =
                superblock.descriptor_checksum(group, &descriptor).unwrap_or_default();
            self.file
                .write_all_at(descriptor.as_bytes(), superblock.descriptor_start(group.into()))?;
            free += descriptor.free_blocks();
        }
        (superblock.free_blocks_low, superblock.free_blocks_high) = split(free);
        superblock.free_inodes = superblock.inodes - self.last_inode;
        superblock.checksum = superblock.right_checksum().into();
        Ok(self.file.write_all_at(superblock.as_bytes(), SUPERBLOCK_START)?)
    }

    fn record_blocks(&self, group: u32, descriptor: &mut Descriptor) -> Result<()> {
        let runs = &self.free[group as usize];
        let free: u64 = runs.iter().map(|run| run.end - run.start).sum();
        if descriptor.flags & NO_BLOCK_BITMAP != 0 && free == descriptor.free_blocks() {
            return Ok(());
        }
        let start = self.empty.superblock.group_blocks(group.into()).start;
        let bitmap =
            bitmap(runs.iter().map(|run| index(run.start - start)..index(run.end - start)));
        descriptor.flags.set(descriptor.flags.get() & !NO_BLOCK_BITMAP);
        descriptor.free_blocks_low = u16::try_from(free)?.into();
        (descriptor.block_bitmap_checksum_low, descriptor.block_bitmap_checksum_high) =
            split_16(self.seed.and(&bitmap).0);
        Ok(self.file.write_all_at(&bitmap, descriptor.block_bitmap() * BLOCK)?)
    }

    fn record_inodes(&self, group: u32, descriptor: &mut Descriptor) -> Result<()> {
        let per_group = self.empty.superblock.inodes_per_group.get();
        let used = self.last_inode.saturating_sub(group * per_group).min(per_group);
        if used == 0 {
            return Ok(());
        }
        let bitmap = bitmap(std::iter::once(used as usize..per_group as usize));
        descriptor.flags.set(descriptor.flags.get() & !NO_INODE_BITMAP);
        descriptor.free_inodes_low = u16::try_from(per_group - used)?.into();
        descriptor.unused_inodes_low = descriptor.free_inodes_low;
        descriptor.folders_low = self.folders[group as usize].into();
        (descriptor.inode_bitmap_checksum_low, descriptor.inode_bitmap_checksum_high) =
            split_16(self.seed.and(&bitmap[..per_group as usize / 8]).0);
        Ok(self.file.write_all_at(&bitmap, descriptor.inode_bitmap() * BLOCK)?)
    }
}

/// What the file system's own tables and its journal leave of each group, from last to first.
fn free_blocks(files: &FileSystem) -> Result<Vec<Vec<Range<u64>>>> {
    let (superblock, one) = (&files.superblock, |block| block..block + 1);
    let journal = Tree::read(files, &files.inode(superblock.journal_inode.get())?)?;
    let mut used: Vec<_> = journal.nodes.into_iter().map(one).collect();
    used.extend(journal.extents.iter().map(|extent| extent.start..extent.start + extent.len));
    for (group, it) in (0..).zip(&files.groups) {
        let table = it.inode_table()..it.inode_table() + superblock.inode_table_blocks();
        // The copies mark the start of each group even where there are none, so no gap crosses one.
        used.extend([
            superblock.copies_in(group),
            one(it.block_bitmap()),
            one(it.inode_bitmap()),
            table,
        ]);
    }
    used.push(one(superblock.blocks()));
    used.sort_by_key(|range| (range.start, range.end));
    let (mut free, mut next) = (vec![Vec::new(); files.groups.len()], 0);
    for range in used {
        if next < range.start {
            free[index(next / (8 * BLOCK))].insert(0, next..range.start);
        }
        next = next.max(range.end);
    }
    Ok(free)
}

fn bitmap(free: impl Iterator<Item = Range<usize>>) -> [u8; BLOCK_LEN] {
    let mut bitmap = [0xff; BLOCK_LEN];
    free.flatten().for_each(|bit| bitmap[bit / 8] &= !(1 << (bit % 8)));
    bitmap
}
