//! Taking the time and the card's identity from the board's caretaker.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use post::{Notice, clock, identity};
use service_manifest::IDENTITY_DIRECTORY;

use crate::say;

const PAUSE: Duration = Duration::from_secs(4);

fn take_identity(notice: &Notice) -> Result<()> {
    let part = Vec::from_iter(notice.identity());
    identity::unpack(&part, IDENTITY_DIRECTORY.as_ref()).context("cannot use the card's identity")
}

/// Returns once the VM has both, unless the caretaker is late. The VMM has waited for it already.
pub fn follow(notice: &'static Notice) {
    let (mut has_identity, mut has_failed) = (false, false);
    let mut look = move || {
        let Some(epoch) = notice.epoch() else { return };
        let mut outcome = clock::follow(epoch);
        if !std::mem::replace(&mut has_identity, true) {
            outcome = outcome.and(take_identity(notice));
        }
        if let Err(error) = outcome
            && !std::mem::replace(&mut has_failed, true)
        {
            say(format_args!("init: {error:#}"));
        }
    };
    look();
    thread::spawn(move || {
        loop {
            thread::sleep(PAUSE);
            look();
        }
    });
}
