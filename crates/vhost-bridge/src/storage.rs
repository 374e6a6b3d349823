//! What a device keeps on the service VM's disk.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use service_manifest::{DiskChange, Launch, Storage};
use volumes::Kind;

use crate::backend::Site;

/// Readies the image or folder, and returns the path at which the backend finds it.
pub fn expose(storage: &Storage, site: Site) -> Result<PathBuf> {
    let path = site.settings.store.prepare(&storage.volume)?;
    if matches!(&site.device.launch, Launch::Daemon(daemon) if daemon.confines_itself) {
        return Ok(path);
    }
    site.sandbox.expose(&path, storage.volume.name.base(), storage.read_only)
}

pub fn disk<'a>(site: Site<'a>) -> Option<&'a Storage> {
    site.device.storage.as_ref().filter(|storage| storage.volume.kind == Kind::Disk)
}

/// A lock that an image's backend holds as its standard input, while any of its I/O is unfinished.
pub fn lease(site: Site) -> Result<File> {
    let lease = File::create(site.folder().with_added_extension("lease"))?;
    lease.lock()?;
    Ok(lease)
}

/// Returns once no I/O of a backend that has exited is left in the kernel.
pub fn wait_until_idle(site: Site) {
    if disk(site).is_some() {
        _ = lease(site);
    }
}

/// The file that the device serves now.
pub fn current_image(site: Site) -> Option<PathBuf> {
    let (name, store) = (&disk(site)?.volume.name, &site.settings.store);
    let catalog = store.catalog().ok()?;
    Some(store.path(&catalog.served(catalog.named(name)?).file))
}

/// The backend shows the change once it has been restarted. A failure changes nothing.
pub fn change(change: &DiskChange, site: Site) -> Result<()> {
    let disk = disk(site).filter(|disk| disk.is_attachable).context("it is not a block device")?;
    let store = &site.settings.store;
    match change {
        &DiskChange::Grow(size) => store.grow(&disk.volume, size),
        DiskChange::Root(sealed) => store.choose_root(&disk.volume.name, sealed),
        DiskChange::Attach(image) => store.attach(&disk.volume, image.as_deref()),
    }
}
