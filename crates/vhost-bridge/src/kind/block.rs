//! Disks.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use backends::relay::Traffic;
use serde_json::json;
use service_manifest::{Block, BlockBackend, Device, DiskChange, ImageFormat};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_WRITE_ZEROES,
};

use super::{Kind, Recovery, attachment, image};
use crate::backend::{Backend, Config, Daemon, Launch, Site};

/// The config space up to the write-zeroes fields. Older daemons refuse to give more.
const CONFIG_LEN: u32 = 60;
const SIZE_MAX_OFFSET: usize = 8;
const SEG_MAX_OFFSET: usize = 12;

impl Kind for Block {
    fn launch(&mut self, site: Site) -> Result<Box<dyn Backend>> {
        let path = image::prepare(&attachment::current(&self.image, site), site)?;
        let path = site.sandbox.expose(&path, self.image.read_only)?;
        let command = match self.backend {
            BlockBackend::TrestleBlock => trestle_block(self, &path, site)?,
            BlockBackend::QemuStorageDaemon => qemu_storage_daemon(self, &path, site)?,
        };
        let launch = Launch {
            command,
            input: lease(site)?.into(),
            socket: site.socket(),
            config_len: CONFIG_LEN,
        };
        Daemon::launch(launch, site)
    }

    fn features(&self, backend: u64) -> u64 {
        // With CONFIG_WCE, Linux believes a daemon that reports no cache, and never flushes.
        let mut features = backend & !(1 << VIRTIO_BLK_F_CONFIG_WCE);
        if (self.backend, self.image.format) == (BlockBackend::QemuStorageDaemon, ImageFormat::Raw)
        {
            // It would leave unwritten extents in an image that was found fully allocated.
            features &= !(1 << VIRTIO_BLK_F_WRITE_ZEROES);
        }
        if self.request_limit.is_some() {
            features |= 1 << VIRTIO_BLK_F_SIZE_MAX | 1 << VIRTIO_BLK_F_SEG_MAX;
        }
        features
    }

    fn patch_config(&self, config: &mut Config) {
        let Some(limit) = self.request_limit else { return };
        let (words, _) = config.as_chunks_mut();
        for (offset, cap) in
            [(SIZE_MAX_OFFSET, limit.segment_bytes), (SEG_MAX_OFFSET, limit.segments)]
        {
            let own = u32::from_le_bytes(words[offset / 4]);
            words[offset / 4] = if own == 0 { cap } else { own.min(cap) }.to_le_bytes();
        }
    }

    /// The only writable field is the cache mode, which is not the guest's to choose.
    fn has_writable_config(&self) -> bool {
        false
    }

    fn recovery(&self, _device: &Device) -> Recovery {
        match self.backend {
            BlockBackend::TrestleBlock => Recovery::InOrder,
            BlockBackend::QemuStorageDaemon => Recovery::Relayed,
        }
    }

    fn owes_answers(&self, _queue: usize) -> bool {
        true
    }

    fn traffic(&self, _queue: usize, _features: u64) -> Traffic {
        Traffic::DiskRequests
    }

    fn wait_until_idle(&self, site: Site) {
        _ = lease(site);
    }

    fn image(&self, site: Site) -> Option<PathBuf> {
        Some(attachment::current(&self.image, site).path)
    }

    fn check_change(&self, change: &DiskChange) -> Result<()> {
        attachment::check(&self.image, change)
    }

    fn change(&self, change: &DiskChange, site: Site) -> Result<()> {
        attachment::apply(&self.image, change, site)
    }
}

/// A lock that a backend holds as its standard input, for as long as any of its I/O is unfinished.
fn lease(site: Site) -> Result<File> {
    let lease = File::create(site.folder().with_added_extension("lease"))?;
    lease.lock()?;
    Ok(lease)
}

fn trestle_block(block: &Block, image: &Path, site: Site) -> Result<Command> {
    ensure!(block.image.format == ImageFormat::Raw, "trestle-block serves only raw images");
    let mut command = Command::new(site.settings.program_directory.join("trestle-block"));
    command.arg("--socket").arg(site.socket()).arg("--image").arg(image);
    command.arg("--queues").arg(site.device.queue_sizes.len().to_string());
    command.args(block.image.read_only.then_some("--read-only"));
    command.args(site.device.is_polled.then_some("--polled"));
    Ok(command)
}

/// Options are JSON, so that no character in a path means anything.
fn qemu_storage_daemon(block: &Block, image: &Path, site: Site) -> Result<Command> {
    let socket = site.socket();
    // A process's exit waits for its native I/O, which is what a reset relies on.
    let has_native_aio = Path::new("/proc/sys/fs/aio-max-nr").exists();
    let mut disk = json!({
        "node-name": "disk",
        "driver": image::format_name(block.image.format),
        "read-only": block.image.read_only,
        "cache": { "direct": true },
        "file": {
            "driver": "file",
            "filename": image.to_str().context("the image's path is not UTF-8")?,
            "aio": if has_native_aio { "native" } else { "io_uring" },
            "cache": { "direct": true },
        },
    });
    if block.image.format == ImageFormat::Qcow2 {
        disk["backing"] = json!(null);
    }
    // A write that allocates also changes metadata, which would otherwise wait in memory.
    let overwrites = block.image.format == ImageFormat::Raw && image::is_fully_allocated(image)?;
    let export = json!({
        "type": "vhost-user-blk",
        "id": "export",
        "node-name": "disk",
        "addr": { "type": "unix", "path": socket.to_str().context("the socket's path is not UTF-8")? },
        "writable": !block.image.read_only,
        "writethrough": !overwrites,
        "num-queues": site.device.queue_sizes.len(),
    });
    let mut command = Command::new("qemu-storage-daemon");
    command.arg("--blockdev").arg(disk.to_string()).arg("--export").arg(export.to_string());
    Ok(command)
}
