//! Extended attributes. They are in what an inode has to spare, and in one block.

use std::mem::offset_of;

use anyhow::{Context, Result, ensure};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::checksum::{Checksum, verify};
use super::inode::RawInode;
use super::space::Space;
use super::{BLOCK_LEN, FileSystem, Inode, record};

const MAGIC: u32 = 0xea02_0000;
const ACCESS_ACL: u8 = 2;
const DEFAULT_ACL: u8 = 3;
/// A name's start is stored as a number.
const PREFIXES: [(u8, &[u8]); 7] = [
    (1, b"user."),
    (ACCESS_ACL, b"system.posix_acl_access"),
    (DEFAULT_ACL, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
    (7, b"system."),
    (0, b""),
];

/// As Linux's system calls have it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attribute {
    pub name: Vec<u8>,
    pub value: Vec<u8>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct BlockHeader {
    magic: U32,
    users: U32,
    blocks: U32,
    hash: U32,
    checksum: U32,
    reserved: [U32; 3],
}

/// The rest of the name follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EntryHeader {
    name_len: u8,
    prefix: u8,
    value_start: U16,
    value_inode: U32,
    value_len: U32,
    hash: U32,
}

pub fn read(files: &FileSystem, inode: &Inode) -> Result<Vec<Attribute>> {
    let mut all = Vec::new();
    if let Some(space) = inode.raw.attribute_space().strip_prefix(&MAGIC.to_le_bytes()) {
        read_entries(space, 0, &mut all)?;
    }
    let number = inode.raw.attribute_block();
    if number != 0 {
        let block = files.block(number)?;
        let header: BlockHeader = record(&block, 0)?;
        ensure!(header.magic == MAGIC, "its attributes are damaged");
        let seed = files.superblock.seed();
        verify(seed.is_none_or(|seed| header.checksum == block_checksum(seed, number, &block)))?;
        read_entries(&block, size_of::<BlockHeader>(), &mut all)?;
    }
    all.sort();
    Ok(all)
}

fn block_checksum(seed: Checksum, number: u64, block: &[u8]) -> u32 {
    let (before, rest) = block.split_at(offset_of!(BlockHeader, checksum));
    seed.and(&number.to_le_bytes()).and(before).and_number(0).and(&rest[size_of::<U32>()..]).0
}

fn read_entries(space: &[u8], mut offset: usize, all: &mut Vec<Attribute>) -> Result<()> {
    let part = |start: usize, len: usize| {
        space.get(start..).and_then(|rest| rest.get(..len)).context("an attribute is damaged")
    };
    while record::<U32>(space, offset)? != 0 {
        let entry: EntryHeader = record(space, offset)?;
        let name = part(offset + size_of::<EntryHeader>(), entry.name_len.into())?;
        let value = part(entry.value_start.get().into(), entry.value_len.get().try_into()?)?;
        let prefix = PREFIXES.iter().find(|(number, _)| *number == entry.prefix);
        let prefix = prefix.filter(|_| entry.value_inode == 0 && !name.contains(&0));
        let value = match entry.prefix {
            ACCESS_ACL | DEFAULT_ACL => convert_acl(value, AclForm::Stored, AclForm::Linux)?,
            _ => value.into(),
        };
        all.push(Attribute {
            name: [prefix.context("an attribute is damaged")?.1, name].concat(),
            value,
        });
        offset += size_of::<EntryHeader>() + name.len().next_multiple_of(4);
    }
    Ok(())
}

/// Puts all that fit into the inode, and the rest into a new block.
pub fn write(all: &[Attribute], inode: &mut RawInode, space: &mut Space) -> Result<()> {
    let mut all: Vec<Stored> = all.iter().map(Stored::new).collect::<Result<_>>()?;
    // Linux stops searching a block at the first that sorts later.
    all.sort_by_key(|it| (it.prefix, it.name.len(), it.name));
    let (magic, spare) = inode.attributes.split_at_mut(size_of::<U32>());
    let mut in_inode = Area::new(spare, 0);
    let rest: Vec<&Stored> = all.iter().filter(|it| in_inode.add(it).is_none()).collect();
    if rest.len() < all.len() {
        magic.copy_from_slice(&MAGIC.to_le_bytes());
    }
    if rest.is_empty() {
        return Ok(());
    }
    let mut block = [0; BLOCK_LEN];
    let mut in_block = Area::new(&mut block, size_of::<BlockHeader>());
    let added = rest.iter().try_for_each(|it| in_block.add(it));
    added.context("its extended attributes take more than the 4 KiB that ext4 has for them")?;
    let mut header = BlockHeader::new_zeroed();
    (header.magic, header.users, header.blocks) = (MAGIC.into(), 1.into(), 1.into());
    block[..size_of::<BlockHeader>()].copy_from_slice(header.as_bytes());
    let seed = space.seed;
    inode.set_attribute_block(space.store_block(|number| {
        header.checksum = block_checksum(seed, number, &block).into();
        block[..size_of::<BlockHeader>()].copy_from_slice(header.as_bytes());
        block
    })?);
    Ok(())
}

