//! The header of a qcow2 image.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::byteorder::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const MAGIC: [u8; 4] = *b"QFI\xfb";
const HAS_DATA_FILE: u64 = 1 << 2;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: U32,
    backing_file_offset: U64,
    _backing_file_size_and_cluster_bits: [u8; 8],
    size: U64,
    _tables: [u8; 40],
    /// From version 3 on.
    incompatible_features: U64,
}

pub fn has_magic(image: &File) -> bool {
    let mut magic = [0; 4];
    image.read_exact_at(&mut magic, 0).is_ok() && magic == MAGIC
}

/// The size that a guest sees. An image that names other files is refused, since it could name
/// another guest's disk.
pub fn disk_size(image: &File) -> io::Result<u64> {
    let mut header = Header::new_zeroed();
    let len = image.read_at(header.as_mut_bytes(), 0)?;
    let has_data_file =
        header.version.get() >= 3 && header.incompatible_features.get() & HAS_DATA_FILE != 0;
    Err(io::Error::other(if header.magic != MAGIC {
        "it is not a qcow2 image"
    } else if header.backing_file_offset.get() != 0 || has_data_file {
        "it has a backing file or a data file; flatten it with `qemu-img convert`"
    } else if len < size_of::<Header>() {
        "it is cut short"
    } else {
        return Ok(header.size.get());
    }))
}
