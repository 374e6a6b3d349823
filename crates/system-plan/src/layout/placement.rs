//! Choosing physical addresses.

use vm_config::Range;

/// Regions are made of these, so that they cost few TLB entries and backends can map them.
pub const LARGE_PAGE: u64 = 2 << 20;

/// Free RAM, handed out from the top, as seL4 and the boot image sit at the bottom.
pub struct FreeMemory(Vec<Range>);

impl FreeMemory {
    /// All of `banks` but the first `reserved` bytes.
    pub fn new(banks: &[Range], reserved: u64) -> Self {
        let mut banks = banks.to_vec();
        banks[0] =
            Range { base: banks[0].base + reserved, size: banks[0].size.saturating_sub(reserved) };
        Self(banks)
    }

    /// Takes `size` bytes that end at or below `limit`.
    pub fn take(&mut self, size: u64, limit: u64) -> Option<Range> {
        let top = |free: &Range| free.end().min(limit) / LARGE_PAGE * LARGE_PAGE;
        let index = self.0.iter().rposition(|free| free.base + size <= top(free))?;
        let free = self.0[index];
        let taken = Range { base: top(&free) - size, size };
        let below = Range { base: free.base, size: taken.base - free.base };
        let above = Range { base: taken.end(), size: free.end() - taken.end() };
        self.0.splice(index..=index, [below, above]);
        Some(taken)
    }

    /// The largest size that [`Self::take`] would grant.
    pub fn largest(&self, limit: u64) -> u64 {
        let usable = self.0.iter().map(|free| free.end().min(limit).saturating_sub(free.base));
        usable.max().unwrap_or(0) / LARGE_PAGE * LARGE_PAGE
    }
}
