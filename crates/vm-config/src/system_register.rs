//! The system registers of a vCPU that its VMM reads or writes through the kernel.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SystemRegister {
    Sctlr,
    Ttbr0,
    Ttbr1,
    Tcr,
    Esr,
    Far,
    Vbar,
    Mpidr,
    Elr,
    Spsr,
    TimerControl,
    TimerDeadline,
}

/// The kernel's number for each [`SystemRegister`]. These differ between seL4's releases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegisterNumbers(pub [u64; RegisterNumbers::NAMES.len()]);

impl RegisterNumbers {
    /// What libsel4 calls them, in the order of [`SystemRegister`].
    pub const NAMES: [&str; 12] = [
        "seL4_VCPUReg_SCTLR",
        "seL4_VCPUReg_TTBR0",
        "seL4_VCPUReg_TTBR1",
        "seL4_VCPUReg_TCR",
        "seL4_VCPUReg_ESR",
        "seL4_VCPUReg_FAR",
        "seL4_VCPUReg_VBAR",
        "seL4_VCPUReg_VMPIDR_EL2",
        "seL4_VCPUReg_ELR_EL1",
        "seL4_VCPUReg_SPSR_EL1",
        "seL4_VCPUReg_CNTV_CTL",
        "seL4_VCPUReg_CNTV_CVAL",
    ];

    pub fn of(&self, register: SystemRegister) -> u64 {
        self.0[register as usize]
    }
}
