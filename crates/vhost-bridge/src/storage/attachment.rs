//! Giving a disk another image, or more room, while its guest runs. A link beside the declared
//! image records the choice, so that it outlives the service VM.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use service_manifest::{DiskChange, Image, ImageFormat};

use super::image;
use crate::backend::Site;

fn link(declared: &Image, site: Site) -> PathBuf {
    let name = declared.path.file_name().unwrap_or_default().display();
    declared.path.with_file_name(format!(".{name}.{}.attached", site.device.label))
}

fn folder(image: &Image) -> &Path {
    image.path.parent().unwrap_or(Path::new("."))
}

pub fn current(declared: &Image, site: Site) -> Image {
    match fs::read_link(link(declared, site)) {
        Ok(path) if path != declared.path => Image { path, size: None, ..declared.clone() },
        _ => declared.clone(),
    }
}

pub fn check(declared: &Image, change: &DiskChange) -> Result<()> {
    match change {
        DiskChange::Grow(_) => ensure!(!declared.read_only, "the disk is read-only"),
        DiskChange::Attach(path) => {
            let is_qcow2 = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("qcow2"));
            let format = image::format_name(declared.format);
            ensure!(
                is_qcow2 == (declared.format == ImageFormat::Qcow2),
                "this disk takes {format} images"
            );
            ensure!(
                path.metadata()?.dev() == folder(declared).metadata()?.dev(),
                "the image must be on the service VM's disk, as {} is",
                folder(declared).display()
            );
            image::disk_size(declared.format, path).with_context(|| path.display().to_string())?;
        }
    }
    Ok(())
}

pub fn apply(declared: &Image, change: &DiskChange, site: Site) -> Result<()> {
    match change {
        &DiskChange::Grow(size) => {
            let image = Image { size: Some(size), ..current(declared, site) };
            let before = image::disk_size(image.format, &image.path)?;
            ensure!(size >= before, "the disk has {before} bytes, and is never shrunk");
            image::prepare(&image, site).map(drop)
        }
        DiskChange::Attach(path) => {
            let (link, partial) =
                (link(declared, site), link(declared, site).with_extension("partial"));
            _ = fs::remove_file(&partial);
            // The image may have been written a moment ago.
            nix::unistd::syncfs(File::open(path)?)?;
            symlink(path, &partial)?;
            fs::rename(partial, link)?;
            Ok(File::open(folder(declared))?.sync_all()?)
        }
    }
}
