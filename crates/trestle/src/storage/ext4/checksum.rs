//! The checksums of `metadata_csum`.

use anyhow::{Result, ensure};

/// A CRC-32C so far. Each checksum goes on from the file system's own, or from an inode's.
#[derive(Clone, Copy)]
pub struct Checksum(pub u32);

impl Checksum {
    pub const START: Self = Self(!0);

    pub fn and(self, bytes: &[u8]) -> Self {
        Self(!crc32c::crc32c_append(!self.0, bytes))
    }

    pub fn and_number(self, number: u32) -> Self {
        self.and(&number.to_le_bytes())
    }
}

pub fn verify(is_right: bool) -> Result<()> {
    ensure!(is_right, "a checksum is wrong");
    Ok(())
}
