use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use console_wire::Ring;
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

/// The latest bytes of a stream. Its writer never waits.
#[derive(FromBytes)]
#[repr(C)]
pub struct Journal {
    written: AtomicU32,
    bytes: [AtomicU8; Journal::CAPACITY as usize],
}

impl Journal {
    const CAPACITY: u32 = 1 << 16;

    pub fn push(&self, byte: u8) {
        let written = self.written.load(Relaxed);
        self.bytes[(written % Self::CAPACITY) as usize].store(byte, Relaxed);
        self.written.store(written.wrapping_add(1), Release);
    }

    /// What is left of the bytes since `position`, which moves to their end.
    pub fn read(&self, position: &mut u32) -> impl Iterator<Item = u8> + use<'_> {
        let end = self.written.load(Acquire);
        let len = end.wrapping_sub(core::mem::replace(position, end)).min(Self::CAPACITY);
        let byte =
            move |age| self.bytes[(end.wrapping_sub(age) % Self::CAPACITY) as usize].load(Relaxed);
        (1..=len).rev().map(byte)
    }
}

impl fmt::Write for &Journal {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| self.push(byte));
        Ok(())
    }
}
