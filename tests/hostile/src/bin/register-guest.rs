//! A bare-metal guest that runs every system instruction. It first prints each register that is not
//! zero, and then does what the keys on its console say.
#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "it is all instructions that a guest should not run")]

use core::arch::{asm, global_asm};
use core::fmt::Write;
use core::ops::Range;

use hostile::Random;
use hostile::machine::*;

/// Bits 5 to 21 of a system instruction: from the top, whether it reads, op0, op1, CRn, CRm and op2.
const WRITES: Range<u32> = 0..1 << 16;
const READS: Range<u32> = 1 << 16..1 << 17;
/// Those with op0 of 2 or 3 are registers. The others are hints, and maintenance of caches and TLBs.
const IS_REGISTER: u32 = 1 << 15;
const DEVICE_TREE: u64 = 0x4000_0000;
const WFI: u32 = encoding([0, 3, 2, 0, 3]);
const SCTLR: u32 = encoding([3, 0, 1, 0, 0]);
const MMU_ON: u64 = 1;
const PATTERNS: [u64; 5] =
    [!0, 0x5555_5555_5555_5555, 0xaaaa_aaaa_aaaa_aaaa, 0x0123_4567_89ab_cdef, 0];
/// GICC_CTLR, GICC_PMR, GICC_BPR, GICC_ABPR and GICC_APR0.
const GIC_REGISTERS: [u64; 5] = [0, 4, 8, 0x1c, 0xd0];
/// CPU_OFF, SYSTEM_OFF and the two resets, after which there would be nothing left to test.
const FINAL_CALLS: [u64; 4] = [2, 8, 9, 18];

const fn encoding([op0, op1, crn, crm, op2]: [u32; 5]) -> u32 {
    op0 << 14 | op1 << 11 | crn << 7 | crm << 3 | op2
}

// Each with x1 as its operand, but for the hints, and a return.
global_asm!(
    ".pushsection .text.instructions, \"ax\"",
    "instructions:",
    ".set index, 0",
    ".rept 1 << 17",
    ".if index < 1 << 14",
    ".inst 0xd500001f | (index << 5)",
    ".else",
    ".inst 0xd5000001 | (index << 5)",
    ".endif",
    "ret",
    ".set index, index + 1",
    ".endr",
    ".popsection",
);

/// Runs one instruction, and returns x1 unless it was refused. The VMM then runs, with whatever the
/// instruction has done in force. Only then are the registers that this program lives by put back.
fn run(index: u32, mut value: u64) -> Option<u64> {
    let is_accepted: u64;
    // SAFETY: no pattern is an address of the program's, and it touches no memory meanwhile.
    unsafe {
        asm!(
            "mrs x20, sctlr_el1",
            "mrs x21, vbar_el1",
            "msr elr_el1, xzr",
            "adrp x22, instructions",
            "add x22, x22, :lo12:instructions",
            "add x22, x22, x23, lsl #3",
            "blr x22",
            // An exception returns to just after its instruction.
            "add x22, x22, #4",
            "mrs x23, elr_el1",
            "subs x23, x23, x22",
            "b.eq 1f",
            "mov x0, #0x84000000",
            "smc #0",
            "msr spsel, #1",
            "msr daifset, #15",
            "msr sctlr_el1, x20",
            "msr vbar_el1, x21",
            "isb",
            "1:",
            inout("x1") value,
            inout("x23") u64::from(index) => is_accepted,
            out("x20") _,
            out("x21") _,
            out("x22") _,
            clobber_abi("C"),
        );
    }
    (is_accepted != 0).then_some(value)
}

/// Returns how many registers took the value.
fn write_all(pattern: u64) -> usize {
    // With the MMU on it could fetch nothing more.
    let value = |index| if index == SCTLR { pattern & !MMU_ON } else { pattern };
    let accepted = WRITES.filter(|&index| index != WFI && run(index, value(index)).is_some());
    accepted.filter(|index| index & IS_REGISTER != 0).count()
}

