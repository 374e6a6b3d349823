//! Exception syndromes (Arm ARM, ESR_EL2): decoding the guest's, and making those it is sent.

use crate::trapped_register::RegisterAccess;
use crate::{Frame, Kernel, SystemRegister, low32};

const CLASS_WAIT: u32 = 0x01;
const CLASS_SMC: u32 = 0x17;
const CLASS_SYSTEM_REGISTER: u32 = 0x18;
const CLASS_FETCH_ABORT: u32 = 0x20;
const CLASS_DATA_ABORT: u32 = 0x24;
const CLASS_STEP: u32 = 0x32;
const INSTRUCTION_IS_32_BITS: u32 = 1 << 25;
const SYNDROME_IS_VALID: u32 = 1 << 24;
const FAR_IS_INVALID: u32 = 1 << 10;
const DURING_TABLE_WALK: u32 = 1 << 7;
const IS_WRITE: u32 = 1 << 6;
const EXTERNAL_ABORT: u32 = 0x10;
const DEBUG_EXCEPTION: u32 = 0x22;

const PSTATE_MODE: u64 = 0x1f;
const PSTATE_AARCH32: u64 = 0x10;
const EL0: u64 = 0;
const EL1T: u64 = 4;
const EL1H: u64 = 5;
/// EL1 on its own stack, with every exception masked.
pub(crate) const PSTATE_ENTRY: u64 = 0x3c0 | EL1H;

fn class(syndrome: u32) -> u32 {
    syndrome >> 26
}

pub fn instruction_len(syndrome: u32) -> u64 {
    if syndrome & INSTRUCTION_IS_32_BITS != 0 { 4 } else { 2 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    WaitForInterrupt,
    WaitForEvent,
    SecureCall { immediate: u32 },
    SystemRegister(RegisterAccess),
    Other,
}

impl Trap {
    pub fn decode(syndrome: u32) -> Self {
        match class(syndrome) {
            CLASS_WAIT if syndrome & 1 == 0 => Self::WaitForInterrupt,
            CLASS_WAIT => Self::WaitForEvent,
            CLASS_SMC => Self::SecureCall { immediate: syndrome & 0xffff },
            CLASS_SYSTEM_REGISTER => Self::SystemRegister(RegisterAccess::decode(syndrome)),
            _ => Self::Other,
        }
    }
}

/// A load or store of one general register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub is_write: bool,
    pub size: usize,
    /// The register's index in a [`Frame`], or none for the zero register.
    pub register: Option<usize>,
    sign_extends: bool,
    is_64_bit: bool,
}

impl Access {
    /// None for what the syndrome does not describe: pairs, write-back, vectors and fetches.
    pub fn decode(syndrome: u32) -> Option<Self> {
        let described = syndrome & (SYNDROME_IS_VALID | DURING_TABLE_WALK) == SYNDROME_IS_VALID;
        (class(syndrome) == CLASS_DATA_ABORT && described).then(|| Self {
            is_write: syndrome & IS_WRITE != 0,
            size: 1 << (syndrome >> 22 & 3),
            register: Frame::operand(syndrome >> 16),
            sign_extends: syndrome & 1 << 21 != 0,
            is_64_bit: syndrome & 1 << 15 != 0,
        })
    }

    /// The bits of `value` that the access moves.
    pub fn truncate(self, value: u64) -> u64 {
        value & u64::MAX >> (64 - 8 * self.size)
    }

    /// What the register holds after loading `value`.
    pub fn extend(self, value: u64) -> u64 {
        let unused = 64 - 8 * self.size;
        let signed = ((value << unused).cast_signed() >> unused).cast_unsigned();
        let value = if self.sign_extends { signed } else { self.truncate(value) };
        if self.is_64_bit { value } else { low32(value).into() }
    }
}

pub(crate) fn is_aarch32(frame: &Frame) -> bool {
    frame.0[Frame::PSTATE] & PSTATE_AARCH32 != 0
}

