//! System calls on seL4's MCS kernel.

use core::arch::asm;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::abi::*;

/// How many of a message's words travel in registers.
pub const FAST_WORDS: usize = 4;
pub const FIRST_CAP: usize = MESSAGE_WORDS + 1;
/// Added to a message's length, says that it carries that capability.
pub const WITH_CAP: usize = 1 << 7;

/// Set by the entry point.
pub static BUFFER: AtomicU64 = AtomicU64::new(0);

/// A received message. Words past the fast ones last only until the next system call.
pub struct Message {
    pub badge: u64,
    info: u64,
    pub fast: [u64; FAST_WORDS],
}

impl Message {
    pub fn label(&self) -> u64 {
        self.info >> 12
    }

    pub fn word(&self, index: usize) -> u64 {
        self.fast.get(index).copied().unwrap_or_else(|| buffer()[index].load(Relaxed))
    }
}

/// The IPC buffer after its tag: the message words, a spare word, and a capability to send.
pub fn buffer() -> &'static [AtomicU64; FIRST_CAP + 1] {
    // SAFETY: the Microkit tool maps the IPC buffer there for as long as the PD lives.
    unsafe { &*((BUFFER.load(Relaxed) + 8) as *const _) }
}

#[inline(always)]
fn syscall(
    number: i64,
    [cap, second_cap]: [u64; 2],
    label: u64,
    len: usize,
    fast: [u64; FAST_WORDS],
) -> Message {
    let mut message = Message { badge: cap, info: label << 12 | len as u64, fast };
    // SAFETY: the kernel changes only these registers and the IPC buffer, which is atomics.
    unsafe {
        asm!(
            "svc #0",
            inout("x0") message.badge,
            inout("x1") message.info,
            inout("x2") message.fast[0],
            inout("x3") message.fast[1],
            inout("x4") message.fast[2],
            inout("x5") message.fast[3],
            in("x6") REPLY_CAP,
            in("x7") number,
            in("x8") second_cap,
            options(nostack),
        );
    }
    message
}

/// Words past the fast ones must already be in the [`buffer`].
pub fn call(cap: u64, label: u64, len: usize, fast: [u64; FAST_WORDS]) -> Message {
    syscall(CALL, [cap, 0], label, len, fast)
}

pub fn signal(cap: u64) {
    syscall(SEND, [cap, 0], 0, 0, [0; _]);
}

/// Gives up the rest of this period's budget.
pub fn yield_budget() {
    syscall(YIELD, [0, 0], 0, 0, [0; _]);
}

pub fn receive() -> Message {
    syscall(RECEIVE, [INPUT_CAP, 0], 0, 0, [0; _])
}

pub fn signal_and_receive(cap: u64) -> Message {
    syscall(SEND_RECEIVE, [INPUT_CAP, cap], 0, 0, [0; _])
}

pub fn reply_and_receive() -> Message {
    syscall(REPLY_RECEIVE, [INPUT_CAP, 0], 0, 0, [0; _])
}
