//! Checks the virtio-scsi framing of a command from the guest, and writes its response.

use std::ops::Range;

use virtio_bindings::virtio_scsi::{
    VIRTIO_SCSI_S_BAD_TARGET, VIRTIO_SCSI_S_FAILURE, VIRTIO_SCSI_S_OK, VIRTIO_SCSI_S_OVERRUN,
};

use super::addresses_the_disk;
use super::command::{self, Action};
use super::sense::Sense;
use crate::block::Image;
use crate::block::protocol::{Direction, Failure, Operation, Protocol, Transfer};
use crate::buffers::Buffers;
use crate::ring::{Chain, Lengths};

pub const CDB_LEN: u8 = 32;
pub const SENSE_LEN: u8 = 96;
const CDB_OFFSET: usize = 19;
const HEADER_LEN: usize = CDB_OFFSET + CDB_LEN as usize;
const SENSE_OFFSET: usize = 12;
const RESPONSE_LEN: usize = SENSE_OFFSET + SENSE_LEN as usize;

const STATUS_GOOD: u8 = 0;
const STATUS_CHECK_CONDITION: u8 = 2;

#[derive(Clone, Copy)]
enum Refusal {
    /// The command did not reach the disk. This is virtio's response code.
    Transport(u32),
    Disk(Sense),
}

pub struct ScsiRequest {
    /// Where the response goes in the chain. It may lack room for sense data.
    response: Range<usize>,
    /// The room for data in both directions.
    data_len: usize,
    direction: Direction,
    /// How many bytes of data move if the operation succeeds.
    verdict: Result<usize, Refusal>,
}

impl Protocol for ScsiRequest {
    fn parse(
        chain: &Chain,
        buffers: &mut Buffers,
        image: &Image,
    ) -> Option<(Self, Option<Operation>)> {
        let lengths @ Lengths { readable, writable } = chain.salvage(buffers);
        if writable < SENSE_OFFSET {
            return None;
        }
        let decoded = decode(buffers, lengths, image);
        let request = Self {
            response: readable..readable + writable.min(RESPONSE_LEN),
            data_len: readable.saturating_sub(HEADER_LEN) + writable.saturating_sub(RESPONSE_LEN),
            direction: if writable > RESPONSE_LEN { Direction::Read } else { Direction::Write },
            verdict: decoded.as_ref().map(|&(len, _)| len).map_err(|&refusal| refusal),
        };
        Some((request, decoded.ok().and_then(|(_, operation)| operation)))
    }

    fn report(self, buffers: &Buffers, outcome: Result<(), Failure>) -> usize {
        let verdict = match (outcome, self.direction) {
            (Ok(()), _) => self.verdict,
            (Err(_), Direction::Read) => Err(Refusal::Disk(Sense::READ_ERROR)),
            (Err(_), Direction::Write) => Err(Refusal::Disk(Sense::WRITE_ERROR)),
        };
        let (code, status, sense): (_, _, &[u8]) = match verdict {
            Ok(_) => (VIRTIO_SCSI_S_OK, STATUS_GOOD, &[]),
            Err(Refusal::Transport(code)) => (code, STATUS_GOOD, &[]),
            Err(Refusal::Disk(sense)) => (VIRTIO_SCSI_S_OK, STATUS_CHECK_CONDITION, &sense.data()),
        };
        let moved = verdict.unwrap_or(0);
        let word = |len| u32::try_from(len).unwrap_or(u32::MAX).to_le_bytes();
        let (sense_len, residual, qualifier) =
            (word(sense.len()), word(self.data_len - moved), [0; 2]);
        let fields: [&[u8]; 5] =
            [&sense_len, &residual, &qualifier, &[status, code.to_le_bytes()[0]], sense];

        let mut response = [0; RESPONSE_LEN];
        response.iter_mut().zip(fields.into_iter().flatten()).for_each(|(to, from)| *to = *from);
        buffers.write(self.response.start, &response[..self.response.len()]);
        self.response.len() + if self.direction == Direction::Read { moved } else { 0 }
    }
}

/// The chain is the header, the data for the disk, the response, and the data for the guest.
fn decode(
    buffers: &Buffers,
    Lengths { readable, writable }: Lengths,
    image: &Image,
) -> Result<(usize, Option<Operation>), Refusal> {
    let from_guest = HEADER_LEN..readable;
    let to_guest = readable + RESPONSE_LEN..readable + writable;
    let is_two_way = !from_guest.is_empty() && !to_guest.is_empty();
    if readable < HEADER_LEN || writable < RESPONSE_LEN || is_two_way {
        return Err(Refusal::Transport(VIRTIO_SCSI_S_FAILURE));
    }
    if !addresses_the_disk(buffers.read(0)) {
        return Err(Refusal::Transport(VIRTIO_SCSI_S_BAD_TARGET));
    }
    let start_of = |room: Range<usize>, len: u64| match usize::try_from(len) {
        Ok(len) if len <= room.len() => Ok(room.start..room.start + len),
        _ => Err(Refusal::Transport(VIRTIO_SCSI_S_OVERRUN)),
    };
    Ok(match command::decode(&buffers.read(CDB_OFFSET), image).map_err(Refusal::Disk)? {
        Action::Reply(bytes) => {
            buffers.write(start_of(to_guest, bytes.len() as u64)?.start, &bytes);
            (bytes.len(), None)
        }
        Action::Transfer { direction, disk, durable } => {
            let room = if direction == Direction::Read { to_guest } else { from_guest };
            let data = start_of(room, disk.end - disk.start)?;
            (data.len(), Some(Operation::Transfer(Transfer { direction, data, disk, durable })))
        }
        Action::Unmap { list_len } => {
            let list = buffers.to_vec(start_of(from_guest, list_len)?);
            let disk = command::unmap_range(&list, image).map_err(Refusal::Disk)?;
            (list.len(), Some(Operation::Erase { disk, unmap: true }))
        }
        Action::Flush => (0, Some(Operation::Flush)),
    })
}
