//! The seL4 calls and the entry point that a Microkit 2.3 protection domain (PD) needs on AArch64.
//! This is the only crate that calls seL4. On any other target it is empty.
#![no_std]
#![cfg(target_os = "none")]
#![expect(unsafe_code, reason = "system calls, system registers and mapped memory")]

pub mod cpu;
mod entry;
mod ipc;
pub mod memory;
mod objects;

pub use entry::{Fault, Handler, Reply, run};
pub use ipc::yield_budget;
pub use objects::{Channel, Labels, Vcpu};
