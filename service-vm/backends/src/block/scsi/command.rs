//! Checks a command descriptor block (CDB) from the guest, as SPC-3 and SBC-3 define it.

use std::ops::Range;

use super::sense::Sense;
use super::{inquiry, mode};
use crate::block::Image;
use crate::block::erasure::MAX_ERASE_BYTES;
use crate::block::protocol::Direction;

const TEST_UNIT_READY: u8 = 0x00;
const REQUEST_SENSE: u8 = 0x03;
const READ_6: u8 = 0x08;
const WRITE_6: u8 = 0x0a;
const INQUIRY: u8 = 0x12;
const MODE_SENSE_6: u8 = 0x1a;
const START_STOP_UNIT: u8 = 0x1b;
const READ_CAPACITY_10: u8 = 0x25;
const READ_10: u8 = 0x28;
const WRITE_10: u8 = 0x2a;
const SYNCHRONIZE_CACHE_10: u8 = 0x35;
const UNMAP: u8 = 0x42;
const MODE_SENSE_10: u8 = 0x5a;
const READ_16: u8 = 0x88;
const WRITE_16: u8 = 0x8a;
const SYNCHRONIZE_CACHE_16: u8 = 0x91;
const SERVICE_ACTION_IN_16: u8 = 0x9e;
const REPORT_LUNS: u8 = 0xa0;
const READ_12: u8 = 0xa8;
const WRITE_12: u8 = 0xaa;

// In a CDB's second byte.
const SERVICE_ACTION: u8 = 0x1f;
const READ_CAPACITY_16: u8 = 0x10;
const DESCRIPTOR_SENSE: u8 = 0x01;
const VITAL_PRODUCT_DATA: u8 = 0x01;
const FORCE_UNIT_ACCESS: u8 = 0x08;
const ANCHOR: u8 = 0x01;
const PROTECTION: u8 = 0xe0;

/// No command here is longer.
type Cdb = [u8; 16];

pub enum Action {
    Reply(Vec<u8>),
    Transfer {
        direction: Direction,
        disk: Range<u64>,
        durable: bool,
    },
    Flush,
    /// The sectors are in a list of this length, for [`unmap_range`].
    Unmap {
        list_len: u64,
    },
}

pub fn decode(cdb: &Cdb, image: &Image) -> Result<Action, Sense> {
    let &[opcode, flags, page, subpage, ..] = cdb;
    // A reply is cut to the command's allocation length, which is at `limit`.
    let reply = |mut bytes: Vec<u8>, limit: Range<usize>| {
        bytes.truncate(number(&cdb[limit]).try_into().unwrap_or(usize::MAX));
        Ok(Action::Reply(bytes))
    };
    match opcode {
        READ_6 | READ_10 | READ_12 | READ_16 => transfer(cdb, Direction::Read, image),
        WRITE_6 | WRITE_10 | WRITE_12 | WRITE_16 => transfer(cdb, Direction::Write, image),
        SYNCHRONIZE_CACHE_10 | SYNCHRONIZE_CACHE_16 => {
            disk_range(cdb, image).map(|_| Action::Flush)
        }
        UNMAP if image.read_only => Err(Sense::WRITE_PROTECTED),
        UNMAP if flags & ANCHOR == 0 => Ok(Action::Unmap { list_len: number(&cdb[7..9]) }),
        TEST_UNIT_READY => Ok(Action::Reply(Vec::new())),
        // There is no motor, but a disk that stops writes its cache out.
        START_STOP_UNIT => Ok(Action::Flush),
        // Sense data goes with each response, so none is ever left to fetch.
        REQUEST_SENSE if flags & DESCRIPTOR_SENSE == 0 => reply(Sense::NONE.data().into(), 4..5),
        INQUIRY if flags & VITAL_PRODUCT_DATA != 0 => reply(inquiry::page(page, image)?, 3..5),
        INQUIRY if page == 0 => reply(inquiry::standard(), 3..5),
        MODE_SENSE_6 => reply(mode::sense_6(page, subpage, image)?, 4..5),
        MODE_SENSE_10 => reply(mode::sense_10(page, subpage, image)?, 7..9),
        READ_CAPACITY_10 => Ok(Action::Reply(capacity_10(image))),
        SERVICE_ACTION_IN_16 if flags & SERVICE_ACTION == READ_CAPACITY_16 => {
            reply(capacity_16(image), 10..14)
        }
        REPORT_LUNS => reply(luns(page)?, 6..10),
        REQUEST_SENSE | INQUIRY | UNMAP | SERVICE_ACTION_IN_16 => Err(Sense::INVALID_FIELD),
        _ => Err(Sense::INVALID_OPCODE),
    }
}

