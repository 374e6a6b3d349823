//! When to try a failing backend again, and when to stop trying.

use std::time::{Duration, Instant};

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// A backend that has served for this long starts with a clean record.
const PROVEN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Retry {
    failures: u32,
    /// The time that the failed attempts took.
    spent: Duration,
    serving_since: Option<Instant>,
}

impl Retry {
    pub fn succeeded(&mut self) {
        self.serving_since.get_or_insert_with(Instant::now);
    }

    /// A disk that is merely slow gets longer each time.
    pub fn patience(&self, first: Duration) -> Duration {
        first * (1 << self.failures.min(ATTEMPTS))
    }

    /// Records an attempt that failed after `took`, and returns the pause before the next, if any.
    /// Slow failures get fewer attempts, as a vCPU may be waiting.
    pub fn failed(&mut self, took: Duration, budget: Duration) -> Option<Duration> {
        if self.serving_since.take().is_some_and(|since| since.elapsed() >= PROVEN + took) {
            *self = Self::default();
        }
        self.failures += 1;
        self.spent += took;
        (self.failures < ATTEMPTS && self.spent < budget)
            .then(|| FIRST_PAUSE * (1 << (self.failures - 1)))
    }
}
