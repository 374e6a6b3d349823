use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use system_plan::{Access, Board, Layout, Size};

use super::TargetArguments;
use super::signing::read_update_key;
use crate::application;
use crate::build::boot_files::BootFiles;
use crate::build::inputs::Input;
use crate::build::lock::Lock;
use crate::build::{Builder, KERNEL_CONFIGS, Output, card};
use crate::host::cache::Cache;
use crate::host::files::{copy_all, replace, with_suffix};
use crate::host::sdk::Sdk;
use crate::status::say;
use crate::storage::{DataDisk, Reimport, Room};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: TargetArguments,
    /// [default: trestle-BOARD.img]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write only the boot partition's files, into this folder, to update a card and keep its data
    #[arg(long, value_name = "DIR", conflicts_with = "output")]
    boot_files: Option<PathBuf>,
    /// The same for a system with [update]: write the contents of the whole boot partition, as this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["output", "boot_files"])]
    boot_partition: Option<PathBuf>,
    /// With [update]: sign the boot loader with this key, for a Pi that has signed boot on
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Pin what this build uses, in a file beside the system's that later builds obey
    #[arg(long)]
    lock: bool,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let layout = self.target.layout()?;
        let has_card = layout.board.card.is_some();
        self.check_wanted(&layout)?;
        let key = self.key.as_ref().map(|file| read_update_key(file, &layout)).transpose()?;
        let is_partition = self.boot_partition.is_some();
        let target = self.output.or(self.boot_partition);
        let target = target.unwrap_or_else(|| format!("trestle-{}.img", self.target.board).into());
        let target = std::path::absolute(target)?;
        if self.boot_files.is_none() {
            check_replaceable(&target)?;
        }
        let new_lock =
            self.lock.then(|| self.target.system.lock_file().context("--lock needs a system file"));
        let new_lock = new_lock.transpose()?;
        let cache = if self.lock { Cache::open() } else { self.target.system.pinned_cache() }?;
        application::check(&layout.system)?;
        let sdk = Sdk::get(&cache)?;
        let builder = Builder::new(cache)?;
        let mut built = builder.sel4_image(&sdk, &layout, Access::AsDeclared)?;
        let boot = has_card.then(|| builder.boot_files(&layout, &mut built)).transpose()?;
        boot.as_ref().zip(key).map(|(boot, key)| card::sign_for_rom(boot, &key)).transpose()?;

        if let Some(file) = new_lock {
            let mut inputs = inputs_of_every_board(&builder, &sdk)?;
            inputs.extend(built.inputs.iter().cloned());
            Lock::update(&file, &inputs)?;
            say(format_args!("wrote {}", file.display()));
        }

        if self.boot_files.is_none() {
            // First, or an image whose list was never written could not be replaced.
            fs::File::options()
                .append(true)
                .create(true)
                .open(versions_of(&target))
                .with_context(|| format!("cannot write beside {}", target.display()))?;
        }
        let versions = match (boot, self.boot_files) {
            (Some(boot), Some(folder)) => {
                copy_files(&boot.folder, &folder)
                    .with_context(|| format!("cannot write in {}", folder.display()))?;
                say(format_args!("wrote the boot files to {}", folder.display()));
                say_roots_are_missing(&layout, "among them: a card keeps the copy that it has");
                folder.join("versions.txt")
            }
            (Some(boot), None) if is_partition => {
                write_partition(&boot, &target)?;
                say_roots_are_missing(&layout, "in it; `trestlectl update` brings it");
                versions_of(&target)
            }
            (Some(boot), None) => {
                write_card(&layout, &boot, &target).map(|()| versions_of(&target))?
            }
            (None, _) => write_loadable(&layout, &built, &target).map(|()| versions_of(&target))?,
        };
        replace(&versions, |new| Ok(fs::write(new, built.versions_text())?))?;
        say(format_args!("{} lists what is in it", versions.display()));
        warn_of_open_doors(&layout);
        Ok(())
    }

    fn check_wanted(&self, layout: &Layout) -> Result<()> {
        let (board, has_slots) = (&self.target.board, layout.updating().is_some());
        if layout.board.card.is_none() {
            let is_whole = self.boot_files.is_none() && self.boot_partition.is_none();
            ensure!(is_whole, "{board} has no boot partition");
            ensure!(!has_slots, "on {board}, only `run-qemu` boots a system with [update]");
        }
        ensure!(
            !has_slots || self.boot_files.is_none(),
            "a system with [update] is not kept in files; use --boot-partition"
        );
        ensure!(
            has_slots || self.boot_partition.is_none(),
            "--boot-partition is for a system with [update]; use --boot-files"
        );
        Ok(())
    }
}

