//! Checks a virtio-blk request from the guest, and writes its status byte.

use std::ops::Range;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN,
    VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};
use vm_memory::{Bytes, GuestAddress};

use super::MAX_ERASE_SECTORS;
use crate::block::protocol::{Direction, Failure, Operation, Protocol, Transfer};
use crate::block::{Image, SECTOR, Serial};
use crate::buffers::Buffers;
use crate::ring::{Chain, Lengths};

const HEADER_LEN: usize = 16;
const HEADER_SECTOR_OFFSET: usize = 8;
const ERASE_SEGMENT_LEN: usize = 16;
const ERASE_COUNT_OFFSET: usize = 8;
const ERASE_FLAGS_OFFSET: usize = 12;

const STATUS_OK: u8 = 0;
const STATUS_IO_ERROR: u8 = 1;
const STATUS_UNSUPPORTED: u8 = 2;

pub struct BlockRequest {
    status: Option<GuestAddress>,
    /// How many bytes of data the guest gets if the request succeeds.
    reply_len: usize,
    refusal: Option<Failure>,
}

impl Protocol for BlockRequest {
    fn parse(
        chain: &Chain,
        buffers: &mut Buffers,
        image: &Image,
    ) -> Option<(Self, Option<Operation>)> {
        let mut request = Self { status: chain.last_byte, reply_len: 0, refusal: None };
        let lengths = chain.lengths.ok_or(Failure::Io);
        let operation = lengths.and_then(|lengths| request.decode(buffers, lengths, image));
        request.refusal = operation.as_ref().err().copied();
        Some((request, operation.ok().flatten()))
    }

    fn report(self, buffers: &Buffers, outcome: Result<(), Failure>) -> usize {
        let (status, len) = match self.refusal.or(outcome.err()) {
            None => (STATUS_OK, self.reply_len),
            Some(Failure::Io) => (STATUS_IO_ERROR, 0),
            Some(Failure::Unsupported) => (STATUS_UNSUPPORTED, 0),
        };
        let byte = self.status.and_then(|at| crate::contiguous::find(buffers.memory(), at, 1));
        len + usize::from(byte.is_some_and(|byte| byte.write_obj(status, 0).is_ok()))
    }
}

impl BlockRequest {
    /// Descriptor boundaries mean nothing: the header is the first bytes and the status the last.
    fn decode(
        &mut self,
        chain: &Buffers,
        lengths: Lengths,
        image: &Image,
    ) -> Result<Option<Operation>, Failure> {
        if lengths.readable < HEADER_LEN || lengths.writable == 0 {
            return Err(Failure::Io);
        }
        let from_guest = HEADER_LEN..lengths.readable;
        let to_guest = lengths.readable..lengths.readable + lengths.writable - 1;
        let transfer = |direction, data: Range<usize>| {
            let sector = u64::from_le_bytes(chain.read(HEADER_SECTOR_OFFSET));
            let disk = disk_range(image, sector, data.len() as u64)?;
            Ok(Some(Operation::Transfer(Transfer { direction, data, disk, durable: false })))
        };
        match u32::from_le_bytes(chain.read(0)) {
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES
                if image.read_only =>
            {
                Err(Failure::Io)
            }
            VIRTIO_BLK_T_IN if from_guest.is_empty() => {
                self.reply_len = to_guest.len();
                transfer(Direction::Read, to_guest)
            }
            VIRTIO_BLK_T_OUT if to_guest.is_empty() => transfer(Direction::Write, from_guest),
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => Err(Failure::Io),
            VIRTIO_BLK_T_FLUSH => Ok(Some(Operation::Flush)),
            VIRTIO_BLK_T_GET_ID => {
                self.reply_len = image.serial.write_to(chain, to_guest);
                Ok(None)
            }
            kind @ (VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES) => {
                erase(chain, from_guest.len(), kind == VIRTIO_BLK_T_DISCARD, image).map(Some)
            }
            _ => Err(Failure::Unsupported),
        }
    }
}

/// For a relay, in place of its backend. Returns how many bytes the guest got.
pub fn answer_if_get_id(chain: &Buffers, lengths: Lengths, serial: &Serial) -> Option<usize> {
    let is_whole = lengths.readable >= HEADER_LEN && lengths.writable > 0;
    (is_whole && u32::from_le_bytes(chain.read(0)) == VIRTIO_BLK_T_GET_ID).then(|| {
        let status = lengths.readable + lengths.writable - 1;
        chain.write(status, &[STATUS_OK]);
        serial.write_to(chain, lengths.readable..status) + 1
    })
}

fn erase(chain: &Buffers, len: usize, discard: bool, image: &Image) -> Result<Operation, Failure> {
    // The config space allows one segment.
    if len != ERASE_SEGMENT_LEN {
        return Err(Failure::Io);
    }
    let sector = u64::from_le_bytes(chain.read(HEADER_LEN));
    let count = u32::from_le_bytes(chain.read(HEADER_LEN + ERASE_COUNT_OFFSET));
    let unmap = match u32::from_le_bytes(chain.read(HEADER_LEN + ERASE_FLAGS_OFFSET)) {
        0 => discard,
        VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP if !discard => true,
        _ => return Err(Failure::Unsupported),
    };
    if count > MAX_ERASE_SECTORS {
        return Err(Failure::Io);
    }
    let disk = disk_range(image, sector, u64::from(count) * u64::from(SECTOR))?;
    Ok(Operation::Erase { disk, unmap })
}

fn disk_range(image: &Image, sector: u64, len: u64) -> Result<Range<u64>, Failure> {
    let start = sector.checked_mul(SECTOR.into()).ok_or(Failure::Io)?;
    image.range(start, len).ok_or(Failure::Io)
}
