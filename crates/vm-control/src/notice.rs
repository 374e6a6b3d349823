use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicI64, AtomicU8, AtomicU32};

use zerocopy::FromBytes;

/// What the board's caretaker tells one VM: the time, and that VM's part of the card's identity.
/// The VM and its VMM can only read it, and trust nothing in it.
#[derive(FromBytes)]
#[repr(C)]
pub struct Notice {
    epoch: AtomicI64,
    is_posted: AtomicU32,
    len: AtomicU32,
    identity: [AtomicU8; Notice::IDENTITY_BYTES],
}

impl Notice {
    pub const SIZE: u64 = 256 << 10;
    pub const IDENTITY_BYTES: usize = 255 << 10;

    /// The time at which the system counter was zero, in nanoseconds since 1970. It is None until
    /// the caretaker has posted all of the notice.
    pub fn epoch(&self) -> Option<i64> {
        (self.is_posted.load(Acquire) != 0).then(|| self.epoch.load(Relaxed))
    }

    pub fn post(&self, epoch: i64) {
        self.epoch.store(epoch, Relaxed);
        self.is_posted.store(1, Release);
    }

    pub fn identity(&self) -> impl Iterator<Item = u8> {
        self.identity.iter().take(self.len.load(Relaxed) as usize).map(|byte| byte.load(Relaxed))
    }

    /// Comes before the first [`Self::post`].
    pub fn set_identity(&self, bytes: &[u8]) {
        self.identity.iter().zip(bytes).for_each(|(to, &byte)| to.store(byte, Relaxed));
        self.len.store(bytes.len().try_into().unwrap_or(0), Relaxed);
    }
}

const _: () = assert!(size_of::<Notice>() as u64 <= Notice::SIZE);