fn say_roots_are_missing(layout: &Layout, place: &str) {
    for application in layout.system.applications() {
        say(format_args!("{} is not {place}", application.source.get_ref().display()));
    }
}

fn write_partition(boot: &BootFiles, target: &Path) -> Result<()> {
    replace(target, |new| card::boot_partition(boot, &fs::File::create(new)?))?;
    say(format_args!("wrote {}, to be copied over a card's first partition", target.display()));
    Ok(())
}

/// All else that a system is built from is the same on each board.
fn inputs_of_every_board(builder: &Builder, sdk: &Sdk) -> Result<BTreeSet<Input>> {
    let mut inputs = BTreeSet::new();
    for board in Board::all() {
        // An SDK that was built by hand may lack some kernels.
        for kernel in KERNEL_CONFIGS.iter().flat_map(|config| sdk.kernel(&board.sdk_board, config))
        {
            inputs.insert(kernel.input()?);
        }
        if let Some(card) = &board.card {
            inputs.extend(builder.firmware(card)?.1);
        }
    }
    Ok(inputs)
}

pub(super) fn versions_of(image: &Path) -> PathBuf {
    with_suffix(image, ".versions")
}

pub(super) fn is_free(target: &Path) -> bool {
    target.metadata().map_or(true, |file| file.is_file() && file.len() == 0)
}

/// The list of versions marks a file as an earlier image, and not somebody's disk.
fn check_replaceable(target: &Path) -> Result<()> {
    ensure!(
        is_free(target) || versions_of(target).exists(),
        "{} exists, and is not an earlier image",
        target.display()
    );
    ensure!(
        !card::has_been_used(target),
        "{} has been booted, and may hold data; remove it first",
        target.display()
    );
    Ok(())
}

fn copy_files(from: &Path, to: &Path) -> Result<()> {
    let files = fs::read_dir(from)?.map(|file| Ok(file?.path()));
    copy_all(&files.collect::<Result<Vec<_>>>()?, to)
}

fn write_card(layout: &Layout, boot: &BootFiles, target: &Path) -> Result<()> {
    let mut needed = 0;
    replace(target, |card| {
        // The board creates and grows the guests' volumes once the partition fills the card.
        let disk = DataDisk::of_board(card, &layout.board);
        needed = disk.prepare(&layout.system, &Reimport::Nothing, Room::ForImports)?;
        card::write_boot(card, boot, |len| len)?;
        let medium = slots::Medium(fs::File::options().write(true).open(card)?);
        boot.first_system.as_ref().map_or(Ok(()), |system| medium.start_with(system))
    })?;
    say(format_args!("wrote {}, for a card of at least {}", target.display(), Size(needed)));
    Ok(())
}

fn write_loadable(layout: &Layout, built: &Output, target: &Path) -> Result<()> {
    let disk = with_suffix(target, ".disk");
    let data_disk = DataDisk::of_board(&disk, &layout.board);
    data_disk.prepare(&layout.system, &Reimport::Nothing, Room::ForEverything)?;
    replace(target, |image| Ok(fs::copy(built.path(Output::SEL4_IMAGE), image).map(drop)?))?;
    if layout.is_smp() {
        let plugin = with_suffix(target, ".plugin");
        replace(&plugin, |new| Ok(fs::write(new, crate::run::qemu::PLUGIN)?))?;
        say(format_args!(
            "wrote {}; give QEMU that as -plugin, and -smp {}",
            plugin.display(),
            layout.board.cores
        ));
    }
    let (target, address) = (target.display(), layout.board.load_address);
    say(format_args!(
        "wrote {target}, to be loaded at {address:#x}, and its disk, {}",
        disk.display()
    ));
    Ok(())
}

pub(super) fn warn_of_open_doors(layout: &Layout) {
    let shells = layout
        .system
        .vms
        .iter()
        .filter(|vm| vm.shell)
        .map(|vm| format!("a root shell in {}", vm.name));
    let prompt = (layout.system.has_boot_prompt && layout.board.card.is_some())
        .then(|| "U-Boot's prompt".into());
    let doors: Vec<String> = shells.chain(prompt).collect();
    if !doors.is_empty() {
        say(format_args!(
            "as {} asks, anyone at the serial port gets {}",
            layout.system.name(),
            doors.join(", ")
        ));
    }
}
