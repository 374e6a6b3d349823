//! What a VMM has done, by cause.

use vm_control::COUNTERS;

/// In the order of [`COUNTERS`].
#[derive(Clone, Copy)]
pub enum Counter {
    MmioExits,
    WaitExits,
    TimerExits,
    CompletionExits,
    HypercallExits,
    OtherExits,
    Kicks,
    Interrupts,
    Alarms,
    Boots,
    Crashes,
    AwakeTicks,
    VmmTicks,
}

#[derive(Clone, Copy, Default)]
pub struct Counters(pub [u64; COUNTERS.len()]);

impl Counters {
    pub fn add(&mut self, counter: Counter, count: u64) {
        self.0[counter as usize] += count;
    }
}
