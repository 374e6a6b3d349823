//! Finding an instruction through a guest's own page tables (Arm ARM, D8). The guest writes those,
//! so every address in them is checked against its RAM.

use vm_config::GuestAddress;
use vm_config::GuestRange;

use crate::{Kernel, SystemRegister, low32};

const MMU_ON: u64 = 1;
const ADDRESS_BITS: u32 = 48;
const BLOCK: u64 = 1;
const TABLE_OR_PAGE: u64 = 3;
const ACCESSED: u64 = 1 << 10;
const PAGE_FORBIDS_PROGRAMS: u64 = 1 << 54;
const TABLE_FORBIDS_PROGRAMS: u64 = 1 << 60;

/// The code that a stopped vCPU can run.
pub struct Code<'a, K> {
    pub kernel: &'a mut K,
    pub vcpu: usize,
    pub ram: GuestRange,
    /// Only what a program may execute counts, as against its kernel.
    pub is_program: bool,
}

fn low_bits(count: u32) -> u64 {
    (1 << count) - 1
}

impl<K: Kernel> Code<'_, K> {
    /// The instruction at a guest-physical address.
    pub fn read(&mut self, address: u64) -> Option<u32> {
        self.read_word(address & !7).map(|word| low32(word >> (8 * (address & 4))))
    }

    fn read_word(&mut self, address: u64) -> Option<u64> {
        self.ram.contains(GuestAddress(address)).then(|| self.kernel.peek(address))
    }

    /// The guest-physical address of the instruction at `pc`. None if fetching it would fault.
    pub fn locate(&mut self, pc: u64) -> Option<u64> {
        let mut register = |register| self.kernel.read_system_register(self.vcpu, register);
        if register(SystemRegister::Sctlr) & MMU_ON == 0 || !pc.is_multiple_of(4) {
            return None;
        }
        let control = register(SystemRegister::Tcr);
        // The two halves of the address space encode their page sizes differently.
        let (root, fields, page_sizes, top_bits) = match pc >> 63 {
            0 => (SystemRegister::Ttbr0, low32(control), [12, 16, 14, 12], pc),
            _ => (SystemRegister::Ttbr1, low32(control) >> 16, [12, 14, 12, 16], !pc),
        };
        let page_bits: u32 = page_sizes[(fields >> 14 & 3) as usize];
        let space_bits = 64 - (fields & 63).clamp(16, 39);
        if top_bits >> space_bits != 0 {
            return None;
        }
        let (offset, level_bits) = (pc & low_bits(space_bits), page_bits - 3);
        let mut table = register(root) & low_bits(ADDRESS_BITS) & !7;
        let mut shift = page_bits + (space_bits - page_bits - 1) / level_bits * level_bits;
        loop {
            let entry = self.read_word(table + 8 * (offset >> shift & low_bits(level_bits)))?;
            let address = entry & low_bits(ADDRESS_BITS) & !low_bits(page_bits);
            let allows = |forbidding: u64| !self.is_program || entry & forbidding == 0;
            match (entry & 3, shift == page_bits) {
                (TABLE_OR_PAGE, false) if allows(TABLE_FORBIDS_PROGRAMS) => {
                    (table, shift) = (address, shift - level_bits)
                }
                (TABLE_OR_PAGE, true) | (BLOCK, false)
                    if allows(PAGE_FORBIDS_PROGRAMS) && entry & ACCESSED != 0 =>
                {
                    return Some(address & !low_bits(shift) | offset & low_bits(shift));
                }
                _ => return None,
            }
        }
    }
}
