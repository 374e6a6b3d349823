//! Creates and grows disk images. Nothing here shrinks or replaces one.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};
use service_manifest::{Image, ImageFormat};
use zerocopy::byteorder::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::backend::Site;
use crate::process::Process;

const SECTOR: u64 = 512;
const QCOW2_MAGIC: [u8; 4] = *b"QFI\xfb";
const QCOW2_EXTERNAL_DATA: u64 = 1 << 2;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Qcow2Header {
    magic: [u8; 4],
    version: U32,
    backing_file_offset: U64,
    _backing_file_size_and_cluster_bits: [u8; 8],
    size: U64,
    _tables: [u8; 40],
    /// From version 3 on.
    incompatible_features: U64,
}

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

/// The size that the guest sees. An image that names other files is refused, since it could
/// name another guest's disk.
pub fn disk_size(format: ImageFormat, path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    if format == ImageFormat::Raw {
        return Ok(metadata.len());
    }
    let mut header = Qcow2Header::new_zeroed();
    File::open(path)?.read_exact_at(header.as_mut_bytes(), 0).context("it has no qcow2 header")?;
    ensure!(header.magic == QCOW2_MAGIC, "it is not a qcow2 image");
    let has_data_file =
        header.version.get() >= 3 && header.incompatible_features.get() & QCOW2_EXTERNAL_DATA != 0;
    ensure!(
        header.backing_file_offset.get() == 0 && !has_data_file,
        "it depends on another file: flatten it with qemu-img convert"
    );
    Ok(header.size.get())
}
