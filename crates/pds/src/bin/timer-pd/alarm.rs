//! The boards' timers.

use microkit_rt::cpu;
use pds::mapped;
use vm_config::pd::Alarm;

// The BCM2711's system timer counts microseconds. The GPU uses channels 0 and 2.
const STATUS: u64 = 0x00;
const COUNT: u64 = 0x04;
const COMPARE_1: u64 = 0x10;
const MATCHED_1: u32 = 1 << 1;
const LONGEST_MICROSECONDS: u32 = 1 << 30;

/// Lowers the interrupt, and raises it again at `deadline`, or earlier.
pub fn set(alarm: Alarm, deadline: Option<u64>) {
    match alarm {
        Alarm::ArmPhysical => cpu::set_physical_timer(deadline),
        Alarm::BcmSystemTimer { address } => {
            let timer = mapped::device(address);
            timer.write(STATUS, MATCHED_1);
            let Some(deadline) = deadline else { return };
            let ticks = deadline.saturating_sub(cpu::counter());
            let delay = ticks.saturating_mul(1_000_000).div_ceil(cpu::counter_frequency());
            let mut delay = delay.try_into().unwrap_or(u32::MAX).clamp(2, LONGEST_MICROSECONDS);
            // It matches only on equality, so a value that has passed would ring in 71 minutes.
            while delay <= LONGEST_MICROSECONDS {
                let start = timer.read(COUNT);
                timer.write(COMPARE_1, start.wrapping_add(delay));
                if timer.read(COUNT).wrapping_sub(start) < delay {
                    return;
                }
                delay *= 2;
            }
        }
    }
}
