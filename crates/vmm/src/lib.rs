//! The virtual machine monitor. It sees the kernel only through [`Kernel`].
//!
//! Every value that comes from a vCPU is untrusted. Nothing here allocates except while a VM
//! boots, and each event does a bounded amount of work.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod boot;
mod branch;
mod counters;
pub mod devices;
mod events;
pub mod exit;
pub mod gic;
mod interrupts;
mod kernel;
pub mod life_cycle;
mod log;
mod pl011;
mod pl031;
mod psci;
mod share;
mod slot;
mod translation;
mod trapped_register;
mod vm;
mod watchdog;

pub use events::Events;
pub use interrupts::InterruptController;
pub use kernel::{Clock, Exit, Frame, Injection, Kernel, Signals};
pub use log::Log;
pub use slot::Slot;
pub use vm::{Notifications, Parts, Resume, Vm};
pub use vm_config::SystemRegister;

#[expect(clippy::cast_possible_truncation, reason = "taking 32 bits is the point")]
fn low32(value: u64) -> u32 {
    value as u32
}

/// How long a busy guest may keep its requests from its service VM: 4 ms.
fn end_of_batch(clock: &impl Clock) -> u64 {
    clock.now() + clock.ticks_per_second() / 250
}

/// The indexes of the set bits, lowest first.
pub fn set_bits(bits: impl Into<u128>) -> impl Iterator<Item = usize> {
    let mut bits = bits.into();
    core::iter::from_fn(move || {
        let index = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        index
    })
}

/// The identification registers that end an Arm PrimeCell's page.
fn primecell_id(peripheral: u32, offset: usize) -> u32 {
    let id = u64::from(peripheral) | 0xb105_f00d << 32;
    let index = offset.checked_sub(0xfe0).map(|offset| offset / 4);
    index.and_then(|index| id.to_le_bytes().get(index).copied()).map_or(0, u32::from)
}
