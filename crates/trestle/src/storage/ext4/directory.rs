//! The blocks that hold a folder's names.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::checksum::{Checksum, verify};
use super::record;

/// The kind of the entry that ends a block, and has its checksum in place of a name.
pub const CHECKSUM_KIND: u8 = 0xde;

/// The name follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EntryHeader {
    pub inode: U32,
    /// To the next entry.
    pub len: U16,
    pub name_len: u8,
    pub kind: u8,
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
