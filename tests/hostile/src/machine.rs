//! The least that a guest needs: an entry point, vectors that skip whatever faults, and a UART.
#![expect(unsafe_code, reason = "it is all instructions that a guest should not run")]

use core::arch::{asm, global_asm};

pub const DISTRIBUTOR: u64 = 0x0800_0000;
pub const CPU_INTERFACE: u64 = 0x0801_0000;
pub const UART: u64 = 0x0900_0000;
pub const WATCHDOG: u64 = 0x0906_0000;
pub const VIRTIO: u64 = 0x0a00_0000;
/// RAM that the program does not use.
pub const SCRATCH: u64 = 0x4080_0000;

/// What the registers that [`main`] cannot see held at the entry point: x1 to x30 together, the
/// stack pointer, the vector base, and the four that an exception writes.
pub const ENTRY_STATE: u64 = 0x4040_0000;
pub const ENTRY_STATE_WORDS: u64 = 7;

unsafe extern "C" {
    safe fn main() -> !;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        secure_call(0x8400_0008, 0);
    }
}

global_asm!(
    ".section .header, \"ax\"",
    ".global _start",
    "_start: b 1f",
    ".skip 52",
    ".ascii \"ARM\\x64\"",
    ".skip 4",
    "1:  mov x0, #{state}",
    ".irp n, 2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30",
    "    orr x1, x1, x\\n",
    ".endr",
    "    mov x2, sp",
    "    mov sp, x0",
    "    stp x1, x2, [x0], #16",
    ".irp register, vbar_el1, elr_el1, spsr_el1, esr_el1, far_el1",
    "    mrs x1, \\register",
    "    str x1, [x0], #8",
    ".endr",
    // With a second vCPU, the program runs there: PSCI's CPU_ON, and if that succeeds, CPU_OFF.
    "    ldr w0, =0xc4000003",
    "    mov x1, #1",
    "    adr x2, _start",
    "    smc #0",
    "    cbnz x0, 3f",
    "    ldr w0, =0x84000002",
    "    smc #0",
    "3:  adr x0, 2f",
    "    msr vbar_el1, x0",
    "    b {main}",
    ".balign 0x800",
    "2:  .skip 0x200",
    "    str x0, [sp, #-16]!",
    "    mrs x0, esr_el1",
    "    lsr x0, x0, #26",
    // After a call to where there is no code, return. Else go on with the next instruction.
    "    cmp x0, #0x21",
    "    mrs x0, elr_el1",
    "    add x0, x0, #4",
    "    csel x0, x30, x0, eq",
    "    msr elr_el1, x0",
    "    ldr x0, [sp], #16",
    "    eret",
    main = sym main,
    state = const ENTRY_STATE,
);

/// The vectors change the flags, which these blocks say by not preserving them.
pub fn write(address: u64, width: u64, value: u64) {
    // SAFETY: no caller names the program's own memory.
    unsafe {
        match width {
            1 => asm!("strb {:w}, [{}]", in(reg) value, in(reg) address),
            2 => asm!("strh {:w}, [{}]", in(reg) value, in(reg) address),
            4 => asm!("str {:w}, [{}]", in(reg) value, in(reg) address),
            _ => asm!("str {}, [{}]", in(reg) value, in(reg) address),
        }
    }
}

pub fn read(address: u64, width: u64) -> u64 {
    let mut value = 0;
    // SAFETY: a read changes no memory.
    unsafe {
        match width {
            1 => asm!("ldrsb {:w}, [{}]", inout(reg) value, in(reg) address),
            2 => asm!("ldrsh {}, [{}]", inout(reg) value, in(reg) address),
            4 => asm!("ldr {:w}, [{}]", inout(reg) value, in(reg) address),
            _ => asm!("ldr {}, [{}]", inout(reg) value, in(reg) address),
        }
    }
    value
}

pub fn print(text: &[u8]) {
    for &byte in text {
        while read(UART + 0x18, 4) & 1 << 5 != 0 {}
        write(UART, 4, byte.into());
    }
}

pub struct Console;

impl core::fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> core::fmt::Result {
        print(text.as_bytes());
        Ok(())
    }
}

pub fn key() -> Option<u8> {
    (read(UART + 0x18, 4) & 1 << 4 == 0).then(|| read(UART, 4).to_le_bytes()[0])
}

pub fn secure_call(function: u64, argument: u64) {
    // SAFETY: a call changes only registers that a function may.
    unsafe {
        asm!("smc #0", in("x0") function, in("x1") argument, in("x2") argument, clobber_abi("C"))
    };
}

/// The same with other immediates, which the calling convention reserves.
pub fn odd_calls(function: u64) {
    // SAFETY: as above.
    unsafe {
        asm!(
            ".irp immediate, 1, 0x4a48, 0xffff",
            "mov x0, x20",
            "smc #\\immediate",
            "mov x0, x20",
            "mov x7, x20",
            "hvc #\\immediate",
            ".endr",
            in("x20") function,
            clobber_abi("C"),
        )
    };
}

pub fn hypercall(number: u64, argument: u64) {
    // SAFETY: as above.
    unsafe {
        asm!("hvc #0", in("x7") number, in("x0") argument, in("x1") argument, in("x6") argument, clobber_abi("C"))
    };
}

pub fn set_physical_timer(control: u64) {
    // SAFETY: the timer does not affect memory.
    unsafe { asm!("msr cntp_cval_el0, xzr", "msr cntp_ctl_el0, {}", in(reg) control) };
}

pub fn sleep(ticks: u64) {
    // SAFETY: as above. Interrupts are masked, so the timer only ends the wait.
    unsafe {
        asm!("msr cntv_tval_el0, {}", "msr cntv_ctl_el0, {}", "wfi", "msr cntv_ctl_el0, xzr", in(reg) ticks, in(reg) 1u64)
    };
}

/// What a syndrome cannot describe.
pub fn odd_instructions(address: u64) {
    // SAFETY: no caller names the program's own memory.
    unsafe {
        asm!(
            "ldp x1, x2, [x0]",
            "stp x1, x2, [x0]",
            "ldxr w1, [x0]",
            "stxr w2, w1, [x0]",
            "ldar w1, [x0]",
            "dc civac, x0",
            "dc zva, x0",
            "ic ivau, x0",
            "at s1e1r, x0",
            "blr x0",
            "ldr w1, [x0], #4",
            "str w1, [x0, #4]!",
            "dc isw, xzr",
            "wfe",
            inout("x0") address => _,
            clobber_abi("C"),
        );
    }
}
