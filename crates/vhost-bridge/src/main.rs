//! Serves every device in the service VM's manifest, each on its own thread.

use std::process::ExitCode;
use std::{fs, thread};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use service_manifest::{BRIDGE_MANIFEST, ServedDevice};
use vhost_bridge::{ModulePort, Settings, serve};

/// The bridge's own, which are some dozens for each device.
const OPEN_FILES: u64 = 1 << 16;
/// When memory runs out, Linux ends any backend before the bridge, which can start it again.
const OOM_SCORE_ADJUSTMENT: i32 = -900;

fn main() -> ExitCode {
    let devices = match read_manifest().with_context(|| format!("cannot read {BRIDGE_MANIFEST}")) {
        Ok(devices) => devices,
        Err(error) => {
            eprintln!("vhost-bridge: {error:#}");
            return ExitCode::FAILURE;
        }
    };
    if let Err(error) = secure_resources() {
        eprintln!("vhost-bridge: cannot set its limits: {error:#}");
    }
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

fn secure_resources() -> Result<()> {
    // Each backend has a limit of its own. One for all would let any use up the others' share.
    fs::write("/proc/sys/fs/file-max", i64::MAX.to_string())?;
    fs::write("/proc/self/oom_score_adj", OOM_SCORE_ADJUSTMENT.to_string())?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES, OPEN_FILES)?)
}

fn read_manifest() -> Result<Vec<ServedDevice>> {
    Ok(serde_json::from_slice(&fs::read(BRIDGE_MANIFEST)?)?)
}
