//! Inodes: all that is known of a file but its names and its data.

use std::mem::offset_of;

use anyhow::{Context, Result, ensure};
use zerocopy::little_endian::{I32, U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::checksum::{Checksum, verify};
use super::{join, join_16, record, split, split_16, split_48};

pub const INODE_LEN: u64 = size_of::<RawInode>() as u64;
pub const ROOT: u32 = 2;
pub const HAS_EXTENTS: u32 = 0x8_0000;
pub const HAS_INDEX: u32 = 0x1000;
/// The first inodes ended here. Each says how much more it has.
const BASE_LEN: usize = offset_of!(RawInode, extra_len);
const KIND_MASK: u16 = 0o170_000;
const SECTOR: u64 = 512;

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RawInode {
    mode: U16,
    user_low: U16,
    len_low: U32,
    accessed: I32,
    changed: I32,
    modified: I32,
    _deleted: U32,
    group_low: U16,
    pub links: U16,
    sectors_low: U32,
    pub flags: U32,
    _version: U32,
    /// The root of an extent tree, a short link's target, or a device's number.
    pub map: [u8; 60],
    generation: U32,
    attribute_block_low: U32,
    len_high: U32,
    _fragment: U32,
    sectors_high: U16,
    attribute_block_high: U16,
    user_high: U16,
    group_high: U16,
    checksum_low: U16,
    _reserved: U16,
    extra_len: U16,
    checksum_high: U16,
    changed_extra: U32,
    modified_extra: U32,
    accessed_extra: U32,
    created: I32,
    created_extra: U32,
    _version_and_project: [U32; 2],
    pub attributes: [u8; 96],
}

/// Each has the value of its bits in a mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum FileKind {
    Fifo = 0o010_000,
    CharacterDevice = 0o020_000,
    Folder = 0o040_000,
    BlockDevice = 0o060_000,
    File = 0o100_000,
    Link = 0o120_000,
    Socket = 0o140_000,
}

impl FileKind {
    pub fn of_mode(mode: u32) -> Option<Self> {
        use FileKind::*;
        let all = [File, Folder, Link, Fifo, CharacterDevice, BlockDevice, Socket];
        all.into_iter().find(|kind| *kind as u32 == mode & u32::from(KIND_MASK))
    }

    pub fn is_device(self) -> bool {
        matches!(self, Self::CharacterDevice | Self::BlockDevice)
    }
}

/// Since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

/// What a copy of a file keeps, beside its kind, its content and its attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Properties {
    pub permissions: u16,
    pub user: u32,
    pub group: u32,
    pub modified: Time,
    /// A device's major and minor numbers.
    pub device: (u32, u32),
}

#[derive(Clone)]
pub struct Inode {
    pub kind: FileKind,
    pub len: u64,
    /// In bytes.
    pub allocated: u64,
    pub number: u32,
    pub(super) raw: RawInode,
    pub(super) seed: Option<Checksum>,
}

impl Inode {
    pub(super) fn parse(number: u32, raw: RawInode, seed: Option<Checksum>) -> Result<Self> {
        let seed = seed.map(|seed| raw.seed(seed, number));
        verify(seed.is_none_or(|seed| raw.clone().sealed(seed).as_bytes() == raw.as_bytes()))?;
        ensure!(raw.links != 0, "it was deleted");
        ensure!(raw.end() <= size_of::<RawInode>(), "it is too long");
        let kind = FileKind::of_mode(raw.mode.get().into()).context("it is of no known kind")?;
        let len = join(raw.len_low, raw.len_high);
        let allocated = join(raw.sectors_low, raw.sectors_high.get()) * SECTOR;
        Ok(Self { kind, len, allocated, number, raw, seed })
    }

    pub fn has_other_names(&self) -> bool {
        self.kind != FileKind::Folder && self.raw.links.get() > 1
    }

