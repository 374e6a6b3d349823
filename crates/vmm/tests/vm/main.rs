//! The VMM on a fake kernel, with the tests as its guest and as the bridge.

mod devices;
mod fake_kernel;
mod guest;
mod idle;
mod interrupts;
mod power;
mod properties;
mod service;
