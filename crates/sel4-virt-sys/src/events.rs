//! The page through which a service VM takes its real devices' interrupts.

use core::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

/// The first three words have a bit for each interrupt, which each writer toggles in turn.
#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct EventPage {
    /// By the VMM, when the interrupt fires.
    pub raised: AtomicU32,
    /// By the VM, when it starts to handle it.
    pub taken: AtomicU32,
    /// By the VM, when it may fire again.
    pub finished: AtomicU32,
    /// Set by the VMM while it leaves events for the VM to find, and will look for calls itself.
    pub polling: AtomicU32,
    /// Set by a VM that spins when it is idle, and so does not exit. The VMM clears it at each tick.
    pub has_idled: AtomicU32,
    _padding: AtomicU32,
    /// When the VM's timer is due, as the VM says before it waits. Asking seL4 would take a call.
    pub wake_at: AtomicU64,
    _unused: [AtomicU32; 1016],
}
