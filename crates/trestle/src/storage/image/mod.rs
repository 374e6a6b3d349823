//! Disk images as people have them, to and from the raw form in which a board stores them.

mod export;
mod import;
mod other_files;
mod qemu_img;
mod unpack;

use anyhow::{Result, ensure};
pub use export::{export, export_unchanged};
pub use import::to_raw;
use volumes::SECTOR;

const LARGEST_DISK: u64 = 8 << 40;

fn check_disk_size(size: u64) -> Result<()> {
    ensure!(size != 0, "the disk is empty");
    ensure!(
        size <= LARGEST_DISK,
        "the disk is larger than 8 TiB, which is the most that a board stores"
    );
    ensure!(
        size.is_multiple_of(SECTOR),
        "the disk has {size} bytes, which is not a whole number of {SECTOR}-byte sectors"
    );
    Ok(())
}
