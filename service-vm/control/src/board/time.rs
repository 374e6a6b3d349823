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
    /// The caretaker wrote it as it shut down.
    pub is_last: bool,
}

impl Lease {
    pub fn read() -> Result<Option<Self>> {
        read_json(lasting(LEASE_FILE)?)
    }

    fn take(length: i64, is_last: bool) -> Result<Self> {
        let from = clock::now();
        let lease = Self { from, until: from + length, is_last };
        replace(&lasting(LEASE_FILE)?, &serde_json::to_vec(&lease)?).map(|()| lease)
    }
}

impl Board {
    pub(super) fn restore_time(&self, lease: Option<Lease>) -> Result<()> {
        let now = clock::now();
        let has_kept_time = |lease: &Lease| self.manifest.has_rtc && now >= lease.from;
        let needed = lease.filter(|lease| !has_kept_time(lease) && lease.until > now);
        needed.map_or(Ok(()), |lease| clock::correct(lease.until - now))
    }

    /// The lease comes first, so that it covers what the VMs are told.
    pub(super) fn publish_time(&self, lease: &mut Option<Lease>) -> Result<()> {
        let covers = |it: Lease| (it.from..it.until - LEASE / 2).contains(&clock::now());
        let renewed = match lease.is_some_and(covers) {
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
