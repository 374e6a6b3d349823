//! What a VMM has done, by cause.

use core::fmt;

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
}

const NAMES: [&str; 9] = [
    "mmio-exits",
    "wait-exits",
    "timer-exits",
    "completion-exits",
    "hypercall-exits",
    "other-exits",
    "kicks",
    "interrupts",
    "alarms",
];

#[derive(Default)]
pub struct Counters([u64; NAMES.len()]);

impl Counters {
    pub fn add(&mut self, counter: Counter, count: u64) {
        self.0[counter as usize] += count;
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        NAMES.iter().zip(self.0).try_for_each(|(name, count)| write!(f, " {name}={count}"))
    }
}
