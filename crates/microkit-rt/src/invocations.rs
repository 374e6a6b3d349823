use serde::{Deserialize, Serialize};

/// seL4's invocation labels, which depend on the kernel's configuration. The field names are
/// those of the SDK's `invocations_all.json`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Invocations {
    #[serde(rename = "TCBReadRegisters")]
    pub read_registers: u64,
    #[serde(rename = "TCBWriteRegisters")]
    pub write_registers: u64,
    #[serde(rename = "TCBSetPriority")]
    pub set_priority: u64,
    #[serde(rename = "TCBSuspend")]
    pub suspend: u64,
    #[serde(rename = "TCBResume")]
    pub resume: u64,
    #[serde(rename = "IRQAckIRQ")]
    pub ack_irq: u64,
    #[serde(rename = "ARMVCPUInjectIRQ")]
    pub inject_irq: u64,
    #[serde(rename = "ARMVCPUReadReg")]
    pub read_system_register: u64,
    #[serde(rename = "ARMVCPUWriteReg")]
    pub write_system_register: u64,
    #[serde(rename = "ARMVCPUAckVPPI")]
    pub ack_vppi: u64,
    #[serde(rename = "ARMVSpaceUnify_Instruction")]
    pub unify_instructions: u64,
}