fn number(big_endian: &[u8]) -> u64 {
    big_endian.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn transfer(cdb: &Cdb, direction: Direction, image: &Image) -> Result<Action, Sense> {
    let flags = if matches!(cdb[0], READ_6 | WRITE_6) { 0 } else { cdb[1] };
    if flags & PROTECTION != 0 {
        return Err(Sense::INVALID_FIELD);
    }
    if direction == Direction::Write && image.read_only {
        return Err(Sense::WRITE_PROTECTED);
    }
    let durable = flags & FORCE_UNIT_ACCESS != 0;
    Ok(Action::Transfer { direction, disk: disk_range(cdb, image)?, durable })
}

fn disk_range(cdb: &Cdb, image: &Image) -> Result<Range<u64>, Sense> {
    let (first, count) = match cdb[0] {
        // The address has 21 bits, and a count of zero stands for 256.
        READ_6 | WRITE_6 => {
            (number(&cdb[1..4]) % (1 << 21), if cdb[4] == 0 { 256 } else { cdb[4].into() })
        }
        READ_10 | WRITE_10 | SYNCHRONIZE_CACHE_10 => (number(&cdb[2..6]), number(&cdb[7..9])),
        READ_12 | WRITE_12 => (number(&cdb[2..6]), number(&cdb[6..10])),
        _ => (number(&cdb[2..10]), number(&cdb[10..14])),
    };
    sectors(first, count, image)
}

/// The disk's limits allow the list one descriptor, after its header.
pub fn unmap_range(list: &[u8], image: &Image) -> Result<Range<u64>, Sense> {
    const HEADER_LEN: usize = 8;
    const DESCRIPTOR_LEN: usize = 16;
    let Some((header, descriptors)) = list.split_first_chunk::<HEADER_LEN>() else {
        return if list.is_empty() { Ok(0..0) } else { Err(Sense::INVALID_FIELD) };
    };
    let len = descriptors.len().min(u16::from_be_bytes([header[2], header[3]]).into());
    let range = match descriptors[..len].as_chunks::<DESCRIPTOR_LEN>().0 {
        [] => 0..0,
        [only] => sectors(number(&only[..8]), number(&only[8..12]), image)?,
        _ => return Err(Sense::INVALID_PARAMETER),
    };
    let is_allowed = range.end - range.start <= MAX_ERASE_BYTES.into();
    is_allowed.then_some(range).ok_or(Sense::INVALID_PARAMETER)
}

fn sectors(first: u64, count: u64, image: &Image) -> Result<Range<u64>, Sense> {
    let size = u64::from(image.sector_size);
    first
        .checked_mul(size)
        .and_then(|start| image.range(start, count * size))
        .ok_or(Sense::OUT_OF_RANGE)
}

fn capacity_10(image: &Image) -> Vec<u8> {
    // All ones tell the driver to use the 16-byte command.
    let last = u32::try_from(image.sector_count() - 1).unwrap_or(u32::MAX);
    [last, image.sector_size].map(u32::to_be_bytes).concat()
}

fn capacity_16(image: &Image) -> Vec<u8> {
    const UNMAPS_TO_ZEROES: u8 = 0xc0;
    let (last, protection) = (image.sector_count() - 1, 0);
    let provisioning = if inquiry::can_unmap(image) { UNMAPS_TO_ZEROES } else { 0 };
    let geometry = [protection, image.physical_block_exponent(), provisioning];
    [&last.to_be_bytes()[..], &image.sector_size.to_be_bytes(), &geometry, &[0; 17]].concat()
}

fn luns(selection: u8) -> Result<Vec<u8>, Sense> {
    const ORDINARY: u8 = 0;
    const WELL_KNOWN: u8 = 1;
    const ALL: u8 = 2;
    const LUN_0: [u8; 8] = [0; 8];
    let header = |list_len| [0, 0, 0, list_len, 0, 0, 0, 0];
    match selection {
        ORDINARY | ALL => Ok([header(8), LUN_0].concat()),
        WELL_KNOWN => Ok(header(0).into()),
        _ => Err(Sense::INVALID_FIELD),
    }
}