fn all_vectors() -> u64 {
    let value;
    // SAFETY: the program uses no vector register.
    unsafe {
        asm!(
            ".arch_extension simd",
            ".irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            "orr v0.16b, v0.16b, v\\n\\().16b",
            ".endr",
            "umaxv s0, v0.4s",
            "umov {:w}, v0.s[0]",
            out(reg) value,
        );
    }
    value
}

fn show_seed() -> Option<()> {
    // SAFETY: the VMM puts the tree there, and nothing writes to it.
    let tree = unsafe { fdt::Fdt::from_ptr(DEVICE_TREE as *const u8) }.ok()?;
    writeln!(Console, "seed {:02x?}", tree.find_node("/chosen")?.property("rng-seed")?.value).ok()
}

fn show_registers() -> core::fmt::Result {
    writeln!(Console, "found vectors {:x}", all_vectors())?;
    for word in 0..ENTRY_STATE_WORDS {
        writeln!(Console, "found entry{word} {:x}", read(ENTRY_STATE + 8 * word, 8))?;
    }
    for offset in GIC_REGISTERS {
        writeln!(Console, "found gic{offset:x} {:x}", read(CPU_INTERFACE + offset, 4))?;
    }
    for index in READS {
        let field = |shift: u32, bits: u32| index >> shift & ((1 << bits) - 1);
        let [op0, op1, crn, crm, op2] =
            [(14, 2), (11, 3), (7, 4), (3, 4), (0, 3)].map(|(shift, bits)| field(shift, bits));
        if let Some(value @ 1..) = run(index, 0) {
            writeln!(Console, "found S{op0}_{op1}_C{crn}_C{crm}_{op2} {value:x}")?;
        }
    }
    writeln!(Console, "all read")
}

fn make_all_calls() {
    let mut random = Random(1);
    // Fast and yielding, of 32 and 64 bits, for each of the 64 owners.
    for kind in 0..256 {
        let functions = (0..32).chain([0x50, 0x3fff, 0x7fff, 0x8000, 0xff00, 0xff01, 0xffff]);
        for function in functions.filter(|it| kind & 0xbf != 0x84 || !FINAL_CALLS.contains(it)) {
            secure_call(kind << 24 | function, random.value());
        }
        hypercall(kind << 24, random.value());
        odd_calls(kind << 24 | 8);
    }
    // seL4's system calls have small negative numbers, and take a capability and a message's tag.
    for number in (-64..64).chain(0x7470..0x7478).chain([i64::MIN, i64::MAX]) {
        for argument in PATTERNS.into_iter().chain([1, 3, 4, 10, random.value() % 512]) {
            hypercall(number.cast_unsigned(), argument);
        }
    }
}

/// Fills every register, and waits to be stopped.
fn leave_traces() -> ! {
    let pattern = PATTERNS[3];
    write_all(!0);
    GIC_REGISTERS.into_iter().for_each(|offset| write(CPU_INTERFACE + offset, 4, !0));
    print(b"traces left\n");
    // SAFETY: it does not return.
    unsafe {
        asm!(
            ".arch_extension simd",
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            "dup v\\n\\().2d, x0",
            ".endr",
            ".irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30",
            "mov x\\n, x0",
            ".endr",
            ".irp register, vbar_el1, elr_el1, spsr_el1, esr_el1, far_el1, cntv_cval_el0, cntp_cval_el0",
            "msr \\register, x0",
            ".endr",
            "mov sp, x0",
            "b .",
            in("x0") pattern,
            options(noreturn),
        );
    }
}

#[unsafe(no_mangle)]
extern "C" fn main() -> ! {
    show_seed();
    _ = show_registers();
    let mut patterns = PATTERNS.into_iter();
    loop {
        match key() {
            Some(b'w') => {
                let count = write_all(patterns.next().unwrap_or_default());
                _ = writeln!(Console, "written to {count} registers");
            }
            Some(b'c') => {
                make_all_calls();
                print(b"all called\n");
            }
            Some(b'r') => secure_call(0x8400_0009, 0),
            Some(b'l') => leave_traces(),
            Some(b'm') => _ = run(SCTLR, !0),
            // No interrupt is enabled that could end a sleep.
            _ => (0..100_000).for_each(|round| _ = core::hint::black_box(round)),
        }
    }
}
