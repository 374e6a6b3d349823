//! A PD's entry point and event loop.

use core::arch::global_asm;

use crate::ipc::{self, Message};
use crate::{Channel, abi};

const BADGE_IS_FAULT: u64 = 1 << 62;

// The tool puts the IPC buffer one guard page above the stack, and patches the `microkit_`
// symbols, which must exist although nothing here reads them.
global_asm!(
    ".section .text._start, \"ax\"",
    ".global _start",
    "_start:",
    "    add x0, sp, #0x1000",
    "    adrp x1, {buffer}",
    "    str x0, [x1, :lo12:{buffer}]",
    "    b microkit_main",
    ".section .data.microkit, \"awR\"",
    ".macro patched name, size",
    "    .global \\name",
    "    .balign 8",
    "    \\name: .zero \\size",
    "    .size \\name, \\size",
    ".endm",
    "patched microkit_name, 64",
    "patched microkit_passive, 1",
    "patched microkit_irqs, 8",
    "patched microkit_notifications, 8",
    "patched microkit_pps, 8",
    "patched microkit_ioports, 8",
    buffer = sym ipc::BUFFER,
);

/// Makes the value of `$init`, a [`Handler`], the PD's program.
#[macro_export]
macro_rules! protection_domain {
    ($init:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn microkit_main() -> ! {
            $crate::run($init)
        }
    };
}

/// Why a vCPU or a child PD stopped.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Memory {
        pc: u64,
        address: u64,
        syndrome: u64,
    },
    Vcpu {
        syndrome: u64,
    },
    UnknownSyscall {
        pc: u64,
        number: u64,
    },
    VgicMaintenance {
        list_register: u64,
    },
    VirtualPpi,
    /// A capability fault or an undefined instruction.
    Other {
        pc: u64,
    },
}

impl Fault {
    fn decode(message: &Message) -> Self {
        let [first, second, _, fourth] = message.fast;
        match message.label() {
            abi::UNKNOWN_SYSCALL => Self::UnknownSyscall {
                pc: message.word(abi::SYSCALL_PC_WORD),
                number: message.word(abi::SYSCALL_NUMBER_WORD),
            },
            abi::MEMORY_FAULT => Self::Memory { pc: first, address: second, syndrome: fourth },
            abi::VGIC_MAINTENANCE => Self::VgicMaintenance { list_register: first },
            abi::VCPU_FAULT => Self::Vcpu { syndrome: first },
            abi::VIRTUAL_PPI => Self::VirtualPpi,
            _ => Self::Other { pc: first },
        }
    }
}

pub enum Reply {
    /// Leave the sender blocked. The next receive cancels its wait.
    None,
    Empty,
}

pub trait Handler {
    /// `channels` has one bit for each channel that was signalled.
    fn notified(&mut self, channels: u64);

    fn faulted(&mut self, _child: usize, _fault: Fault) -> Reply {
        Reply::None
    }

    /// A channel to signal as this PD goes to sleep, which spares a switch back to it.
    fn take_last_signal(&mut self) -> Option<Channel> {
        None
    }
}

pub fn run(mut handler: impl Handler) -> ! {
    let mut message = ipc::receive();
    loop {
        let reply = if message.badge & BADGE_IS_FAULT != 0 {
            handler.faulted((message.badge & 0x3f) as usize, Fault::decode(&message))
        } else {
            handler.notified(message.badge);
            Reply::None
        };
        message = match (reply, handler.take_last_signal()) {
            (Reply::None, None) => ipc::receive(),
            (Reply::None, Some(channel)) => ipc::signal_and_receive(channel.notification()),
            (Reply::Empty, last) => {
                last.into_iter().for_each(Channel::notify);
                ipc::reply_and_receive()
            }
        };
    }
}
