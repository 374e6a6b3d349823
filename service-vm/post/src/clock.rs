//! Comparing this VM's clock with another's, and correcting it. Times are in nanoseconds.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::ClockId;

use crate::sys;

pub const SECOND: i64 = 1_000_000_000;
/// Linux slews by half a millisecond a second, so it would take minutes over more.
const LARGEST_SLEW: i64 = SECOND / 8;

/// Since 1970.
pub fn now() -> i64 {
    let time = ClockId::CLOCK_REALTIME.now().expect("Linux has this clock");
    time.tv_sec() * SECOND + time.tv_nsec()
}

/// What this VM's clock would have shown when the system counter was zero.
pub fn epoch() -> i64 {
    let sample = || {
        let (before, (ticks, frequency), after) = (now(), sys::counter(), now());
        let uptime = i128::from(ticks) * i128::from(SECOND) / i128::from(frequency);
        ((after - before).abs(), after - i64::try_from(uptime).unwrap_or(0))
    };
    // Another VM may have had the core during one of them.
    sample().min(sample()).min(sample()).1
}

/// Moves the clock forward by `change`: at once if that is large, and else gradually.
pub fn correct(change: i64) -> Result<()> {
    if change.unsigned_abs() <= LARGEST_SLEW.unsigned_abs() {
        return Ok(sys::slew(change / 1000)?);
    }
    sys::slew(0)?;
    let time = Duration::from_nanos(now().saturating_add(change).max(0).cast_unsigned());
    ClockId::CLOCK_REALTIME.set_time(time.into()).context("cannot set the clock")
}

/// Makes this VM's clock agree with the one that has `other` for its [`epoch`].
pub fn follow(other: i64) -> Result<()> {
    correct(other.saturating_sub(epoch()))
}
