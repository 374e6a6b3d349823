//! The lines in a VMM's log that the host tool acts on, and the requests that it may send back.

pub const BOOTING: &str = "booting";
pub const REBOOTING: &str = "rebooting";
/// Its watchdog ran out, or it made a warm reset, which is how the built-in kernel ends a panic.
pub const CRASHED: &str = "crashed";
pub const POWERED_OFF: &str = "powered off";
pub const LOST_DEVICE: &str = "has lost a device, and is restarted";
pub const FORCED: &str = "stopping it by force";
/// Starts the line of a PD that cannot go on.
pub const PANICKED: &str = "panicked at ";
/// Starts a line of `name=count` pairs.
pub const COUNTERS: &str = "counters:";

pub const REQUEST_COUNTERS: u8 = b'c';
/// Presses the power button. The VM then stays off, whatever its restart policy.
pub const REQUEST_SHUTDOWN: u8 = b'q';