struct Stored<'a> {
    prefix: u8,
    name: &'a [u8],
    value: Vec<u8>,
}

impl<'a> Stored<'a> {
    fn new(attribute: &'a Attribute) -> Result<Self> {
        let split = |(number, prefix)| Some((number, attribute.name.strip_prefix(prefix)?));
        let (prefix, name) = PREFIXES.into_iter().find_map(split).expect("the last is empty");
        let value = match prefix {
            ACCESS_ACL | DEFAULT_ACL => {
                convert_acl(&attribute.value, AclForm::Linux, AclForm::Stored)?
            }
            _ => attribute.value.clone(),
        };
        Ok(Self { prefix, name, value })
    }
}

/// Entries grow up from its start, and values down from its end.
struct Area<'a> {
    bytes: &'a mut [u8],
    free: std::ops::Range<usize>,
}

impl<'a> Area<'a> {
    fn new(bytes: &'a mut [u8], start: usize) -> Self {
        Self { free: start..bytes.len(), bytes }
    }

    /// None if there is no room.
    fn add(&mut self, Stored { prefix, name, value }: &Stored) -> Option<()> {
        let end = self.free.start + size_of::<EntryHeader>() + name.len().next_multiple_of(4);
        let value_start = self.free.end.checked_sub(value.len().next_multiple_of(4));
        // A word of zeroes ends the entries.
        let value_start = value_start.filter(|start| *start >= end + size_of::<U32>())?;
        self.bytes[value_start..][..value.len()].copy_from_slice(value);
        let words = self.bytes[value_start..self.free.end].as_chunks().0.iter();
        let hash = name.iter().fold(0u32, |hash, byte| hash.rotate_left(5) ^ u32::from(*byte));
        let hash = words.fold(hash, |hash, word| hash.rotate_left(16) ^ u32::from_le_bytes(*word));
        let header = EntryHeader {
            name_len: name.len().try_into().ok()?,
            prefix: *prefix,
            value_start: u16::try_from(value_start).ok()?.into(),
            value_inode: U32::ZERO,
            value_len: u32::try_from(value.len()).ok()?.into(),
            hash: hash.into(),
        };
        let entry = [header.as_bytes(), name].concat();
        self.bytes[self.free.start..][..entry.len()].copy_from_slice(&entry);
        self.free = end..value_start;
        Some(())
    }
}

/// Each has the value of its version. Only Linux's has an id in the entries that name nobody.
#[derive(Clone, Copy, PartialEq)]
enum AclForm {
    Stored = 1,
    Linux = 2,
}

fn convert_acl(acl: &[u8], from: AclForm, to: AclForm) -> Result<Vec<u8>> {
    const NAMED_USER: u16 = 2;
    const NAMED_GROUP: u16 = 8;
    let (words, rest) = acl.as_chunks::<4>();
    let mut words = words.iter();
    let is_known = rest.is_empty() && words.next() == Some(&(from as u32).to_le_bytes());
    ensure!(is_known, "an ACL is damaged");
    let mut converted = (to as u32).to_le_bytes().to_vec();
    while let Some(entry) = words.next() {
        let is_named = matches!(u16::from_le_bytes([entry[0], entry[1]]), NAMED_USER | NAMED_GROUP);
        let id = if is_named || from == AclForm::Linux { words.next() } else { Some(&[0xff; 4]) };
        let id = id.context("an ACL is damaged")?;
        converted.extend(entry);
        if is_named || to == AclForm::Linux {
            converted.extend(id);
        }
    }
    Ok(converted)
}
