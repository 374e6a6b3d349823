//! The seL4 calls and the entry point that a Microkit protection domain (PD) needs on AArch64.
//! This is the only crate that calls seL4. On any other target it has only numbers.
#![no_std]
#![cfg_attr(
    target_os = "none",
    expect(unsafe_code, reason = "system calls, system registers and mapped memory")
)]

pub mod abi;
#[cfg(target_os = "none")]
pub mod cpu;
#[cfg(target_os = "none")]
mod entry;
mod invocations;
#[cfg(target_os = "none")]
mod ipc;
#[cfg(target_os = "none")]
pub mod memory;
#[cfg(target_os = "none")]
mod objects;

pub use invocations::Invocations;
#[cfg(target_os = "none")]
pub use {
    entry::{Fault, Handler, Reply, run},
    ipc::yield_budget,
    objects::{Channel, Vcpu, restart_child},
};
