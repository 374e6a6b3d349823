//! What has no safe wrapper.
#![expect(unsafe_code, reason = "mapping the board's pages, the system counter, and adjtimex")]

use std::ffi::c_void;
use std::fs::File;
use std::num::NonZero;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use vm_control::post::{SAY_REGISTER, STATUS_REGISTER};
use zerocopy::FromBytes;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// For as long as the process lives.
fn map_bytes(address: u64, len: usize, access: Access) -> Result<NonNull<c_void>> {
    let memory = File::options().read(true).write(true).open("/dev/mem").context("/dev/mem")?;
    let mut protection = ProtFlags::PROT_READ;
    protection.set(ProtFlags::PROT_WRITE, access == Access::Write);
    let (len, offset) = (NonZero::try_from(len)?, address.try_into()?);
    // SAFETY: the mapping is new, and replaces nothing.
    let mapped = unsafe { mmap(None, len, protection, MapFlags::MAP_SHARED, memory, offset) };
    mapped.with_context(|| format!("cannot map the board's page at {address:#x}"))
}

/// A region that the planner has given this VM. `T` is all atomics.
pub fn map<T: FromBytes + Sync>(address: u64, access: Access) -> Result<&'static T> {
    // SAFETY: it is aligned to a page, it is never unmapped, and any bits are a `T`.
    Ok(unsafe { map_bytes(address, size_of::<T>(), access)?.cast().as_ref() })
}

/// The registers that lead to the keeper, by where they are mapped.
#[derive(Clone, Copy)]
pub struct Post(usize);

impl Post {
    pub fn map(address: u64) -> Result<Self> {
        Ok(Self(map_bytes(address, 4096, Access::Write)?.as_ptr().expose_provenance()))
    }

    fn register(self, offset: usize) -> *mut u32 {
        std::ptr::with_exposed_provenance_mut(self.0 + offset)
    }

    /// Sets some of [`crate::flag`].
    pub fn say(self, flags: u32) {
        // SAFETY: the register is in the mapping.
        unsafe { self.register(SAY_REGISTER).write_volatile(flags) }
    }

    pub fn status(self) -> u32 {
        // SAFETY: the register is in the mapping.
        unsafe { self.register(STATUS_REGISTER).read_volatile() }
    }

    /// Whether a bit of [`crate::status`] is set.
    pub fn has(self, bit: u32) -> bool {
        self.status() & bit != 0
    }
}

/// The system counter, which is the same in every VM, and its ticks in a second.
#[cfg(target_arch = "aarch64")]
pub fn counter() -> (u64, u64) {
    let (ticks, frequency);
    // SAFETY: Linux lets a program read both.
    unsafe {
        std::arch::asm!("isb", "mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) ticks, out(reg) frequency)
    };
    (ticks, frequency)
}

/// This crate is built for other processors only to be checked.
#[cfg(not(target_arch = "aarch64"))]
pub fn counter() -> (u64, u64) {
    unimplemented!("only a board has the system counter")
}

/// Has Linux gain that much, gradually, in place of any earlier adjustment.
pub fn slew(microseconds: i64) -> nix::Result<()> {
    // SAFETY: it is all numbers, and zero is valid for each.
    let mut change: libc::timex = unsafe { std::mem::zeroed() };
    (change.modes, change.offset) = (libc::ADJ_OFFSET_SINGLESHOT, microseconds);
    // SAFETY: the kernel reads and writes one `timex`.
    Errno::result(unsafe { libc::adjtimex(&mut change) }).map(drop)
}
