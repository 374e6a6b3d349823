//! An emulated board's system slots, which last from run to run as a card's would.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use slots::{HEADER_BYTES, Medium, Slot};

use crate::host::files::{replace, with_suffix, write};
use crate::status::say;

/// Starts them anew unless `first_system` is the one that they last began with.
pub fn prepare(medium: &Path, first_system: &[u8]) -> Result<()> {
    let (record, header) = (with_suffix(medium, ".first-system"), &first_system[..HEADER_BYTES]);
    let file = File::options().read(true).write(true).create(true).truncate(false).open(medium)?;
    file.set_len(file.metadata()?.len().max(Slot::B.end()))?;
    let medium = Medium(file);
    let has_system = Slot::ALL.iter().any(|&slot| medium.header(slot).is_ok());
    if has_system && fs::read(&record).is_ok_and(|last| last == header) {
        return Ok(());
    } else if has_system {
        say(
            "the system has changed, so the board gets it as a new card would, and loses any update",
        );
    }
    medium.start_with(first_system)?;
    replace(&record, |new| write(new, header))
}
