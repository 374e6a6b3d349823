//! A system as the contents of a system slot, and the boot loader that checks those.

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use rsa::{RsaPrivateKey, RsaPublicKey};
use slots::{Bundle, HEADER_BYTES, Header, MOST_IMAGE_BYTES, Manifest, keys, sha256};
use system_plan::board::Updating;
use system_plan::{Layout, Size, emit};

use super::boot_files::CARD_TOOLS;
use super::{Builder, Output, u_boot};
use crate::host::files::write;
use crate::host::process::{CommandOutcome, command};
use crate::host::tools;
use crate::status::Step;

/// A whole system, or a bundle.
pub struct Update<'a> {
    board: &'a Updating,
    key: RsaPublicKey,
    script: String,
    header: Header,
    image: Vec<u8>,
    roots: Vec<PathBuf>,
}

impl<'a> Update<'a> {
    /// From the boot image in `output`.
    pub fn of_system(layout: &'a Layout, output: &Output) -> Result<Self> {
        let image = fs::read(output.path(Output::SEL4_IMAGE))?;
        let (len, most) = (Size(image.len() as u64), Size(MOST_IMAGE_BYTES));
        ensure!(len <= most, "the boot image has {len}, and a slot {most}");
        Self::new(layout, output, image, None)
    }

    /// `parts` are the guest's kernel, initrd and command line, and `signature` is for its VMM.
    pub fn of_guest(
        layout: &'a Layout,
        guest: usize,
        output: &Output,
        parts: &[Vec<u8>; 3],
        signature: &[u8],
    ) -> Result<Self> {
        let bundle = Bundle {
            guest: layout.name(guest).into(),
            shape: emit::caretaker::shape(layout, guest),
            lens: parts.each_ref().map(|part| part.len() as u64),
        };
        Self::new(layout, output, [signature, &parts.concat()].concat(), Some(bundle))
    }

    fn new(
        layout: &'a Layout,
        output: &Output,
        image: Vec<u8>,
        bundle: Option<Bundle>,
    ) -> Result<Self> {
        let both = layout.updating().zip(emit::update::updater(layout));
        let ((_, board), updater) = both.context("the system has no [update] table")?;
        let key = keys::public(updater.public_key.as_bytes())?;
        let roots = output.roots.iter().map(|(guest, it)| (guest.clone(), it.verity.clone()));
        let manifest = Manifest {
            target: updater.target,
            version: updater.version,
            key: keys::fingerprint(&key),
            image_bytes: image.len() as u64,
            image_sha256: sha256(&image),
            roots: roots.collect(),
            bundle,
        };
        let script = match manifest.bundle {
            None => emit::update::slot_script(layout, board, &manifest),
            Some(_) => String::new(),
        };
        let roots = output.roots.values().map(|sealed| sealed.image.clone()).collect();
        Ok(Self { board, key, header: Header::new(manifest, &script)?, script, image, roots })
    }

    pub fn write_signed(mut self, key: &RsaPrivateKey, target: &Path) -> Result<()> {
        self.header.sign(key)?;
        let mut file = File::create(target)?;
        file.write_all(&self.slot_contents()?)?;
        for (root, guest) in self.roots.iter().zip(self.header.manifest.roots.keys()) {
            let _step = Step::begin(format_args!("packing the root of {guest}"));
            let mut packed = ZlibEncoder::new(&file, Compression::default());
            io::copy(&mut BufReader::with_capacity(1 << 20, File::open(root)?), &mut packed)?;
            packed.finish()?;
        }
        Ok(())
    }

    fn slot_contents(&self) -> Result<Vec<u8>> {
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
        let slot = Update::of_system(layout, output)?;
        let (u_boot, inputs) = u_boot::get(&self.cache, &layout.board.name, &slot.board.defconfig)?;
        output.inputs.extend(inputs);
        self.cache.pins.check(&output.inputs)?;
        let contents = slot.slot_contents()?;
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
