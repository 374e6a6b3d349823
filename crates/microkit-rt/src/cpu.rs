//! The processor features that seL4 leaves to user level.

use core::arch::asm;

macro_rules! read_register {
    ($name:literal) => {{
        let value: u64;
        // SAFETY: reading a system register changes nothing.
        unsafe { asm!(concat!("mrs {}, ", $name), out(reg) value, options(nomem, nostack)) };
        value
    }};
}

pub fn counter() -> u64 {
    read_register!("cntpct_el0")
}

pub fn counter_frequency() -> u64 {
    read_register!("cntfrq_el0")
}

/// Arms the EL1 physical timer, on boards whose kernel exports it.
pub fn set_physical_timer(deadline: Option<u64>) {
    // SAFETY: the timer does not affect memory.
    unsafe {
        asm!(
            "msr cntp_cval_el0, {deadline}",
            "msr cntp_ctl_el0, {enable}",
            "isb",
            deadline = in(reg) deadline.unwrap_or(0),
            enable = in(reg) u64::from(deadline.is_some()),
            options(nomem, nostack),
        );
    }
}

/// The deadline of the EL1 physical timer, if that will interrupt.
pub fn physical_timer() -> Option<u64> {
    (read_register!("cntp_ctl_el0") & 3 == 1).then(|| read_register!("cntp_cval_el0"))
}

/// Writes `len` bytes at `address` out to memory and drops them from the data caches.
pub(crate) fn clean_and_invalidate(address: u64, len: u64) {
    let line = 4 << (read_register!("ctr_el0") >> 16 & 0xf);
    for line_address in (address & !(line as u64 - 1)..address + len).step_by(line) {
        // SAFETY: cleaning keeps the contents of memory.
        unsafe { asm!("dc civac, {}", in(reg) line_address, options(nostack)) };
    }
    // SAFETY: a barrier only orders.
    unsafe { asm!("dsb sy", options(nostack)) };
}

/// Faults, which stops this PD and tells its parent.
pub fn abort() -> ! {
    // SAFETY: it does not return.
    unsafe { asm!("udf #0", options(noreturn, nostack)) }
}
