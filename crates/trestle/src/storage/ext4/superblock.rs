//! The superblock and the group descriptors, which say where everything else is.

use std::mem::offset_of;
use std::ops::Range;

use anyhow::{Result, ensure};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::checksum::{Checksum, verify};
use super::inode::INODE_LEN;
use super::{BLOCK_LEN, View, join, join_16};

pub const SUPERBLOCK_START: u64 = 1024;
const MAGIC: u16 = 0xef53;

mod compatible {
    pub const SPARSE_SUPER_2: u32 = 0x200;
}

mod incompatible {
    pub const FILE_TYPE: u32 = 0x2;
    pub const RECOVER: u32 = 0x4;
    pub const META_BG: u32 = 0x10;
    pub const EXTENTS: u32 = 0x40;
    pub const WIDE: u32 = 0x80;
    pub const FLEX_BG: u32 = 0x200;
    pub const CSUM_SEED: u32 = 0x2000;
    pub const LARGE_DIR: u32 = 0x4000;
    pub const KNOWN: u32 =
        FILE_TYPE | RECOVER | META_BG | EXTENTS | WIDE | FLEX_BG | CSUM_SEED | LARGE_DIR;
}

mod read_only {
    pub const SPARSE_SUPER: u32 = 0x1;
    pub const BIGALLOC: u32 = 0x200;
    pub const METADATA_CSUM: u32 = 0x400;
    pub const ORPHAN_PRESENT: u32 = 0x1_0000;
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Superblock {
    pub inodes: U32,
    blocks_low: U32,
    _reserved_blocks: U32,
    pub free_blocks_low: U32,
    pub free_inodes: U32,
    first_block: U32,
    log_block_kib: U32,
    _log_cluster_kib: U32,
    blocks_per_group: U32,
    _clusters_per_group: U32,
    pub inodes_per_group: U32,
    _mounts: [u8; 12],
    magic: U16,
    _checks: [u8; 26],
    pub first_inode: U32,
    inode_len: U16,
    _group: U16,
    compatible: U32,
    incompatible: U32,
    read_only: U32,
    uuid: [u8; 16],
    _names: [u8; 104],
    pub journal_inode: U32,
    _journal_device: U32,
    last_orphan: U32,
    pub hash_seed: [U32; 4],
    _hash_and_journal_kinds: [u8; 2],
    descriptor_len: U16,
    _mount_options: U32,
    first_meta_group: U32,
    _journal_backup: [u8; 72],
    blocks_high: U32,
    _reserved_blocks_high: U32,
    pub free_blocks_high: U32,
    _extra_inode_lens: U32,
    pub flags: U32,
    _statistics: [u8; 268],
    checksum_seed: U32,
    _rest: [u8; 392],
    pub checksum: U32,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    block_bitmap_low: U32,
    inode_bitmap_low: U32,
    inode_table_low: U32,
    pub free_blocks_low: U16,
    pub free_inodes_low: U16,
    pub folders_low: U16,
    pub flags: U16,
    _snapshot_low: U32,
    pub block_bitmap_checksum_low: U16,
    pub inode_bitmap_checksum_low: U16,
    pub unused_inodes_low: U16,
    pub checksum: U16,
    block_bitmap_high: U32,
    inode_bitmap_high: U32,
    inode_table_high: U32,
    free_blocks_high: U16,
    _inode_counts_high: [U16; 3],
    _snapshot_high: U32,
    pub block_bitmap_checksum_high: U16,
    pub inode_bitmap_checksum_high: U16,
    _reserved: U32,
}

impl Superblock {
    pub fn read(view: &View) -> Result<Self> {
        let mut it = Self::new_zeroed();
        view.read_at(it.as_mut_bytes(), SUPERBLOCK_START)?;
        ensure!(it.magic == MAGIC, "it is not an ext4 file system");
        verify(it.seed().is_none() || it.checksum == it.right_checksum())?;
        let is_known = it.incompatible.get() & !incompatible::KNOWN == 0
            && it.compatible.get() & compatible::SPARSE_SUPER_2 == 0
            && it.read_only.get() & read_only::BIGALLOC == 0
            && it.read_only.get() & read_only::SPARSE_SUPER != 0
            && it.log_block_kib.get() <= 2
            && u64::from(it.inode_len.get()) == INODE_LEN
            && [32, 64].contains(&it.descriptor_len());
        ensure!(is_known, "it has ext4 features that Trestle never uses");
        let in_bitmap = 8..=8 * it.block_len();
        let is_sound = in_bitmap.contains(&it.blocks_per_group.get().into())
            && in_bitmap.contains(&it.inodes_per_group.get().into())
            && u64::from(it.first_block.get()) == SUPERBLOCK_START / it.block_len()
            && (2..1 << 48).contains(&it.blocks());
        ensure!(is_sound, "its superblock is damaged");
        Ok(it)
    }

    pub fn right_checksum(&self) -> u32 {
        Checksum::START.and(&self.as_bytes()[..offset_of!(Self, checksum)]).0
    }

    fn has(&self, feature: u32) -> bool {
        self.incompatible.get() & feature != 0
    }

