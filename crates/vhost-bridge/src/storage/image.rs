//! Creates and grows disk images. Nothing here shrinks or replaces one.

use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};
use service_manifest::{Image, ImageFormat, qcow2};

use crate::backend::Site;
use crate::process::Process;

const SECTOR: u64 = 512;

pub fn format_name(format: ImageFormat) -> &'static str {
    match format {
        ImageFormat::Raw => "raw",
        ImageFormat::Qcow2 => "qcow2",
    }
}

/// Makes the image at least the manifest's size, and returns its absolute path.
pub fn prepare(image: &Image, site: Site) -> Result<PathBuf> {
    // QEMU's tools would take the start of a relative path for a protocol or an option.
    let path = path::absolute(&image.path)?;
    fit(image, &path, site).with_context(|| format!("image {}", path.display()))?;
    Ok(path)
}

fn fit(image: &Image, path: &Path, site: Site) -> Result<()> {
    let wanted = image.size.map(|size| size.checked_next_multiple_of(SECTOR).unwrap_or(size));
    if !path.try_exists()? {
        let size = wanted.context("it does not exist, and has no size to be created with")?;
        return create(image.format, path, size, site).context("cannot create it");
    }
    let size = disk_size(image.format, path)?;
    match wanted {
        Some(wanted) if wanted > size && !image.read_only => {
            grow(image.format, path, size, wanted, site).context("cannot grow it")
        }
        _ => Ok(()),
    }
}

/// False if it has holes or unwritten extents.
pub fn is_fully_allocated(path: &Path) -> Result<bool> {
    let file = File::open(path)?;
    let len = i64::try_from(file.metadata()?.len())?;
    Ok(lseek(&file, 0, Whence::SeekHole).is_ok_and(|hole| hole >= len))
}

/// The image gets its name only when it is whole, so a power cut leaves no half-made disk.
fn create(format: ImageFormat, path: &Path, size: u64, site: Site) -> Result<()> {
    let directory = path.parent().context("it has no directory")?;
    fs::create_dir_all(directory)?;
    // A fixed name, so that what an interrupted attempt left is reclaimed.
    let name = format!(".{}.partial", site.device.label);
    let _ = fs::remove_file(directory.join(&name));
    let partial = tempfile::Builder::new().prefix(&name).rand_bytes(0).tempfile_in(directory)?;
    match format {
        ImageFormat::Raw => allocate(partial.as_file(), 0, size)?,
        ImageFormat::Qcow2 => qemu_img("create", partial.path(), size, site)?,
    }
    partial.as_file().sync_all()?;
    partial.persist_noclobber(path)?;
    Ok(File::open(directory)?.sync_all()?)
}

fn grow(format: ImageFormat, path: &Path, from: u64, to: u64, site: Site) -> Result<()> {
    let file = File::options().write(true).open(path)?;
    match format {
        ImageFormat::Raw => allocate(&file, from, to)?,
        ImageFormat::Qcow2 => qemu_img("resize", path, to, site)?,
    }
    Ok(file.sync_all()?)
}

fn allocate(file: &File, from: u64, to: u64) -> Result<()> {
    Ok(fallocate(file, FallocateFlags::empty(), from.try_into()?, (to - from).try_into()?)?)
}

fn qemu_img(action: &str, path: &Path, size: u64, site: Site) -> Result<()> {
    let mut command = Command::new("qemu-img");
    command.args([action, "-q", "-f", "qcow2"]).arg(path).arg(size.to_string());
    Process::run(command, site.settings)
}

/// The size that the guest sees.
pub fn disk_size(format: ImageFormat, path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    match format {
        ImageFormat::Raw => Ok(metadata.len()),
        ImageFormat::Qcow2 => Ok(qcow2::disk_size(&File::open(path)?)?),
    }
}
