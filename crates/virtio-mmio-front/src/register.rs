//! Register offsets (virtio 1.2, 4.2.2), and the page that shows their values to the guest.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use zerocopy::FromBytes;

pub const MAGIC_VALUE: usize = 0x00;
pub const VERSION: usize = 0x04;
pub const DEVICE_ID: usize = 0x08;
pub const VENDOR_ID: usize = 0x0c;
pub const DEVICE_FEATURES: usize = 0x10;
pub const DEVICE_FEATURES_SEL: usize = 0x14;
pub const DRIVER_FEATURES: usize = 0x20;
pub const DRIVER_FEATURES_SEL: usize = 0x24;
pub const QUEUE_SEL: usize = 0x30;
pub const QUEUE_NUM_MAX: usize = 0x34;
pub const QUEUE_NUM: usize = 0x38;
pub const QUEUE_READY: usize = 0x44;
pub const QUEUE_NOTIFY: usize = 0x50;
pub const INTERRUPT_STATUS: usize = 0x60;
pub const INTERRUPT_ACK: usize = 0x64;
pub const STATUS: usize = 0x70;
pub const QUEUE_DESC_LOW: usize = 0x80;
pub const QUEUE_DESC_HIGH: usize = 0x84;
pub const QUEUE_DRIVER_LOW: usize = 0x90;
pub const QUEUE_DRIVER_HIGH: usize = 0x94;
pub const QUEUE_DEVICE_LOW: usize = 0xa0;
pub const QUEUE_DEVICE_HIGH: usize = 0xa4;
pub const SHM_LEN_LOW: usize = 0xb0;
pub const SHM_LEN_HIGH: usize = 0xb4;
pub const SHM_BASE_LOW: usize = 0xb8;
pub const SHM_BASE_HIGH: usize = 0xbc;
pub const CONFIG_GENERATION: usize = 0xfc;
pub const CONFIG: usize = 0x100;

/// Bits of [`INTERRUPT_STATUS`].
pub const USED_BUFFER: u32 = 1;
pub const CONFIG_CHANGE: u32 = 2;

/// Mapped read-only into the guest, so that reading a register is not an exit.
#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct RegisterPage([AtomicU32; 1024]);

impl RegisterPage {
    /// What the guest sees in the aligned word at `offset`.
    pub fn get(&self, offset: usize) -> u32 {
        self.0[offset / 4].load(Relaxed)
    }

    pub(crate) fn set(&self, offset: usize, value: u32) {
        self.0[offset / 4].store(value, Relaxed);
    }
}
