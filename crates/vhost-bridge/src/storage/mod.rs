//! What a device keeps on the service VM's disk.

mod attachment;
pub mod image;
mod share;

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use service_manifest::{DiskChange, Folder, Image, Storage};

use crate::backend::Site;

/// Readies the image or folder, and returns the path at which the backend finds it.
pub fn expose(storage: &Storage, site: Site) -> Result<PathBuf> {
    match storage {
        Storage::Image(declared) => {
            let path = image::prepare(&attachment::current(declared, site), site)?;
            site.sandbox.expose(&path, declared.read_only)
        }
        Storage::Folder(Folder { path, read_only }) => {
            share::prepare(path).with_context(|| format!("folder {}", path.display()))?;
            site.sandbox.expose(path, *read_only)
        }
    }
}

pub fn declared_image<'a>(site: Site<'a>) -> Option<&'a Image> {
    match &site.device.storage {
        Some(Storage::Image(image)) => Some(image),
        _ => None,
    }
}

/// A lock that an image's backend holds as its standard input, while any of its I/O is unfinished.
pub fn lease(site: Site) -> Result<File> {
    let lease = File::create(site.folder().with_added_extension("lease"))?;
    lease.lock()?;
    Ok(lease)
}

/// Returns once no I/O of a backend that has exited is left in the kernel.
pub fn wait_until_idle(site: Site) {
    if declared_image(site).is_some() {
        _ = lease(site);
    }
}

/// The file that the device serves now.
pub fn current_image(site: Site) -> Option<PathBuf> {
    Some(attachment::current(declared_image(site)?, site).path)
}

fn attachable_image<'a>(site: Site<'a>) -> Result<&'a Image> {
    declared_image(site).filter(|image| image.is_attachable).context("it is not a block device")
}

pub fn check_change(change: &DiskChange, site: Site) -> Result<()> {
    attachment::check(attachable_image(site)?, change)
}

/// Makes a change that has been checked, while there is no backend.
pub fn apply_change(change: &DiskChange, site: Site) -> Result<()> {
    attachment::apply(attachable_image(site)?, change, site)
}
