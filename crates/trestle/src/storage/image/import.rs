//! Making a raw disk of whatever file a system names.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use volumes::Format;

use super::check_disk_size;
use super::qemu_img::Image;
use super::unpack::unpack;
use crate::host::files::Scratch;
use crate::status::Step;

/// Returns `source` if it is raw, or else a sparse raw file that it has made at `scratch`.
pub fn to_raw(source: &Path, scratch: &Path, step: &mut Step) -> Result<PathBuf> {
    let mut image = identify(source, source)?;
    if image.format == Format::Raw {
        return Ok(source.into());
    }
    let work = Scratch::beside(scratch)?;
    let mut raw = work.path("unpacked");
    if image.format.is_compression() {
        let is_suffixed = Format::of_ending(source).is_some_and(Format::is_compression);
        let name = if is_suffixed { source.with_extension("") } else { source.into() };
        unpack(image, &name, &raw, step)?;
        image = identify(&raw, &name)?;
    }
    if image.format != Format::Raw {
        raw = work.path("converted");
        image.convert(Format::Raw, &raw, step)?;
    }
    fs::rename(raw, scratch)?;
    Ok(scratch.into())
}

fn identify(path: &Path, name: &Path) -> Result<Image> {
    let file = File::open(path)?;
    let format = Format::of_file_named(name, &file)?;
    if format == Format::Raw {
        // VMware's `-flat.vmdk` files are raw.
        let promised =
            Format::of_ending(name).filter(|it| !matches!(it, Format::Raw | Format::Vmdk));
        if let Some(promised) = promised {
            bail!("it is not a whole {promised} file; if it is a raw disk, end its name in .raw");
        }
        check_disk_size(file.metadata()?.len())?;
    }
    ensure!(format != Format::Zip, "it is a {format} file; unpack it");
    Ok(Image { file, format, name: name.into() })
}
