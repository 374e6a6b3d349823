//! A Debian 13 guest: its stock kernel, an initrd, U-Boot and a root disk, made without privilege.

mod boot;
mod root;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use boot::BootFiles;

use crate::build::Builder;
use crate::host::files::copy_all;

const ROOT_DISK: &str = "debian.img";
pub const FILES: [&str; 4] = [boot::KERNEL, boot::INITRD, boot::U_BOOT, ROOT_DISK];

/// Refuses a folder that has any of [`FILES`], as a disk there may hold the user's work.
pub fn check_folder(folder: &Path) -> Result<()> {
    FILES.map(|name| folder.join(name)).iter().try_for_each(|file| {
        ensure!(file.symlink_metadata().is_err(), "{} exists already", file.display());
        Ok(())
    })
}

/// Writes [`FILES`] in `folder`. The root has `packages` besides the base system.
pub fn write(builder: &Builder, packages: &[String], folder: &Path) -> Result<()> {
    check_folder(folder)?;
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let boot = BootFiles::get(&builder.cache)?;
    let disk = root::disk(builder, &boot, packages)?;
    copy_all(&[boot.kernel(), boot.initrd(), boot.u_boot(), disk], folder)
}
