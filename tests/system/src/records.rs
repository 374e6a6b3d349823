//! Numbered records that a guest flushes one by one, to be looked for after the board has stopped.

use std::ops::RangeInclusive;

use crate::script;

/// A command that prints each record's number once that record is flushed.
pub fn write(file: &str, numbers: RangeInclusive<u32>) -> String {
    script!("write-records", file, numbers.start(), numbers.end())
}

/// A command that fails unless all records up to `last` are there.
pub fn check(file: &str, last: u32) -> String {
    script!("check-records", file, last)
}
