//! A disk's serial number.

use std::ops::Range;
use std::str::FromStr;

use virtio_bindings::virtio_blk::VIRTIO_BLK_ID_BYTES;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::buffers::Buffers;

const MAX_LEN: usize = VIRTIO_BLK_ID_BYTES as usize;

/// Padded with zeroes, as virtio-blk gives it. The default is empty.
#[derive(Clone, Copy, Default, PartialEq, Eq, IntoBytes, FromBytes, Immutable)]
#[repr(transparent)]
pub struct Serial([u8; MAX_LEN]);

impl FromStr for Serial {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // SCSI allows only printable ASCII.
        if text.len() > MAX_LEN || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!("a serial number has at most {MAX_LEN} printable ASCII letters"));
        }
        Ok(Self(std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))))
    }
}

impl Serial {
    pub(crate) fn unpadded(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    /// Writes as much as fits in `room` of a request, and returns how much that is.
    pub(crate) fn write_to(&self, request: &Buffers, room: Range<usize>) -> usize {
        let len = room.len().min(MAX_LEN);
        request.write(room.start, &self.0[..len]);
        len
    }
}
