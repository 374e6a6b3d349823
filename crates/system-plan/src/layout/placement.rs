//! Choosing physical addresses.

use vm_config::{PhysicalAddress, PhysicalRange};

/// Regions are made of these, so that they cost few TLB entries and backends can map them.
pub const LARGE_PAGE: u64 = 2 << 20;
/// As a limit, it allows any RAM.
pub const ANYWHERE: PhysicalAddress = PhysicalAddress(u64::MAX);

/// Free RAM, handed out from the top, as seL4 and the boot image sit at the bottom.
pub struct FreeMemory(Vec<PhysicalRange>);

impl FreeMemory {
    /// All of `banks` but the first `reserved` bytes.
    pub fn new(banks: &[PhysicalRange], reserved: u64) -> Self {
        let (mut banks, PhysicalRange { base, size }) = (banks.to_vec(), banks[0]);
        banks[0] = PhysicalRange { base: base + reserved, size: size.saturating_sub(reserved) };
        Self(banks)
    }

    /// Takes `size` bytes that end at or below `limit`.
    pub fn take(&mut self, size: u64, limit: PhysicalAddress) -> Option<PhysicalRange> {
        let index = self.0.iter().rposition(|&free| usable(free, limit) >= size)?;
        let free = self.0[index];
        let below = PhysicalRange { size: usable(free, limit) - size, ..free };
        let taken = PhysicalRange { base: below.end(), size };
        let above = PhysicalRange { base: taken.end(), size: free.end() - taken.end() };
        self.0.splice(index..=index, [below, above]);
        Some(taken)
    }

    /// The largest size that [`Self::take`] would grant.
    pub fn largest(&self, limit: PhysicalAddress) -> u64 {
        let most = self.0.iter().map(|&free| usable(free, limit)).max();
        most.unwrap_or(0) / LARGE_PAGE * LARGE_PAGE
    }
}

/// How much of `free` lies below the last large page boundary that `limit` allows.
fn usable(free: PhysicalRange, limit: PhysicalAddress) -> u64 {
    let top = free.end().min(limit).0 / LARGE_PAGE * LARGE_PAGE;
    top.saturating_sub(free.base.0)
}
