//! The VMM on a fake kernel, with the tests as its guest, its bridge and its manager.

mod cores;
mod debug;
mod devices;
mod idle;
mod interrupts;
mod orders;
mod power;
mod properties;
mod resets;
mod restarts;
mod service;
mod share;
mod signatures;
mod successor;
mod watchdog;
