//! The files on a card's boot partition: firmware, U-Boot and the seL4 image.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use system_plan::Layout;
use system_plan::board::{Card, TreeEdits};
use system_plan::emit;

use super::inputs::Input;
use super::{Builder, Output, debian};
use crate::host::cache::{key, remove_folder};
use crate::host::files::{copy, write};
use crate::host::process::{CommandOutcome, command};
use crate::host::tools::{self, Tool};
use crate::status::Step;

pub(super) const CARD_TOOLS: &[Tool] =
    &[("fdtput", "device-tree-compiler"), ("mkimage", "u-boot-tools")];
/// As Debian's U-Boot for the Pi is configured.
const ENVIRONMENT_BYTES: &str = "0x4000";

pub struct BootFiles {
    pub folder: PathBuf,
    pub u_boot: PathBuf,
    pub device_tree: PathBuf,
    /// With `[update]`, the system is not among the files, and this goes in the first slot.
    pub first_system: Option<Vec<u8>>,
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn edit_tree(file: &Path, edits: &TreeEdits) -> Result<()> {
    edits.iter().try_for_each(|edit| command("fdtput").arg(file).args(edit).read().map(drop))
}

impl Builder {
    /// A folder with the card's files that come from Debian, and their packages.
    pub fn firmware(&self, card: &Card) -> Result<(PathBuf, Vec<Input>)> {
        let wanted: Vec<&String> = card.files.iter().chain([&card.u_boot]).collect();
        self.cache.pinned_entry(
            &key("firmware", card.packages.iter().chain(wanted.clone())),
            |entry| {
                let packages: Vec<&str> = card.packages.iter().map(String::as_str).collect();
                let mut step =
                    Step::begin(format_args!("getting {} from Debian", packages.join(", ")));
                let root = entry.join("root");
                let mut inputs = debian::extract(
                    &self.cache,
                    debian::BOARD_ARCHITECTURE,
                    &packages,
                    &root,
                    &mut step,
                )?;
                inputs.retain(|input| packages.contains(&input.name.as_str()));
                wanted.iter().try_for_each(|path| {
                    fs::copy(root.join(path), entry.join(file_name(path))).map(drop)
                })?;
                remove_folder(&root).map(|()| inputs)
            },
        )
    }

    /// Moves the seL4 image in `output` to a folder there, with all else that a boot needs.
    pub fn boot_files(&self, layout: &Layout, output: &mut Output) -> Result<BootFiles> {
        let card = layout
            .board
            .card
            .as_ref()
            .with_context(|| format!("{} has no card", layout.board.name))?;
        tools::install(&self.cache, &[CARD_TOOLS])?;
        let (packaged, inputs) = self.firmware(card)?;
        output.inputs.extend(inputs);

        self.cache.pins.check(&output.inputs)?;

        let folder = output.path("boot");
        fs::create_dir(&folder)?;
        for name in card.files.iter().chain([&card.u_boot]).map(|path| file_name(path)) {
            copy(packaged.join(name), folder.join(name))?;
        }
        let device_tree = folder.join(file_name(&card.device_tree));
        copy(self.linux.device_trees.join(&card.device_tree), &device_tree)?;
        edit_tree(&device_tree, &card.device_tree_edits)?;
        write(folder.join("config.txt"), emit::card::firmware_config(layout))?;
        let u_boot = folder.join(file_name(&card.u_boot));
        if layout.updating().is_some() {
            let first = self.first_system(layout, output, &device_tree)?;
            copy(first.u_boot, &u_boot)?;
            return Ok(BootFiles {
                u_boot,
                device_tree,
                folder,
                first_system: Some(first.contents),
            });
        }

        fs::rename(output.path(Output::SEL4_IMAGE), folder.join(emit::card::IMAGE_FILE))?;
        write(output.path("script"), emit::card::boot_script(layout))?;
        let mut mkimage = command("mkimage");
        mkimage
            .args(["-A", "arm64", "-T", "script", "-C", "none", "-d"])
            .env("SOURCE_DATE_EPOCH", "0");
        mkimage.arg(output.path("script")).arg(folder.join(emit::card::SCRIPT_FILE)).read()?;
        write(output.path("environment"), emit::card::boot_environment(layout))?;
        let mut mkenvimage = command("mkenvimage");
        mkenvimage.args(["-s", ENVIRONMENT_BYTES, "-o"]).arg(folder.join("uboot.env"));
        mkenvimage.arg(output.path("environment")).read()?;
        Ok(BootFiles { u_boot, device_tree, folder, first_system: None })
    }
}
