//! The numbers of seL4 and Microkit that this crate is compiled with, under their names in C.

macro_rules! numbers {
    ($($constant:ident: $type:ty = $value:literal as $name:ident,)*) => {
        $(pub const $constant: $type = $value;)*

        /// A build compares each with the SDK's headers, and refuses an SDK that differs.
        pub const ASSUMED: &[(&str, i64)] = &[$((stringify!($name), $value),)*];
    };
}

numbers! {
    CALL: i64 = -1 as seL4_SysCall,
    REPLY_RECEIVE: i64 = -2 as seL4_SysReplyRecv,
    SEND_RECEIVE: i64 = -3 as seL4_SysNBSendRecv,
    SEND: i64 = -5 as seL4_SysSend,
    RECEIVE: i64 = -7 as seL4_SysRecv,
    YIELD: i64 = -11 as seL4_SysYield,
    MESSAGE_WORDS: usize = 120 as seL4_MsgMaxLength,

    UNKNOWN_SYSCALL: u64 = 2 as seL4_Fault_UnknownSyscall,
    MEMORY_FAULT: u64 = 6 as seL4_Fault_VMFault,
    VGIC_MAINTENANCE: u64 = 7 as seL4_Fault_VGICMaintenance,
    VCPU_FAULT: u64 = 8 as seL4_Fault_VCPUFault,
    VIRTUAL_PPI: u64 = 9 as seL4_Fault_VPPIEvent,
    SYSCALL_NUMBER_WORD: usize = 7 as seL4_UnknownSyscall_X7,
    SYSCALL_PC_WORD: usize = 8 as seL4_UnknownSyscall_FaultIP,

    NOTIFICATION_CAPS: u64 = 10 as BASE_OUTPUT_NOTIFICATION_CAP,
    IRQ_CAPS: u64 = 138 as BASE_IRQ_CAP,
    CHILD_THREAD_CAPS: u64 = 202 as BASE_TCB_CAP,
    VCPU_THREAD_CAPS: u64 = 266 as BASE_VM_TCB_CAP,
    VCPU_CAPS: u64 = 330 as BASE_VCPU_CAP,
}

// No header has these three.
pub const INPUT_CAP: u64 = 1;
pub const ADDRESS_SPACE_CAP: u64 = 3;
pub const REPLY_CAP: u64 = 4;
