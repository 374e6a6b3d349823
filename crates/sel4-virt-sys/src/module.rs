//! What the `sel4-virt` kernel module shares with the bridge and with the service VM's VMM.
//! A test checks `sel4_virt.h` against this file.

use core::mem::offset_of;

use crate::link::{Half, Link};

/// The module's devices are `/dev/sel4-virt/NAME/link` and `/dev/sel4-virt/NAME/window`.
pub const DEVICE_DIRECTORY: &str = "/dev/sel4-virt";
/// Any user may open it.
pub const UNPINNED_DEVICE: &str = "/dev/sel4-virt-unpinned";

/// The argument of the ioctls that bind. A binding lasts until the link is closed.
#[repr(C)]
pub struct Binding {
    pub signal: u32,
    pub eventfd: i32,
}

/// A queue with `EVENT_IDX`, by the offsets in the window of three of its words.
#[derive(Default)]
#[repr(C)]
pub struct WatchedRing {
    pub signal: u32,
    /// If this is 0, the module lets go of the signal's ring.
    pub is_present: u32,
    pub available_index: u64,
    pub available_event: u64,
    pub used_index: u64,
}

pub const IOCTL_TYPE: u8 = 0xb8;
/// The module writes to the eventfd when the front raises the signal.
pub const IOCTL_BIND_KICK: u8 = 1;
/// The module raises the signal when the eventfd is written.
pub const IOCTL_BIND_CALL: u8 = 2;
/// The module may turn the driver's kicks off, and kick for it when the available index moves.
/// It may also hold a call back while the queue has more requests in flight.
pub const IOCTL_SET_RING: u8 = 3;
/// On [`UNPINNED_DEVICE`], takes a file that is open for direct I/O, and returns another for it.
/// That one transfers only to and from windows, and does not pin their pages.
pub const IOCTL_WRAP_IMAGE: u8 = 4;

/// `hvc` with this in x7 makes the VMM pass on calls and finished interrupts. seL4's own call
/// numbers are negative.
pub const HYPERCALL_DOORBELL: u64 = 0x7472;
/// The same, and then it waits for an event or an interrupt.
pub const HYPERCALL_WAIT: u64 = 0x7473;

/// Offsets in the link page of the only words that the module touches.
pub const KICKS_RAISED: usize = offset_of!(Link, front) + offset_of!(Half, raised);
pub const KICKS_TAKEN: usize = offset_of!(Link, bridge) + offset_of!(Half, taken);
pub const CALLS_RAISED: usize = offset_of!(Link, bridge) + offset_of!(Half, raised);
pub const CALLS_TAKEN: usize = offset_of!(Link, front) + offset_of!(Half, taken);
pub const WATCHING: usize = offset_of!(Link, bridge) + offset_of!(Half, watching);
pub const GUEST_IS_BUSY: usize = offset_of!(Link, front) + offset_of!(Half, busy);
