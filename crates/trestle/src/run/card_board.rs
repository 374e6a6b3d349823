//! Emulating a board that boots from an SD card.

use std::process::Command;

use anyhow::{Context, Result};
use system_plan::Layout;

use super::DiskWatch;
use super::state::State;
use crate::build::boot_files::edit_tree;
use crate::build::debian::HostPackages;
use crate::build::{Builder, Output, card};
use crate::host::files;
use crate::host::process::{CommandOutcome, command};
use crate::storage::Reimport;

const QEMU: &str = "qemu-system-aarch64";

/// Writes the card, with the data that it had, and returns a QEMU that lacks only a console.
pub fn emulator(
    builder: &Builder,
    layout: &Layout,
    output: &mut Output,
    state: &State,
    reimport: &Reimport,
) -> Result<(Command, DiskWatch)> {
    let emulator = layout
        .board
        .emulator
        .as_ref()
        .with_context(|| format!("QEMU has no {}", layout.board.name))?;
    let (boot, image) = (builder.boot_files(layout, output)?, state.disk(layout));
    state.prepare_disk(layout, reimport)?;
    // QEMU's SD cards come only in such sizes.
    card::write_boot(&image, &boot, u64::next_power_of_two)
        .with_context(|| format!("cannot write the boot files to {}", image.display()))?;
    boot.first_system.as_ref().map(|it| super::system_slots::prepare(&image, it)).transpose()?;

    // What the firmware would have put in the tree.
    let (tree, serial) =
        (output.path("emulator.dtb"), format!("1000{}", state.board_mac()?.replace(':', "")));
    let seed: [u8; 32] = super::state::random()?;
    let seed = ["-tbx", "/chosen", "rng-seed"]
        .map(String::from)
        .into_iter()
        .chain(seed.map(|byte| format!("{byte:x}")));
    files::copy(&boot.device_tree, &tree)?;
    edit_tree(&tree, &emulator.device_tree_edits)?;
    edit_tree(
        &tree,
        &vec![["-ts", "/", "serial-number", &serial].map(String::from).into(), seed.collect()],
    )?;

    let machines = command(QEMU).args(["-machine", "help"]).read()?;
    let mut qemu = match machines.lines().any(|line| line.starts_with(&emulator.machine[1])) {
        true => command(QEMU),
        false => HostPackages::get(&builder.cache, &["qemu-system-arm"])?.command(QEMU),
    };
    qemu.args(["-nodefaults", "-no-user-config", "-display", "none"]).args(&emulator.machine);
    if layout.is_smp() {
        super::qemu::let_waiting_cores_sleep(&mut qemu, &builder.cache)?;
    } else {
        qemu.args(&emulator.single_core);
    }
    qemu.arg("-kernel").arg(boot.u_boot).arg("-dtb").arg(tree);
    let disk = DiskWatch::on_new_card(&mut qemu, &image)?;
    Ok((qemu, disk))
}
