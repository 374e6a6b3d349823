//! The system registers that seL4 does not switch between VMs, and so traps.

use crate::Frame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// `MDSCR_EL1`, which switches stepping on.
    DebugControl,
    /// One of the performance monitor's. It reads as zero and ignores writes.
    Monitor,
    /// The same, but only a kernel may use it.
    Blank,
    /// Using it is an undefined instruction.
    Absent,
}

/// An `mrs` or `msr` (Arm ARM, ESR_EL2 with exception class 0x18).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterAccess {
    pub register: Register,
    pub is_read: bool,
    /// The general register's index in a [`Frame`], or none for the zero register.
    pub operand: Option<usize>,
}

impl RegisterAccess {
    pub fn decode(syndrome: u32) -> Self {
        let field = |shift: u32, bits: u32| syndrome >> shift & ((1 << bits) - 1);
        let (op0, op1, op2) = (field(20, 2), field(14, 3), field(17, 3));
        let (crn, crm) = (field(10, 4), field(1, 4));
        let register = match (op0, op1, crn, crm, op2) {
            (2, 0, 0, 2, 2) => Register::DebugControl,
            (3, _, 9, 12..=14, _) | (3, 3, 14, 8..=15, _) => Register::Monitor,
            // Debug and trace.
            (2, ..) => Register::Blank,
            // ACTLR_EL1, and those that a processor's maker defines.
            (3, 0, 1, 0, 1) | (3, _, 11 | 15, _, _) => Register::Blank,
            // Error records, limited ordering regions and GMID_EL1. Zero says that there are none.
            (3, 0, 5, 3..=5, _) | (3, 0, 10, 4, _) | (3, 1, 0, 0, 4) => Register::Blank,
            // A GICv3's group 0, and the activity monitors.
            (3, 0, 12, 8, _) | (3, 3, 13, 2..=15, _) => Register::Blank,
            _ => Register::Absent,
        };
        Self { register, is_read: syndrome & 1 != 0, operand: Frame::operand(syndrome >> 5) }
    }
}