    /// None if the file system has no checksums.
    pub fn seed(&self) -> Option<Checksum> {
        (self.read_only.get() & read_only::METADATA_CSUM != 0).then(|| {
            match self.has(incompatible::CSUM_SEED) {
                true => Checksum(self.checksum_seed.get()),
                false => Checksum::START.and(&self.uuid),
            }
        })
    }

    pub fn needs_recovery(&self) -> bool {
        self.has(incompatible::RECOVER)
            || self.last_orphan != 0
            || self.read_only.get() & read_only::ORPHAN_PRESENT != 0
    }

    pub fn block_len(&self) -> u64 {
        1024 << self.log_block_kib.get()
    }

    pub fn blocks(&self) -> u64 {
        join(self.blocks_low, if self.has(incompatible::WIDE) { self.blocks_high.get() } else { 0 })
    }

    fn descriptor_len(&self) -> u16 {
        if self.has(incompatible::WIDE) { self.descriptor_len.get() } else { 32 }
    }

    fn descriptors_per_block(&self) -> u64 {
        self.block_len() / u64::from(self.descriptor_len())
    }

    pub fn group_blocks(&self, group: u64) -> Range<u64> {
        let len = u64::from(self.blocks_per_group.get());
        let start = u64::from(self.first_block.get()) + group * len;
        start..self.blocks().min(start + len)
    }

    /// The group's first block after its copy of the superblock, which few groups have.
    fn after_superblock(&self, group: u64) -> u64 {
        let has_copy = group == 0 || [3u64, 5, 7].iter().any(|it| it.pow(group.ilog(*it)) == group);
        self.group_blocks(group).start + u64::from(has_copy)
    }

    /// In bytes. With `meta_bg`, a block of descriptors is in the first group that it describes.
    pub fn descriptor_start(&self, group: u64) -> u64 {
        let per_block = self.descriptors_per_block();
        let (table_block, place) = (group / per_block, group % per_block);
        let is_spread =
            self.has(incompatible::META_BG) && table_block >= self.first_meta_group.get().into();
        let block = match is_spread {
            true => self.after_superblock(group - place),
            false => self.after_superblock(0) + table_block,
        };
        block * self.block_len() + place * u64::from(self.descriptor_len())
    }

    /// A group's copies of the superblock and of descriptors, if all descriptors are spread.
    pub fn copies_in(&self, group: u64) -> Range<u64> {
        let per_block = self.descriptors_per_block();
        let has_descriptors = [0, 1, per_block - 1].contains(&(group % per_block));
        self.group_blocks(group).start..self.after_superblock(group) + u64::from(has_descriptors)
    }

    /// Whether [`super::Filler`] knows this layout.
    pub fn can_be_filled(&self) -> bool {
        self.block_len() == BLOCK_LEN as u64
            && self.blocks_per_group.get() as usize == 8 * BLOCK_LEN
            && self.has(incompatible::META_BG)
            && self.has(incompatible::LARGE_DIR)
            && self.first_meta_group == 0
            && usize::from(self.descriptor_len()) == size_of::<Descriptor>()
    }

    pub fn inode_table_blocks(&self) -> u64 {
        (u64::from(self.inodes_per_group.get()) * INODE_LEN).div_ceil(self.block_len())
    }

    pub fn read_descriptors(&self, view: &View) -> Result<Vec<Descriptor>> {
        ensure!(self.blocks() * self.block_len() <= view.len(), "it is cut short");
        let blocks = self.blocks() - u64::from(self.first_block.get());
        let groups = u32::try_from(blocks.div_ceil(self.blocks_per_group.get().into()))?;
        let read = |group: u32| {
            let mut it = Descriptor::new_zeroed();
            let bytes = &mut it.as_mut_bytes()[..self.descriptor_len().into()];
            view.read_at(bytes, self.descriptor_start(group.into()))?;
            let is_sound =
                self.descriptor_checksum(group, &it).is_none_or(|sum| sum == it.checksum)
                    && (1..=self.blocks().saturating_sub(self.inode_table_blocks()))
                        .contains(&it.inode_table())
                    && it.free_blocks() <= self.blocks_per_group.get().into();
            ensure!(is_sound, "the descriptor of block group {group} is damaged");
            Ok(it)
        };
        (0..groups).map(read).collect()
    }

    pub fn descriptor_checksum(&self, group: u32, descriptor: &Descriptor) -> Option<U16> {
        let blank = Descriptor { checksum: U16::ZERO, ..descriptor.clone() };
        let bytes = &blank.as_bytes()[..self.descriptor_len().into()];
        Some(super::split_16(self.seed()?.and_number(group).and(bytes).0).0)
    }
}

impl Descriptor {
    pub fn block_bitmap(&self) -> u64 {
        join(self.block_bitmap_low, self.block_bitmap_high)
    }

    pub fn inode_bitmap(&self) -> u64 {
        join(self.inode_bitmap_low, self.inode_bitmap_high)
    }

    pub fn inode_table(&self) -> u64 {
        join(self.inode_table_low, self.inode_table_high)
    }

    pub fn free_blocks(&self) -> u64 {
        join_16(self.free_blocks_low, self.free_blocks_high).into()
    }
}
