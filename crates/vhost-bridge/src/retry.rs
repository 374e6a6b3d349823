//! When to try a failing backend again, and when to stop trying.

use std::time::{Duration, Instant};

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// A backend that has served for this long, and owes no answer, has a clean record.
const PROVEN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Retry {
    failures: u32,
    /// The time that the failed attempts took.
    spent: Duration,
    serving_since: Option<Instant>,
}

impl Retry {
    pub fn started(&mut self) {
        self.serving_since.get_or_insert_with(Instant::now);
    }

    /// The backend has answered a request, so whatever stopped the earlier ones is past.
    pub fn answered(&mut self) {
        (self.failures, self.spent) = (0, Duration::ZERO);
    }

    /// The backend is running, and has no request waiting. Staying alive with one proves nothing.
    pub fn found_idle(&mut self) {
        if self.serving_since.is_some_and(|since| since.elapsed() >= PROVEN) {
            self.answered();
        }
    }

    /// A backend that is merely slow gets longer each time.
    pub fn patience(&self, first_seconds: u32) -> Duration {
        Duration::from_secs(first_seconds.into()) * (1 << self.failures.min(ATTEMPTS))
    }

    /// Records an attempt that failed after `took`, and returns the pause before the next, if any.
    /// Slow failures get fewer attempts, as a vCPU may be waiting.
    pub fn failed(&mut self, took: Duration, budget: Duration) -> Option<Duration> {
        self.serving_since = None;
        self.failures += 1;
        self.spent += took;
        (self.failures < ATTEMPTS && self.spent < budget)
            .then(|| FIRST_PAUSE * (1 << (self.failures - 1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_that_hangs_each_time_gets_longer_each_time_and_then_fails() {
        let (mut retry, mut waits) = (Retry::default(), Vec::new());
        while waits.len() < 9 {
            retry.serving_since = Instant::now().checked_sub(2 * PROVEN);
            waits.push(retry.patience(3).as_secs());
            if retry.failed(Duration::ZERO, PROVEN).is_none() {
                break;
            }
        }
        assert_eq!(waits, [3, 6, 12, 24, 48]);
    }
}
