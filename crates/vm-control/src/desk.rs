use core::sync::atomic::AtomicU64;

use console_wire::{Journal, Ring};
use zerocopy::FromBytes;

/// The memory that a guest's VMM shares with the guest's manager.
#[derive(FromBytes)]
#[repr(C)]
pub struct Desk {
    /// A piece of an image, on its way to the VMM.
    pub staging: [AtomicU64; Desk::STAGING_BYTES / 8],
    pub console: Journal,
    pub log: Journal,
    /// Input for the guest's console.
    pub typed: Ring,
}

impl Desk {
    pub const STAGING_BYTES: usize = 1 << 20;
    pub const SIZE: u64 = 2 << 20;
}

const _: () = assert!(size_of::<Desk>() as u64 <= Desk::SIZE);
