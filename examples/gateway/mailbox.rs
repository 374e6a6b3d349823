//! The offsets in the region that the signer and its client share. It is uncached, so both use
//! aligned words only.

/// The client adds one to this, and rings.
pub const ASKED: u64 = 0;
/// The signer sets this to that, and rings back.
pub const ANSWERED: u64 = 4;
pub const MESSAGE_LEN: u64 = 8;
/// Ed25519.
pub const SIGNATURE: u64 = 64;
pub const MESSAGE: u64 = 128;
pub const MAX_MESSAGE_BYTES: usize = 3968;
