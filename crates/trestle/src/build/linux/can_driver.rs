//! Linux's virtio CAN driver, which is newer than the built-in kernel. It is taken from the source
//! in Debian's backports, and built as a module.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::kbuild::{Config, Kbuild};
use crate::build::debian;
use crate::build::inputs::Input;
use crate::host::cache::{Cache, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::status::Step;

/// The option that asks for it.
pub const OPTION: &str = "CONFIG_CAN_VIRTIO_CAN";

/// The module's file, and what it is made from.
pub fn build_if_wanted(
    cache: &Cache,
    kbuild: &Kbuild,
    wanted: &Config,
    step: &mut Step,
) -> Result<Option<(PathBuf, Vec<Input>)>> {
    if wanted.get(OPTION) == "n" {
        return Ok(None);
    }
    let (folder, (source, inputs)) = (kbuild.workshop.join("virtio-can"), source(cache)?);
    prepare(&source, &folder)?;
    kbuild.make_external(&folder).arg("KBUILD_MODPOST_WARN=1").run_in(step)?;
    Ok(Some((folder.join("virtio_can.ko"), inputs)))
}

fn prepare(source: &Path, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder.join("linux"))?;
    fs::copy(source.join("virtio_can.h"), folder.join("linux/virtio_can.h"))?;
    // The one field that has moved since the built-in kernel.
    let driver = fs::read_to_string(source.join("virtio_can.c"))?;
    fs::write(folder.join("virtio_can.c"), driver.replace("can.fd.data_", "can.data_"))?;
    Ok(fs::write(folder.join("Kbuild"), "obj-m := virtio_can.o\nccflags-y := -I$(src)\n")?)
}

fn source(cache: &Cache) -> Result<(PathBuf, Vec<Input>)> {
    cache.pinned_entry("virtio-can", |entry| {
        let mut step = Step::begin("getting Linux's virtio CAN driver from Debian's backports");
        let root = entry.join("root");
        let package = format!("linux-source{}", debian::FROM_BACKPORTS);
        let mut inputs =
            debian::extract(cache, debian::BOARD_ARCHITECTURE, &[&package], &root, &mut step)?;
        let mut files = fs::read_dir(root.join("usr/src"))?.flatten();
        let archive = files.find(|file| file.file_name().to_string_lossy().ends_with(".tar.xz"));
        let mut tar = command("tar");
        tar.current_dir(entry).args(["--extract", "--no-same-owner", "--transform=s,.*/,,"]);
        tar.arg("--file").arg(archive.context("the package has no source")?.path());
        tar.args(["--wildcards", "*/virtio_can.[ch]"]).run_in(&mut step)?;
        inputs.retain(|input| input.name.starts_with("linux-source"));
        remove_folder(&root).map(|()| inputs)
    })
}
