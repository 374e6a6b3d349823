//! Extent trees, which say where a file's blocks are.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::checksum::{Checksum, verify};
use super::inode::HAS_EXTENTS;
use super::space::Space;
use super::{BLOCK_LEN, FileSystem, Inode, join, record, split_48};

const MAGIC: u16 = 0xf30a;
const DEEPEST: u16 = 5;
/// An extent that claims to be longer is unwritten, and shorter by this much.
const LONGEST: u16 = 1 << 15;
/// Of a header, a leaf and a branch alike.
const RECORD_LEN: usize = size_of::<Header>();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: U16,
    entries: U16,
    capacity: U16,
    depth: U16,
    generation: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Leaf {
    in_file: U32,
    len: U16,
    start_high: U16,
    start_low: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Branch {
    in_file: U32,
    child_low: U32,
    child_high: U16,
    unused: U16,
}

/// In blocks.
#[derive(Clone, Copy)]
pub struct Extent {
    pub in_file: u64,
    pub start: u64,
    pub len: u64,
    /// Otherwise it is only set aside, and reads as zeroes.
    pub is_written: bool,
}

#[derive(Default)]
pub struct Tree {
    /// In the file's order.
    pub extents: Vec<Extent>,
    /// The tree's own blocks.
    pub nodes: HashSet<u64>,
}

impl Tree {
    pub fn read(files: &FileSystem, inode: &Inode) -> Result<Self> {
        ensure!(inode.raw.flags.get() & HAS_EXTENTS != 0, "it has no extents");
        let mut tree = Self::default();
        let depth = record::<Header>(&inode.raw.map, 0)?.depth.get();
        tree.add(files, inode, &inode.raw.map, depth.min(DEEPEST))?;
        let blocks: u64 = tree.extents.iter().map(|extent| extent.len).sum();
        ensure!(blocks <= files.superblock.blocks(), "it has more blocks than the file system");
        Ok(tree)
    }

    fn add(&mut self, files: &FileSystem, inode: &Inode, node: &[u8], depth: u16) -> Result<()> {
        let header: Header = record(node, 0)?;
        ensure!(header.magic == MAGIC && header.depth == depth, "its extent tree is damaged");
        for offset in (1..=header.entries.get().into()).map(|entry: usize| entry * RECORD_LEN) {
            if depth == 0 {
                self.add_leaf(&record(node, offset)?, files.superblock.blocks())?;
                continue;
            }
            let branch: Branch = record(node, offset)?;
            let number = join(branch.child_low, branch.child_high.get());
            ensure!(self.nodes.insert(number), "its extent tree has a loop");
            let child = files.block(number)?;
            if let Some(seed) = inode.seed {
                let end =
                    (1 + usize::from(record::<Header>(&child, 0)?.capacity.get())) * RECORD_LEN;
                verify(record::<U32>(&child, end)? == seed.and(&child[..end]).0)?;
            }
            self.add(files, inode, &child, depth - 1)?;
        }
        Ok(())
    }

    fn add_leaf(&mut self, leaf: &Leaf, blocks: u64) -> Result<()> {
        let is_written = leaf.len.get() <= LONGEST;
        let len = u64::from(leaf.len.get() - if is_written { 0 } else { LONGEST });
        let (in_file, start) =
            (leaf.in_file.get().into(), join(leaf.start_low, leaf.start_high.get()));
        let is_in_order = self.extents.last().is_none_or(|last| last.in_file + last.len <= in_file);
        ensure!(is_in_order && len != 0 && start + len <= blocks, "one of its extents is damaged");
        self.extents.push(Extent { in_file, start, len, is_written });
        Ok(())
    }
}

/// Adds written blocks to the end of a file's extents.
pub fn append(extents: &mut Vec<Extent>, more: Extent) {
    let continues = |last: &Extent| {
        (last.in_file + last.len, last.start + last.len) == (more.in_file, more.start)
            && last.len + more.len <= LONGEST.into()
    };
    match extents.last_mut() {
        Some(last) if continues(last) => last.len += more.len,
        _ => extents.push(more),
    }
}

/// Writes a tree from its leaves up, and its root into `root`.
pub fn write(extents: &[Extent], root: &mut [u8], seed: Checksum, space: &mut Space) -> Result<()> {
    let mut level = Vec::new();
    for extent in extents {
        let (start_low, start_high) = split_48(extent.start);
        let (in_file, len) = (u32::try_from(extent.in_file)?, u16::try_from(extent.len)?);
        level.extend(
            Leaf { in_file: in_file.into(), len: len.into(), start_high, start_low }.as_bytes(),
        );
    }
    let mut depth = 0;
    while level.len() > capacity(root.len()) * RECORD_LEN {
        let mut branches = Vec::new();
        for records in level.chunks(capacity(BLOCK_LEN) * RECORD_LEN) {
            let mut node = [0; BLOCK_LEN];
            let (body, checksum) = node.split_at_mut(BLOCK_LEN - size_of::<U32>());
            fill_node(body, records, depth)?;
            checksum.copy_from_slice(&seed.and(body).0.to_le_bytes());
            let (child_low, child_high) = split_48(space.store_block(|_| node)?);
            let branch =
                Branch { in_file: record(records, 0)?, child_low, child_high, unused: U16::ZERO };
            branches.extend(branch.as_bytes());
        }
        (level, depth) = (branches, depth + 1);
    }
    fill_node(root, &level, depth)
}

fn capacity(node_len: usize) -> usize {
    node_len / RECORD_LEN - 1
}

fn fill_node(node: &mut [u8], records: &[u8], depth: u16) -> Result<()> {
    let header = Header {
        magic: MAGIC.into(),
        entries: u16::try_from(records.len() / RECORD_LEN)?.into(),
        capacity: u16::try_from(capacity(node.len()))?.into(),
        depth: depth.into(),
        generation: U32::ZERO,
    };
    node[..RECORD_LEN].copy_from_slice(header.as_bytes());
    node[RECORD_LEN..][..records.len()].copy_from_slice(records);
    Ok(())
}
