//! Code in a guest's RAM, behind page tables as Linux has them.

use vmm::{Exit, Frame, Kernel, SystemRegister};

use crate::{Guest, RAM, register_write};

/// The first page of each half of a 39-bit address space is mapped.
pub const PROGRAM: u64 = 0;
pub const KERNEL_CODE: u64 = !0 << 39;
pub const PROGRAM_PAGE: u64 = RAM.base.0 + 0x3000;
pub const KERNEL_PAGE: u64 = RAM.base.0 + 0x7000;
/// The entry that maps the program's page.
pub const PROGRAM_ENTRY: u64 = RAM.base.0 + 0x2000;
pub const VECTORS: u64 = KERNEL_CODE + 0x800;
pub const MDSCR: [u32; 5] = [2, 0, 0, 2, 2];
pub const NOP: u32 = 0xd503_201f;
pub const ERET: u32 = 0xd69f_03e0;
pub const TRIPWIRE: u32 = 0xd533_011f;
const TRIPWIRE_SYNDROME: u32 = register_write([2, 3, 0, 1, 0]) | 0x3e1;
pub const EL1H: u64 = 0x3c5;

impl Guest<'_> {
    pub fn switch_mmu_on(&mut self, vcpu: usize) {
        for level in [0, 1, 2, 4, 5, 6].map(|page| RAM.base.0 + page * 0x1000) {
            self.vm.kernel.memory.insert(level, (level + 0x1000) | 0x403);
        }
        self.cpu(vcpu).system.extend([
            (SystemRegister::Sctlr, 1),
            (SystemRegister::Tcr, 0x8019_0019),
            (SystemRegister::Ttbr0, RAM.base.0),
            (SystemRegister::Ttbr1, 7 << 48 | (RAM.base.0 + 0x4000)),
            (SystemRegister::Vbar, VECTORS),
        ]);
    }

    pub fn put_code(&mut self, address: u64, code: &[u32]) {
        let places = (address..).step_by(4);
        places.zip(code).for_each(|(place, &instruction)| self.vm.kernel.patch(place, instruction));
    }

    pub fn instruction_at(&mut self, address: u64) -> u32 {
        let word = self.vm.kernel.peek(address & !7) >> (8 * (address & 4));
        (word & 0xffff_ffff).try_into().unwrap()
    }

    /// The kernel writes `MDSCR_EL1` with its first instruction.
    pub fn write_debug_control(&mut self, vcpu: usize, value: u64) {
        let frame = &mut self.cpu(vcpu).frame.0;
        (frame[Frame::PC], frame[Frame::PSTATE], frame[Frame::x(1)]) = (KERNEL_CODE, EL1H, value);
        self.exit(vcpu, Exit::Trap { syndrome: register_write(MDSCR) });
    }

    /// Runs the vCPU straight on to the next tripwire in its page. False if there is none.
    pub fn run_to_tripwire(&mut self, vcpu: usize) -> bool {
        let pc = self.cpu(vcpu).pc();
        let page = if pc >= KERNEL_CODE { KERNEL_PAGE } else { PROGRAM_PAGE };
        let mut offsets = (pc & 0xffc..0x1000).step_by(4);
        let Some(offset) = offsets.find(|offset| self.instruction_at(page + offset) == TRIPWIRE)
        else {
            return false;
        };
        self.cpu(vcpu).frame.0[Frame::PC] = pc & !0xfff | offset;
        self.exit(vcpu, Exit::Trap { syndrome: TRIPWIRE_SYNDROME });
        true
    }
}
