//! Reading ext4, and filling a new one, with no root and no mount.
//!
//! It knows the features that `mke2fs -t ext4`, `resize2fs` and Linux give Trestle's own disks, and
//! refuses the rest. No number on a disk is trusted.

mod attributes;
mod checksum;
mod directory;
mod extents;
mod file_system;
mod filler;
mod index;
mod inode;
mod space;
mod superblock;
#[cfg(test)]
mod tests;
mod view;

pub use attributes::Attribute;
pub use directory::Name;
pub use file_system::FileSystem;
pub use filler::{Content, Filler, NewInode};
pub use inode::{FileKind, Inode, Properties, ROOT, Time};
pub use view::View;

use anyhow::{Result, anyhow};
use zerocopy::FromBytes;
use zerocopy::little_endian::{U16, U32};

/// Of the file systems that can be filled.
const BLOCK_LEN: usize = 4096;

/// The record at `offset` in `bytes`.
fn record<T: FromBytes>(bytes: &[u8], offset: usize) -> Result<T> {
    let found = bytes.get(offset..).and_then(|rest| T::read_from_prefix(rest).ok());
    found.map(|(record, _)| record).ok_or_else(|| anyhow!("a record is cut short"))
}

/// ext4 has widened many numbers by putting their upper halves elsewhere.
fn join(low: impl Into<u32>, high: impl Into<u32>) -> u64 {
    u64::from(low.into()) | u64::from(high.into()) << 32
}

fn join_16(low: impl Into<u16>, high: impl Into<u16>) -> u32 {
    u32::from(low.into()) | u32::from(high.into()) << 16
}

#[expect(clippy::cast_possible_truncation, reason = "both halves are kept")]
fn split_16<T: From<u16>>(number: u32) -> (T, T) {
    ((number as u16).into(), ((number >> 16) as u16).into())
}

#[expect(clippy::cast_possible_truncation, reason = "both halves are kept")]
fn split(number: u64) -> (U32, U32) {
    ((number as u32).into(), ((number >> 32) as u32).into())
}

/// For block numbers and counts, which ext4 keeps below 2^48.
fn split_48(number: u64) -> (U32, U16) {
    let (low, high) = split(number);
    (low, split_16(high.get()).0)
}
