//! Limits on the bytes and the requests that a queue moves each second.

use std::time::{Duration, Instant};

use service_manifest::Limits;

/// What an idle queue may save up. It also covers the time for which the relay was not scheduled.
const BURST: Duration = Duration::from_millis(100);

pub struct Meter {
    limits: Limits,
    /// When all that has been charged will have been paid for, in bytes and in requests.
    paid_at: [Instant; 2],
}

impl Meter {
    /// It has nothing saved up at `start`.
    pub fn new(limits: Limits, start: Instant) -> Self {
        Self { limits, paid_at: [start; 2] }
    }

    /// How long until all that has been charged is paid for, if it is not.
    pub fn debt(&self, now: Instant) -> Option<Duration> {
        self.paid_at.iter().max()?.checked_duration_since(now).filter(|debt| !debt.is_zero())
    }

    pub fn charge(&mut self, bytes: u32, now: Instant) {
        let costs = [(bytes, self.limits.bytes_per_second), (1, self.limits.requests_per_second)];
        for (paid_at, (amount, rate)) in self.paid_at.iter_mut().zip(costs) {
            if let Some(rate) = rate {
                let start = now.checked_sub(BURST).map_or(*paid_at, |oldest| oldest.max(*paid_at));
                *paid_at = start + Duration::from_nanos(u64::from(amount) * 1_000_000_000 / rate);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many requests pass in the ten seconds after an idle minute.
    fn passed(bytes_per_second: u64, requests_per_second: u64, size: u32) -> usize {
        let limits = Limits {
            bytes_per_second: bytes_per_second.try_into().ok(),
            requests_per_second: requests_per_second.try_into().ok(),
        };
        let mut meter = Meter::new(limits, Instant::now());
        let mut now = Instant::now() + Duration::from_secs(60);
        let end = now + Duration::from_secs(10);
        let next = || {
            meter.charge(size, now);
            now += meter.debt(now).unwrap_or_default();
            Some(now)
        };
        std::iter::from_fn(next).take_while(|&time| time <= end).count()
    }

    #[test]
    fn the_tighter_limit_holds_and_idle_time_saves_up_little() {
        assert_eq!(passed(1_000_000, 0, 10_000), 1010);
        assert_eq!(passed(1_000_000, 50, 10_000), 505);
        assert_eq!(passed(1_000_000, 50, 100_000), 101);
    }
}
