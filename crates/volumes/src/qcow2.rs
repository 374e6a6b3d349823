//! The header of a qcow2 image.

use std::io::{self, Read};

use zerocopy::byteorder::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub(crate) const MAGIC: [u8; 4] = *b"QFI\xfb";
const HEADER_BYTES: u64 = size_of::<Header>() as u64;
const HAS_DATA_FILE: u64 = 1 << 2;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: U32,
    backing_file_offset: U64,
    _backing_file_size_and_cluster_bits: [u8; 8],
    size: U64,
    encryption_method: U32,
    _tables: [u8; 36],
    /// From version 3 on.
    incompatible_features: U64,
}

impl Header {
    fn names_other_files(&self) -> bool {
        let has_data_file =
            self.version.get() >= 3 && self.incompatible_features.get() & HAS_DATA_FILE != 0;
        self.backing_file_offset.get() != 0 || has_data_file
    }
}

/// Whether the image that starts with these bytes has a backing file or a data file.
pub fn names_other_files(start: &[u8]) -> bool {
    Header::read_from_prefix(start).is_ok_and(|(header, _)| header.names_other_files())
}

/// The size that a guest sees. An image that names other files is refused, since it could name
/// another guest's disk.
pub fn disk_size(image: impl Read) -> io::Result<u64> {
    let mut header = Header::new_zeroed();
    let len = io::copy(&mut image.take(HEADER_BYTES), &mut header.as_mut_bytes())?;
    Err(io::Error::other(if header.magic != MAGIC {
        "it is not a qcow2 image"
    } else if header.names_other_files() {
        "it has a backing file or a data file; flatten it with `qemu-img convert`"
    } else if header.encryption_method.get() != 0 {
        "it is encrypted; make a plain copy with `qemu-img convert`"
    } else if len < HEADER_BYTES {
        "it is cut short"
    } else {
        return Ok(header.size.get());
    }))
}
