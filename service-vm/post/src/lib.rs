//! A VM's registers for talking to the board's keeper.
#![expect(unsafe_code, reason = "mapping registers")]

use std::fs::File;
use std::num::NonZero;

use anyhow::{Context, Result};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use vm_control::post::{SAY_REGISTER, STATUS_REGISTER};
pub use vm_control::post::{flag, status};

const PAGE: NonZero<usize> = NonZero::new(4096).unwrap();

/// Where they are mapped, for as long as the process lives.
#[derive(Clone, Copy)]
pub struct Post(usize);

impl Post {
    pub fn map(address: u64) -> Result<Self> {
        let memory = File::options().read(true).write(true).open("/dev/mem").context("/dev/mem")?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the mapping is new, and replaces nothing.
        let page =
            unsafe { mmap(None, PAGE, access, MapFlags::MAP_SHARED, memory, address.try_into()?) };
        Ok(Self(page.context("cannot reach the board's keeper")?.as_ptr().expose_provenance()))
    }

    fn register(self, offset: usize) -> *mut u32 {
        std::ptr::with_exposed_provenance_mut(self.0 + offset)
    }

    /// Sets some of [`flag`].
    pub fn say(self, flags: u32) {
        // SAFETY: the register is in the mapping.
        unsafe { self.register(SAY_REGISTER).write_volatile(flags) }
    }

    /// Whether a bit of [`status`] is set.
    pub fn has(self, bit: u32) -> bool {
        // SAFETY: the register is in the mapping.
        unsafe { self.register(STATUS_REGISTER).read_volatile() & bit != 0 }
    }
}
