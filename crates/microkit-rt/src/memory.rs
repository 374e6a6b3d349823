//! Regions that the system description maps into a PD.

use zerocopy::FromBytes;

use crate::{Invocations, cpu, objects};

/// A region that other PDs or VMs may write, seen as a `T` made only of atomics.
///
/// # Safety
/// A suitably aligned region of that size must be mapped at `address`, and `T` must have no
/// field that is not an atomic.
pub unsafe fn shared<T: FromBytes + Sync>(address: u64) -> &'static T {
    // SAFETY: by the caller's promise, and any bits are a valid `T`.
    unsafe { &*(address as *const T) }
}

/// # Safety
/// `len` bytes that nobody writes must be mapped at `address`.
pub unsafe fn constant(address: u64, len: usize) -> &'static [u8] {
    // SAFETY: by the caller's promise.
    unsafe { core::slice::from_raw_parts(address as *const u8, len) }
}

/// Memory that a VM owns. It is never a Rust reference, as the VM may change it at any time.
pub struct Foreign {
    address: u64,
    size: u64,
}

impl Foreign {
    /// # Safety
    /// `size` writable bytes that hold no Rust object must be mapped at `address`.
    pub unsafe fn new(address: u64, size: u64) -> Self {
        Self { address, size }
    }

    fn checked(&self, offset: u64, len: u64) -> u64 {
        assert!(offset <= self.size && len <= self.size - offset);
        self.address + offset
    }

    pub fn read_word(&self, offset: u64) -> u64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: it is aligned, and inside the region.
        unsafe { (self.checked(offset, 8) as *const u64).read_volatile() }
    }

    /// The kernel does the cache maintenance, as only it can reach every alias of an instruction.
    pub fn write_instruction(&mut self, offset: u64, instruction: u32, labels: &Invocations) {
        assert!(offset.is_multiple_of(4));
        let target = self.checked(offset, 4);
        // SAFETY: it is aligned, and inside the region.
        unsafe { (target as *mut u32).write_volatile(instruction) };
        objects::unify_instructions(target, 4, labels);
    }

    /// Copies `bytes` in, and all the way to memory.
    pub fn write_through(&mut self, offset: u64, bytes: &[u8]) {
        let len = bytes.len() as u64;
        let target = self.checked(offset, len);
        // SAFETY: the range is inside the region.
        unsafe { (target as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        cpu::clean_and_invalidate(target, len);
    }

    /// Zeroes as much of the range as the region has, all the way to memory. False if that is none.
    pub fn wipe(&mut self, offset: u64, len: u64) -> bool {
        let len = len.min(self.size.saturating_sub(offset));
        let words =
            (self.address + offset..).step_by(16).take(usize::try_from(len / 16).unwrap_or(0));
        // SAFETY: each is inside the region.
        words.for_each(|address| unsafe { (address as *mut [u64; 2]).write_volatile([0; 2]) });
        self.clean(offset, len)
    }

    /// Empties the caches of as much of the range as the region has. False if that is none.
    pub fn clean(&mut self, offset: u64, len: u64) -> bool {
        let len = len.min(self.size.saturating_sub(offset));
        cpu::clean_and_invalidate(self.address + offset, len);
        len != 0
    }
}

/// A device's 32-bit registers.
#[derive(Clone, Copy)]
pub struct Registers(u64);

impl Registers {
    /// # Safety
    /// The device must be mapped at `address`, over every offset that is used.
    pub unsafe fn new(address: u64) -> Self {
        Self(address)
    }

    pub fn read(self, offset: u64) -> u32 {
        // SAFETY: promised in `new`.
        unsafe { ((self.0 + offset) as *const u32).read_volatile() }
    }

    pub fn write(self, offset: u64, value: u32) {
        // SAFETY: promised in `new`.
        unsafe { ((self.0 + offset) as *mut u32).write_volatile(value) }
    }

    /// For a register that is narrower.
    pub fn write_as<T: Copy + Into<u32>>(self, offset: u64, value: T) {
        // SAFETY: promised in `new`.
        unsafe { ((self.0 + offset) as *mut T).write_volatile(value) }
    }
}
