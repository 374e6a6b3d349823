//! Writing a stored disk out, in the format that the target's name asks for.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;
use volumes::{Form, Format};

use super::qemu_img::Image;
use crate::host::files::{Scratch, sync_folder_of};
use crate::status::Step;

/// Those that `Format` does not know.
const OTHER_PACKED_ENDINGS: [&str; 10] =
    ["7z", "lz", "lz4", "lzma", "lzo", "ova", "tar", "tgz", "txz", "z"];

/// `write` fills a new file with the stored bytes. `target` appears whole or not at all.
pub fn export(
    write: impl FnOnce(&File) -> Result<()>,
    stored: Form,
    name: &str,
    target: &Path,
    step: &mut Step,
) -> Result<()> {
    let wanted = format_for(name, target)?;
    let format = if stored == Form::Qcow2 { Format::Qcow2 } else { Format::Raw };
    let scratch = Scratch::beside(target)?;
    let mut made = scratch.path("stored");
    let file = fill(&made, write)?;
    if wanted != format {
        // A VMDK records its own file's name.
        fs::create_dir(scratch.path("converted"))?;
        made =
            scratch.path("converted").join(target.file_name().context("name a file to export to")?);
        let converted = Image { file, format, name: name.into() }.convert(wanted, &made, step);
        converted.with_context(|| format!("cannot export {name}"))?;
    }
    if wanted == Format::Raw {
        let seeming = Format::of_file_named(target, &File::open(&made)?)?;
        ensure!(
            seeming == Format::Raw,
            "what its guest wrote makes {name} look like a {seeming} file, and an import would take \
             it for one; export it to a name that ends in .raw"
        );
    }
    publish(&made, target)
}

/// For a file that is not a disk.
pub fn export_unchanged(write: impl FnOnce(&File) -> Result<()>, target: &Path) -> Result<()> {
    let scratch = Scratch::beside(target)?;
    fill(&scratch.path("stored"), write)?;
    publish(&scratch.path("stored"), target)
}

fn format_for(name: &str, target: &Path) -> Result<Format> {
    let ending = target.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let promised = Format::of_ending(target);
    ensure!(
        !promised.is_some_and(Format::is_compression) && !OTHER_PACKED_ENDINGS.contains(&&*ending),
        "a disk cannot be exported as .{ending}; export it to a name that ends in .raw, .img, \
         .qcow2, .vmdk, .vhdx, .vhd or .vdi, and then pack that"
    );
    let is_qcow2 = ending != "img" && name.ends_with(".qcow2");
    Ok(promised.unwrap_or(if is_qcow2 { Format::Qcow2 } else { Format::Raw }))
}

fn fill(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<File> {
    let file = File::create_new(path)?;
    write(&file)?;
    Ok(file)
}

fn publish(made: &Path, target: &Path) -> Result<()> {
    File::open(made)?.sync_all()?;
    let moved = TempPath::try_from_path(made)?.persist_noclobber(target);
    moved.map_err(|it| it.error).with_context(|| format!("cannot create {}", target.display()))?;
    sync_folder_of(target)
}
