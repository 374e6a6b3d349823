//! The command line of qemu-storage-daemon.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;
use service_manifest::{Image, ImageFormat};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_WRITE_ZEROES;

use super::Site;
use crate::storage::image;

/// The config space up to the write-zeroes fields. Older daemons refuse to give more.
pub const CONFIG_SIZE: u32 = 60;

pub fn hidden_features(declared: &Image) -> u64 {
    // It would leave unwritten extents in an image that was found fully allocated.
    u64::from(declared.format == ImageFormat::Raw) << VIRTIO_BLK_F_WRITE_ZEROES
}

/// Options are JSON, so that no character in a path means anything.
pub fn command(declared: &Image, image: &Path, site: Site) -> Result<Command> {
    let socket = site.socket();
    // A process's exit waits for its native I/O, which is what a reset relies on.
    let has_native_aio = Path::new("/proc/sys/fs/aio-max-nr").exists();
    let mut disk = json!({
        "node-name": "disk",
        "driver": image::format_name(declared.format),
        "read-only": declared.read_only,
        "cache": { "direct": true },
        "file": {
            "driver": "file",
            "filename": image.to_str().context("the image's path is not UTF-8")?,
            "aio": if has_native_aio { "native" } else { "io_uring" },
            "cache": { "direct": true },
        },
    });
    if declared.format == ImageFormat::Qcow2 {
        disk["backing"] = json!(null);
    }
    // A write that allocates also changes metadata, which would otherwise wait in memory.
    let overwrites = declared.format == ImageFormat::Raw && image::is_fully_allocated(image)?;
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
