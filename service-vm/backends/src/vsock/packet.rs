//! The header that every packet starts with.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HOST_CID: u64 = 2;
pub const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// The flags of a shutdown, which say what its sender will no longer do.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

pub const HEADER_LEN: usize = size_of::<Header>();

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub source_cid: U64,
    pub destination_cid: U64,
    pub source_port: U32,
    pub destination_port: U32,
    pub len: U32,
    pub socket_type: U16,
    pub operation: U16,
    pub flags: U32,
    /// How many bytes the sender can hold, and how many it has passed on so far.
    pub buffer_len: U32,
    pub forwarded: U32,
}

/// What tells one connection from another.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

impl Ports {
    pub fn token(self) -> u64 {
        u64::from(self.host) << 32 | u64::from(self.guest)
    }

    #[expect(clippy::cast_possible_truncation, reason = "each half is a port")]
    pub fn from_token(token: u64) -> Self {
        Self { host: (token >> 32) as u32, guest: token as u32 }
    }

    /// A packet to the guest, which lacks only the guest's CID.
    pub fn header(self, operation: u16) -> Header {
        Header {
            source_cid: HOST_CID.into(),
            source_port: self.host.into(),
            destination_port: self.guest.into(),
            socket_type: STREAM.into(),
            operation: operation.into(),
            ..Header::default()
        }
    }
}
