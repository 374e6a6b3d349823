//! A system as the contents of a system slot, and the boot loader that checks those.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rsa::{RsaPrivateKey, RsaPublicKey};
use slots::{HEADER_BYTES, Header, MOST_IMAGE_BYTES, Manifest, keys, sha256};
use system_plan::board::Updating;
use system_plan::{Layout, Size, emit};

use super::boot_files::CARD_TOOLS;
use super::{Builder, Output, u_boot};
use crate::host::files::write;
use crate::host::process::{CommandOutcome, command};
use crate::host::tools;

pub struct SlotContents<'a> {
    board: &'a Updating,
    key: RsaPublicKey,
    script: String,
    header: Header,
    image: Vec<u8>,
}

impl<'a> SlotContents<'a> {
    /// From the boot image in `output`.
    pub fn new(layout: &'a Layout, output: &Output) -> Result<Self> {
        let both = layout.updating().zip(emit::update::updater(layout));
        let ((_, board), updater) = both.context("the system has no [update] table")?;
        let (image, key) = (
            fs::read(output.path(Output::SEL4_IMAGE))?,
            keys::public(updater.public_key.as_bytes())?,
        );
        let (image_bytes, most) = (image.len() as u64, Size(MOST_IMAGE_BYTES));
        ensure!(
            image_bytes <= most.0,
            "the boot image has {}, and a slot {most}",
            Size(image_bytes)
        );
        let manifest = Manifest {
            target: updater.target,
            version: updater.version,
            key: keys::fingerprint(&key),
            image_bytes,
            image_sha256: sha256(&image),
        };
        let script = emit::update::slot_script(layout, board, &manifest);
        Ok(Self { board, key, header: Header::new(manifest, &script)?, script, image })
    }

    /// An update file.
    pub fn signed(mut self, key: &RsaPrivateKey) -> Result<Vec<u8>> {
        self.header.sign(key)?;
        self.bytes()
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        Ok([&self.header.to_bytes()?[..], &self.image].concat())
    }
}

/// What a new board gets.
pub struct FirstSystem {
    pub u_boot: PathBuf,
    /// For the first slot.
    pub contents: Vec<u8>,
}

impl Builder {
    /// Adds to `tree` what makes U-Boot start this system, and any later one that is signed.
    pub fn first_system(
        &self,
        layout: &Layout,
        output: &mut Output,
        tree: &Path,
    ) -> Result<FirstSystem> {
        let slot = SlotContents::new(layout, output)?;
        let (u_boot, inputs) = u_boot::get(&self.cache, &layout.board.name, &slot.board.defconfig)?;
        output.inputs.extend(inputs);
        self.cache.pins.check(&output.inputs)?;
        let contents = slot.bytes()?;
        let hash = sha256(&contents[..HEADER_BYTES]);
        let boot_command = emit::update::boot_command(layout, slot.board, &hash, &slot.script);
        u_boot::lock_down(tree, &boot_command, &slot.key)?;
        Ok(FirstSystem { u_boot, contents })
    }

    /// The same for a board with no card, whose flash has U-Boot and then its tree.
    pub fn first_system_with_flash(
        &self,
        layout: &Layout,
        output: &mut Output,
    ) -> Result<FirstSystem> {
        tools::install(&self.cache, &[CARD_TOOLS])?;
        let [source, tree, flash] = ["u-boot.dts", "u-boot.dtb", "flash"].map(|it| output.path(it));
        write(&source, u_boot::own_file(&format!("{}.dts", layout.board.name)))?;
        command("dtc").args(["--quiet", "--out"]).args([&tree, &source]).read()?;
        let first = self.first_system(layout, output, &tree)?;
        write(&flash, [fs::read(&first.u_boot)?, fs::read(tree)?].concat())?;
        Ok(FirstSystem { u_boot: flash, ..first })
    }
}
