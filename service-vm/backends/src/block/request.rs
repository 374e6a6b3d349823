//! Turns a chain from the guest into a checked request.

use std::ops::Range;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN,
    VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};

use super::{Image, MAX_ERASE_SECTORS, SECTOR};
use crate::buffers::Buffers;
use crate::ring::Lengths;

const HEADER_LEN: usize = 16;
const HEADER_SECTOR_OFFSET: usize = 8;
const ERASE_SEGMENT_LEN: usize = 16;
const ERASE_COUNT_OFFSET: usize = 8;
const ERASE_FLAGS_OFFSET: usize = 12;

/// The values of the status byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Ok = 0,
    IoError = 1,
    Unsupported = 2,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// `data` counts bytes of the chain, and `disk` bytes of the image.
pub enum Request {
    Transfer { direction: Direction, data: Range<usize>, disk: Range<u64> },
    Flush,
    GetId { data: Range<usize> },
    Erase { disk: Range<u64>, unmap: bool },
}

impl Request {
    /// Descriptor boundaries mean nothing: the header is the first bytes and the status the last.
    pub fn parse(chain: &Buffers, lengths: Lengths, image: &Image) -> Result<Self, Status> {
        if lengths.readable < HEADER_LEN || lengths.writable == 0 {
            return Err(Status::IoError);
        }
        let from_guest = HEADER_LEN..lengths.readable;
        let to_guest = lengths.readable..lengths.readable + lengths.writable - 1;
        let transfer = |direction, data: Range<usize>| {
            let sector = u64::from_le_bytes(chain.read(HEADER_SECTOR_OFFSET));
            let disk = disk_range(image, sector, data.len() as u64)?;
            Ok(Self::Transfer { direction, data, disk })
        };
        match u32::from_le_bytes(chain.read(0)) {
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES
                if image.read_only =>
            {
                Err(Status::IoError)
            }
            VIRTIO_BLK_T_IN if from_guest.is_empty() => transfer(Direction::Read, to_guest),
            VIRTIO_BLK_T_OUT if to_guest.is_empty() => transfer(Direction::Write, from_guest),
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => Err(Status::IoError),
            VIRTIO_BLK_T_FLUSH => Ok(Self::Flush),
            VIRTIO_BLK_T_GET_ID => Ok(Self::GetId { data: to_guest }),
            kind @ (VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES) => {
                erase(chain, from_guest.len(), kind == VIRTIO_BLK_T_DISCARD, image)
            }
            _ => Err(Status::Unsupported),
        }
    }
}

fn erase(chain: &Buffers, len: usize, discard: bool, image: &Image) -> Result<Request, Status> {
    // The config space allows one segment.
    if len != ERASE_SEGMENT_LEN {
        return Err(Status::IoError);
    }
    let sector = u64::from_le_bytes(chain.read(HEADER_LEN));
    let count = u32::from_le_bytes(chain.read(HEADER_LEN + ERASE_COUNT_OFFSET));
    let unmap = match u32::from_le_bytes(chain.read(HEADER_LEN + ERASE_FLAGS_OFFSET)) {
        0 => discard,
        VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP if !discard => true,
        _ => return Err(Status::Unsupported),
    };
    if count > MAX_ERASE_SECTORS {
        return Err(Status::IoError);
    }
    let disk = disk_range(image, sector, u64::from(count) * u64::from(SECTOR))?;
    Ok(Request::Erase { disk, unmap })
}

fn disk_range(image: &Image, sector: u64, len: u64) -> Result<Range<u64>, Status> {
    let start = sector.checked_mul(SECTOR.into()).ok_or(Status::IoError)?;
    let end = start.checked_add(len).ok_or(Status::IoError)?;
    let is_aligned = (start | len).is_multiple_of(image.block_size.into());
    (is_aligned && end <= image.len).then_some(start..end).ok_or(Status::IoError)
}