/// True for the state of a 64-bit program, as against its kernel's.
pub(crate) fn is_program(pstate: u64) -> bool {
    pstate & PSTATE_MODE == EL0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exception {
    Undefined,
    /// A program that is being stepped has run one instruction.
    Step,
    /// What hardware raises for an address where nothing answers.
    ExternalAbort {
        address: u64,
        syndrome: u32,
    },
}

/// Makes the vCPU take `exception` at its own vectors. False if it cannot, because the fault is
/// in the very vector that it would go to.
pub(crate) fn raise(kernel: &mut impl Kernel, vcpu: usize, exception: Exception) -> bool {
    let mut registers = [0; Frame::PSTATE + 1];
    kernel.read_registers(vcpu, &mut registers);
    let (pc, pstate) = (registers[Frame::PC], registers[Frame::PSTATE]);
    let (vector, from_el1) = match pstate & PSTATE_MODE {
        EL1T => (0, true),
        EL1H => (0x200, true),
        mode if mode & PSTATE_AARCH32 == 0 => (0x400, false),
        _ => (0x600, false),
    };
    let handler = kernel.read_system_register(vcpu, SystemRegister::Vbar).wrapping_add(vector);
    if from_el1 && handler == pc {
        return false;
    }
    let syndrome = match exception {
        Exception::Undefined => INSTRUCTION_IS_32_BITS,
        Exception::Step => CLASS_STEP << 26 | INSTRUCTION_IS_32_BITS | DEBUG_EXCEPTION,
        Exception::ExternalAbort { address, syndrome } => {
            // seL4 reports only the guest-physical address, so FAR is marked as not valid.
            kernel.write_system_register(vcpu, SystemRegister::Far, address);
            let (class, kept) = match class(syndrome) {
                CLASS_DATA_ABORT => (CLASS_DATA_ABORT, syndrome & IS_WRITE),
                _ => (CLASS_FETCH_ABORT, 0),
            };
            let class = class | u32::from(from_el1);
            class << 26 | INSTRUCTION_IS_32_BITS | FAR_IS_INVALID | kept | EXTERNAL_ABORT
        }
    };
    kernel.write_system_register(vcpu, SystemRegister::Esr, syndrome.into());
    kernel.write_system_register(vcpu, SystemRegister::Elr, pc);
    kernel.write_system_register(vcpu, SystemRegister::Spsr, pstate);
    (registers[Frame::PC], registers[Frame::PSTATE]) = (handler, PSTATE_ENTRY);
    kernel.write_registers(vcpu, &registers, true);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_extend_as_the_instruction_says() {
        let ldrsb_w3 = Access::decode(0x9323_0007).unwrap();
        assert_eq!((ldrsb_w3.register, ldrsb_w3.extend(0x1280)), (Some(6), 0xffff_ff80));
        let ldrsh_x0 = Access::decode(0x9360_8007).unwrap();
        assert_eq!(ldrsh_x0.extend(0x8000), 0xffff_ffff_ffff_8000);
        let ldrb_w0 = Access::decode(0x9300_0007).unwrap();
        assert_eq!(ldrb_w0.extend(0x1280), 0x80);
    }

    #[test]
    fn a_store_of_the_zero_register_reads_no_register() {
        let access = Access::decode(0x939f_004f).unwrap();
        assert_eq!((access.is_write, access.size, access.register), (true, 4, None));
    }

    #[test]
    fn pairs_table_walks_and_fetches_are_not_accesses() {
        for syndrome in [0x9200_0047, 0x9380_0087, 0x8200_0007] {
            assert_eq!(Access::decode(syndrome), None);
        }
    }

    #[test]
    fn every_general_register_has_its_own_place_in_a_frame() {
        let mut places: [usize; 31] = core::array::from_fn(Frame::x);
        assert_eq!((places[16], places[29], places[9], places[19]), (12, 15, 17, 24));
        places.sort_unstable();
        assert!(places.into_iter().eq(3..Frame::LEN));
    }
}
