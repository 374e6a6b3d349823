//! The blocks that hold a folder's names.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::checksum::{Checksum, verify};
use super::{BLOCK_LEN, FileKind, record};

/// The kind of the entry that ends a block, and has its checksum in place of a name.
const CHECKSUM_KIND: u8 = 0xde;
const CHECKSUM_ENTRY_LEN: usize = size_of::<EntryHeader>() + size_of::<U32>();
/// For names, in one block.
pub const ROOM: usize = BLOCK_LEN - CHECKSUM_ENTRY_LEN;

/// The name follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EntryHeader {
    inode: U32,
    /// To the next entry.
    len: U16,
    name_len: u8,
    kind: u8,
}

/// An entry of a new folder.
pub struct Name {
    pub name: OsString,
    pub inode: u32,
    pub kind: FileKind,
}

impl Name {
    pub(super) fn stored_len(&self) -> usize {
        size_of::<EntryHeader>() + self.name.len().next_multiple_of(4)
    }
}

/// Adds a block's names, but for `.` and `..`. An index's blocks look like ones that have none.
pub fn read(block: &[u8], seed: Option<Checksum>, names: &mut Vec<(OsString, u32)>) -> Result<()> {
    let mut offset = 0;
    while offset < block.len() {
        let header: EntryHeader = record(block, offset)?;
        let end = offset + usize::from(header.len.get());
        let body = block.get(offset + size_of::<EntryHeader>()..end);
        let name = body.and_then(|body| body.get(..header.name_len.into()));
        let name = name.context("one of its entries is damaged")?;
        if header.inode != 0 && name != b"." && name != b".." {
            let is_one_name = !name.is_empty() && !name.contains(&b'/') && !name.contains(&0);
            ensure!(is_one_name, "one of its names is damaged");
            names.push((OsStr::from_bytes(name).into(), header.inode.get()));
        } else if let Some(seed) = seed.filter(|_| header.kind == CHECKSUM_KIND) {
            let stored: U32 = record(block, offset + size_of::<EntryHeader>())?;
            verify(stored == seed.and(&block[..offset]).0)?;
        }
        offset = end;
    }
    Ok(())
}

/// A whole block of names, which must fit in [`ROOM`].
pub fn leaf(names: &[&Name], seed: Checksum) -> Result<Vec<u8>> {
    let mut block = entries(names, ROOM)?;
    block.resize(ROOM, 0);
    let checksum = seed.and(&block).0;
    block.extend(unused_entry(CHECKSUM_ENTRY_LEN, CHECKSUM_KIND)?);
    block.extend(checksum.to_le_bytes());
    Ok(block)
}

/// The last claims all that is left of `room`.
pub fn entries(names: &[&Name], room: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(BLOCK_LEN);
    for (count, name) in (1..).zip(names) {
        let len = if count == names.len() { room - bytes.len() } else { name.stored_len() };
        let header = EntryHeader {
            inode: name.inode.into(),
            len: u16::try_from(len)?.into(),
            name_len: name.name.len().try_into().context("one of its names is too long")?,
            kind: stored_kind(name.kind),
        };
        bytes.extend_from_slice(header.as_bytes());
        bytes.extend_from_slice(name.name.as_bytes());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

pub fn unused_entry(len: usize, kind: u8) -> Result<Vec<u8>> {
    let len = u16::try_from(len)?.into();
    Ok(EntryHeader { inode: U32::ZERO, len, name_len: 0, kind }.as_bytes().into())
}

fn stored_kind(kind: FileKind) -> u8 {
    match kind {
        FileKind::File => 1,
        FileKind::Folder => 2,
        FileKind::CharacterDevice => 3,
        FileKind::BlockDevice => 4,
        FileKind::Fifo => 5,
        FileKind::Socket => 6,
        FileKind::Link => 7,
    }
}
