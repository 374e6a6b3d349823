//! Serves every device in the service VM's manifest, each on its own thread.

use std::process::ExitCode;
use std::{fs, thread};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use service_manifest::{BRIDGE_MANIFEST, ServedDevice};
use vhost_bridge::{ModulePort, Settings, serve};

const OPEN_FILES: u64 = 1 << 16;

fn main() -> ExitCode {
    let devices = match read_manifest().with_context(|| format!("cannot read {BRIDGE_MANIFEST}")) {
        Ok(devices) => devices,
        Err(error) => {
            eprintln!("vhost-bridge: {error:#}");
            return ExitCode::FAILURE;
        }
    };
    // A file server holds a descriptor for each file that its guest has looked at.
    _ = setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES, OPEN_FILES);
    thread::scope(|scope| {
        for device in &devices {
            scope.spawn(move || {
                let Err(error) = ModulePort::open(&device.label)
                    .and_then(|port| serve(device, port, &Settings::default()));
                eprintln!("vhost-bridge: {}: {error:#}", device.label);
            });
        }
    });
    // A thread ends only when its link is unusable.
    if devices.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn read_manifest() -> Result<Vec<ServedDevice>> {
    Ok(serde_json::from_slice(&fs::read(BRIDGE_MANIFEST)?)?)
}
