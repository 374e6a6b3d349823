//! The board's time. The caretaker's clock is the board's, and it posts that for every other VM.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use post::clock::{self, SECOND};
use rsntp::SntpClient;
use serde::{Deserialize, Serialize};

use super::{Board, lasting, read_json, replace};

const LEASE_FILE: &str = "time.json";
/// A power cut moves a board without a clock forward by this much at most. Each half of it costs
/// one small write.
const LEASE: i64 = 600 * SECOND;
/// A real-time clock shows whole seconds, and so may be behind.
const ROUNDING: i64 = 3 * SECOND;
/// The other VMs may run this long without the caretaker, before the keeper has stopped them.
const UNATTENDED: i64 = 240 * SECOND;
const FIRST_NTP_PAUSE: Duration = Duration::from_secs(1);
/// As public servers ask.
const NTP_PAUSE: Duration = Duration::from_secs(256);

/// On the card: no VM has seen a time after `until`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Lease {
    from: i64,
    until: i64,
    /// What the board's own clock showed at `from`, if it has one.
    rtc: Option<i64>,
    /// The caretaker wrote it as it shut down.
    pub is_last: bool,
}

fn read_rtc() -> Option<i64> {
    let seconds = std::fs::read_to_string("/sys/class/rtc/rtc0/since_epoch").ok()?;
    Some(seconds.trim().parse::<i64>().ok()? * SECOND)
}

impl Lease {
    /// The time now, if the board's own clock has gone on since the lease was taken.
    fn time_by_rtc(self) -> Option<i64> {
        let (then, now) = self.rtc.zip(read_rtc()).filter(|(then, now)| now >= then)?;
        // Or the rounding would add up, from one boot to the next.
        let lead = Some(self.from - then).filter(|lead| lead.abs() > ROUNDING);
        Some(now + lead.unwrap_or(0))
    }

    fn holds(self) -> bool {
        let now = clock::now();
        let was_set = self.time_by_rtc().is_some_and(|time| (now - time).abs() > 2 * ROUNDING);
        (self.from..self.until - LEASE / 2).contains(&now) && !was_set
    }

    /// For the board's start.
    pub fn restore_time(self) -> Result<()> {
        let now = clock::now();
        clock::correct(self.time_by_rtc().unwrap_or(self.until.max(now)) - now)
    }

    pub fn read() -> Result<Option<Self>> {
        read_json(lasting(LEASE_FILE))
    }

    fn take(length: i64, is_last: bool) -> Result<Self> {
        let from = clock::now();
        let lease = Self { from, until: from + length, rtc: read_rtc(), is_last };
        replace(&lasting(LEASE_FILE), &serde_json::to_vec(&lease)?).map(|()| lease)
    }
}

impl Board {
    /// The lease comes first, so that it covers what the VMs are told.
    pub(super) fn publish_time(&self, lease: &mut Option<Lease>) -> Result<()> {
        let renewed = match lease.is_some_and(Lease::holds) {
            true => Ok(()),
            false => Lease::take(LEASE, false).map(|new| *lease = Some(new)),
        };
        let epoch = clock::epoch();
        self.notices.iter().for_each(|notice| notice.post(epoch));
        renewed
    }

    pub(super) fn end_lease(&self) -> Result<()> {
        Lease::take(if self.is_stopping() { ROUNDING } else { UNATTENDED }, true).map(drop)
    }

    /// Never returns.
    pub(super) fn follow_time_servers(&self) {
        let (mut pause, mut has_complained) = (FIRST_NTP_PAUSE, false);
        loop {
            let mut answers = self.manifest.time_servers.iter().map(|server| ask(server));
            let first = answers.next().expect("there is a server");
            let answer = first.or_else(|error| answers.find_map(Result::ok).ok_or(error));
            match answer.and_then(clock::correct) {
                Ok(()) => (pause, has_complained) = (NTP_PAUSE, false),
                // The network may not be up at first.
                Err(error) if pause > 16 * FIRST_NTP_PAUSE && !has_complained => {
                    store::say(format_args!("trestlectl: {error:#}"));
                    has_complained = true;
                }
                Err(_) => {}
            }
            sleep(pause);
            pause = NTP_PAUSE.min(2 * pause);
        }
    }
}

/// How far the server's clock is ahead of ours.
fn ask(server: &str) -> Result<i64> {
    let answer = SntpClient::new().synchronize(server);
    let lead = answer.with_context(|| format!("no time from {server}"))?.clock_offset();
    let nanoseconds = i64::try_from(lead.abs_as_std_duration()?.as_nanos())?;
    Ok(nanoseconds * i64::from(lead.signum()))
}
