//! The command line of qemu-storage-daemon.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::{Whence, lseek};
use serde_json::json;
use service_manifest::Storage;

use super::Site;

/// The config space up to the write-zeroes fields. Older daemons refuse to give more.
pub const CONFIG_SIZE: u32 = 60;

/// Options are JSON, so that no character in a path means anything.
pub fn command(declared: &Storage, image: &Path, site: Site) -> Result<Command> {
    let socket = site.socket();
    // A process's exit waits for its native I/O, which is what a reset relies on.
    let has_native_aio = Path::new("/proc/sys/fs/aio-max-nr").exists();
    let disk = json!({
        "node-name": "disk",
        "driver": "raw",
        "read-only": declared.read_only,
        "cache": { "direct": true },
        "file": {
            "driver": "file",
            "filename": image.to_str().context("the image's path is not UTF-8")?,
            "aio": if has_native_aio { "native" } else { "io_uring" },
            "cache": { "direct": true },
        },
    });
    // A write that allocates also changes metadata, which would otherwise wait in memory.
    let overwrites = is_fully_written(image)?;
    let export = json!({
        "type": "vhost-user-blk",
        "id": "export",
        "node-name": "disk",
        "addr": { "type": "unix", "path": socket.to_str().context("the socket's path is not UTF-8")? },
        "writable": !declared.read_only,
        "writethrough": !overwrites,
        "logical-block-size": declared.sector_size,
        "num-queues": site.device.queues.len(),
    });
    let mut command = Command::new("qemu-storage-daemon");
    command.arg("--blockdev").arg(disk.to_string()).arg("--export").arg(export.to_string());
    Ok(command)
}

/// False if it has holes or unwritten extents.
fn is_fully_written(path: &Path) -> Result<bool> {
    let file = File::open(path)?;
    let len = i64::try_from(file.metadata()?.len())?;
    Ok(lseek(&file, 0, Whence::SeekHole).is_ok_and(|hole| hole >= len))
}
