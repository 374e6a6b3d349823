//! The VM's side of its VMM's supervision: the watchdog and the power button.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const BUTTON: &str = "/sys/devices/platform/keys/input";
const BUTTON_DRIVER: &str = "/sys/bus/platform/drivers/gpio-keys";

pub fn feed_watchdog(seconds: u32) -> Result<()> {
    let mut watchdog =
        File::options().write(true).open("/dev/watchdog").context("/dev/watchdog")?;
    thread::spawn(move || {
        // A VM that is merely busy has not hung.
        crate::sys::run_ahead_of_all();
        while watchdog.write_all(b".").is_ok() {
            thread::sleep(Duration::from_secs(seconds.into()) / 3);
        }
    });
    Ok(())
}

/// Runs `add_devices` with the power button's driver detached, so that the VM's own input devices
/// get the first numbers. Linux on a bare board has no such button.
pub fn ahead_of_power_button<T>(add_devices: impl FnOnce() -> T) -> T {
    let was_attached = fs::write(format!("{BUTTON_DRIVER}/unbind"), "keys").is_ok();
    let outcome = add_devices();
    if was_attached && let Err(error) = fs::write(format!("{BUTTON_DRIVER}/bind"), "keys") {
        crate::say(format_args!("init: the power button is lost: {error}"));
    }
    outcome
}

fn entry_like(folder: &Path, prefix: &str) -> Option<fs::DirEntry> {
    fs::read_dir(folder)
        .ok()?
        .flatten()
        .find(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
}

/// Linux on a bare board has no such button.
pub fn watch_power_button() -> Option<()> {
    let events = entry_like(&entry_like(Path::new(BUTTON), "input")?.path(), "event")?;
    let mut events = File::open(Path::new("/dev/input").join(events.file_name())).ok()?;
    thread::spawn(move || events.read(&mut [0; 256]).map(|_| kill(Pid::this(), Signal::SIGUSR2)));
    Some(())
}