    pub fn properties(&self) -> Result<Properties> {
        let raw = &self.raw;
        let has_extra = raw.end() >= offset_of!(RawInode, accessed_extra);
        let extra = if has_extra { raw.modified_extra.get() } else { 0 };
        let seconds = i64::from(raw.modified.get()) + (i64::from(extra & 3) << 32);
        ensure!(extra >> 2 < 1_000_000_000, "its time is damaged");
        let device = match record::<[U32; 2]>(&raw.map, 0)?.map(U32::get) {
            _ if !self.kind.is_device() => (0, 0),
            [0, wide] => (wide >> 8 & 0xfff, wide & 0xff | wide >> 12 & 0xf_ff00),
            [narrow, _] => (narrow >> 8 & 0xff, narrow & 0xff),
        };
        Ok(Properties {
            permissions: raw.mode.get() & !KIND_MASK,
            user: join_16(raw.user_low, raw.user_high),
            group: join_16(raw.group_low, raw.group_high),
            modified: Time { seconds, nanoseconds: extra >> 2 },
            device,
        })
    }
}

impl RawInode {
    /// All of its times are the same. Like Linux, it takes the nearest time that ext4 has.
    pub fn new(kind: FileKind, properties: &Properties) -> Result<Self> {
        let mut raw = Self::new_zeroed();
        raw.extra_len = u16::try_from(offset_of!(Self, attributes) - BASE_LEN)?.into();
        raw.mode = (kind as u16 | properties.permissions).into();
        (raw.user_low, raw.user_high) = split_16(properties.user);
        (raw.group_low, raw.group_high) = split_16(properties.group);
        let seconds = properties.modified.seconds.clamp(-(1 << 31), (1 << 34) - (1 << 31) - 1);
        let era = (seconds + (1 << 31)) >> 32;
        let time = I32::new((seconds - (era << 32)).try_into()?);
        let extra = U32::new(properties.modified.nanoseconds << 2 | u32::try_from(era)?);
        [raw.accessed, raw.changed, raw.modified, raw.created] = [time; 4];
        [raw.accessed_extra, raw.changed_extra, raw.modified_extra, raw.created_extra] = [extra; 4];
        if kind.is_device() {
            let numbers = match properties.device {
                (major @ ..256, minor @ ..256) => [major << 8 | minor, 0],
                (major, minor) => [0, minor & 0xff | major << 8 | (minor & !0xff) << 12],
            };
            raw.map[..8].copy_from_slice(numbers.map(U32::new).as_bytes());
        }
        Ok(raw)
    }

    pub fn set_lens(&mut self, len: u64, allocated: u64) {
        (self.len_low, self.len_high) = split(len);
        (self.sectors_low, self.sectors_high) = split_48(allocated / SECTOR);
    }

    pub fn set_attribute_block(&mut self, number: u64) {
        (self.attribute_block_low, self.attribute_block_high) = split_48(number);
    }

    fn end(&self) -> usize {
        BASE_LEN + usize::from(self.extra_len.get())
    }

    pub fn attribute_space(&self) -> &[u8] {
        &self.as_bytes()[self.end()..]
    }

    pub fn attribute_block(&self) -> u64 {
        join(self.attribute_block_low, self.attribute_block_high.get())
    }

    /// What the checksums of this inode and of its blocks go on from.
    pub fn seed(&self, of_file_system: Checksum, number: u32) -> Checksum {
        of_file_system.and_number(number).and_number(self.generation.get())
    }

    /// With the right checksum.
    pub fn sealed(mut self, seed: Checksum) -> Self {
        let has_high = self.end() >= offset_of!(Self, changed_extra);
        let set = |raw: &mut Self, checksum| {
            let (low, high) = split_16(checksum);
            raw.checksum_low = low;
            if has_high {
                raw.checksum_high = high;
            }
        };
        set(&mut self, 0);
        let checksum = seed.and(self.as_bytes()).0;
        set(&mut self, checksum);
        self
    }
}
