//! The serial line's format once a program, not a person, is at its other end.
//!
//! A real line loses bytes, so everything travels in packets with a CRC, between zeroes. The board
//! numbers its packets and keeps the latest, which the host asks for again after a gap. The host
//! repeats its own until the board says that it has taken them. So the board needs no timer, and
//! never waits for a host that has gone.

use alloc::vec::Vec;

use crc::{CRC_32_ISCSI, Crc};
use serde::{Deserialize, Serialize};

use crate::StreamId;

/// Asks the board for this format. No terminal sends it, as UTF-8 uses neither byte.
pub const HELLO: [u8; 2] = [0xff, 0xfe];
/// The first half is for a board that is in plain mode, and the second for one that is not.
pub const GREETING: [u8; 6] = [HELLO[0], HELLO[1], 0, HELLO[0], HELLO[1], 0];
/// The most data in a packet. A small one is more likely to get through.
pub const DATA_BYTES: usize = 128;
/// Far more than a packet, even one that has run into the next.
const LONGEST_FRAME: usize = 5 * DATA_BYTES;
static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// Each goes with its number.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromBoard<'a> {
    /// Answers a greeting. Every stream's input counts from zero again.
    Welcome,
    Data(StreamId, &'a [u8]),
    /// How many bytes of this stream's input have gone into its ring.
    Taken(StreamId, u32),
    /// Answers [`FromHost::Repeat`] when the host has missed nothing.
    UpToDate,
    /// Answers it when the packet is no longer kept.
    Forgotten,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromHost<'a> {
    /// `offset` is how many bytes of the stream come before these.
    Data { id: StreamId, offset: u32, bytes: &'a [u8] },
    /// Asks for all packets from this number on.
    Repeat(u32),
}

pub fn encode(packet: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_allocvec(packet).expect("packets are plain data");
    bytes.extend(CRC.checksum(&bytes).to_le_bytes());
    [&[0], &cobs::encode_vec(&bytes)[..], &[0]].concat()
}

/// None if the frame is damaged.
pub fn decode<'a, T: Deserialize<'a>>(frame: &'a mut [u8]) -> Option<T> {
    let len = cobs::decode_in_place(frame).ok()?;
    let (bytes, checksum) = frame[..len].split_last_chunk()?;
    (CRC.checksum(bytes).to_le_bytes() == *checksum).then(|| postcard::from_bytes(bytes).ok())?
}

pub enum Piece {
    /// What came between two zeroes.
    Frame(Vec<u8>),
    /// Too long to be a frame.
    Text(Vec<u8>),
}

#[derive(Default)]
pub struct Splitter(Vec<u8>);

impl Splitter {
    pub fn feed(&mut self, byte: u8) -> Option<Piece> {
        if byte == 0 {
            return (!self.0.is_empty()).then(|| Piece::Frame(core::mem::take(&mut self.0)));
        }
        self.0.push(byte);
        (self.0.len() > LONGEST_FRAME).then(|| Piece::Text(core::mem::take(&mut self.0)))
    }
}
