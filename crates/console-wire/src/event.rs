//! The lines in a VMM's log that the host tool acts on, and the requests that it may send back.

pub const BOOTING: &str = "booting";
pub const REBOOTING: &str = "rebooting";
/// A warm reset, which is how the built-in kernel is told to end a panic.
pub const CRASHED: &str = "crashed";
pub const POWERED_OFF: &str = "powered off";
/// Starts the line of a PD that cannot go on.
pub const PANICKED: &str = "panicked at ";
/// Starts a line of `name=count` pairs.
pub const COUNTERS: &str = "counters:";

pub const REQUEST_COUNTERS: u8 = b'c';
