//! virtio-mmio version 2 (virtio 1.2, 4.2) for any device type.
//!
//! The guest reads a [`RegisterPage`] directly; only its writes reach a [`Front`]. Both the guest
//! and the bridge at the link's other end are untrusted.
#![no_std]
#![forbid(unsafe_code)]

mod front;
pub mod register;

pub use front::{Fault, Front, Outcome, Wiring};
pub use register::RegisterPage;
