//! What a VM's VMM and the board's [keeper](crate::keeper) tell each other, and the registers
//! through which the VM takes part.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use zerocopy::FromBytes;

/// Any VM writes [`flag::UP`] and [`flag::READY`] here. Only the caretaker's requests are heeded.
pub const SAY_REGISTER: usize = 0;
/// The caretaker reads [`status`] here, and any other VM zero.
pub const STATUS_REGISTER: usize = 4;

pub mod flag {
    /// Its init runs.
    pub const UP: u32 = 1;
    /// So do all of its services.
    pub const READY: u32 = 1 << 1;
    pub const CONFIRM: u32 = 1 << 2;
    pub const REBOOT: u32 = 1 << 3;
    pub const POWER_OFF: u32 = 1 << 4;
    /// The VMM alone sets this and the next. A crash stays on record.
    pub(crate) const CRASHED: u32 = 1 << 5;
    pub(crate) const OFF: u32 = 1 << 6;
}

/// The boot loader leaves the first two for the keeper.
pub mod status {
    pub const SECOND_SLOT: u32 = 1;
    pub const ON_TRIAL: u32 = 1 << 1;
    pub const ALL_READY: u32 = 1 << 2;
    pub const STOPPING: u32 = 1 << 3;
    pub(crate) const LAST_STOP_SHIFT: u32 = 8;
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Post {
    pub(crate) flags: AtomicU32,
    pub(crate) boots: AtomicU32,
    pub(crate) status: AtomicU32,
    pub(crate) must_stop: AtomicU32,
}

/// The VMM's side.
impl Post {
    pub fn read(&self, register: usize) -> u32 {
        if register == STATUS_REGISTER { self.status.load(Relaxed) } else { 0 }
    }

    pub fn write(&self, register: usize, value: u32) {
        if register == SAY_REGISTER {
            self.flags.fetch_or(value & (flag::CRASHED - 1), Relaxed);
        }
    }

    pub fn is_ready(&self) -> bool {
        self.flags.load(Relaxed) & flag::READY != 0
    }

    pub fn note_boot(&self) {
        self.flags.fetch_and(!(flag::UP | flag::READY | flag::OFF), Relaxed);
        self.boots.fetch_add(1, Relaxed);
    }

    pub fn note_crash(&self) {
        self.flags.fetch_and(!(flag::UP | flag::READY), Relaxed);
        self.flags.fetch_or(flag::CRASHED, Relaxed);
    }

    /// A VM that has done its work and powered off still counts as ready.
    pub fn note_off(&self) {
        self.flags.fetch_and(!flag::UP, Relaxed);
        self.flags.fetch_or(flag::OFF, Relaxed);
    }

    /// True once for each time that the keeper asks.
    pub fn take_order_to_stop(&self) -> bool {
        self.must_stop.swap(0, Relaxed) != 0
    }
}
