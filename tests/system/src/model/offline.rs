//! What a user does between runs: edits to the system file, imports and exports.

use std::fs;

use anyhow::Result;
use fastrand::Rng;
use trestle::host::process::{CommandOutcome, command};
use trestle::run::state::State;
use trestle::storage::Reimport;

use super::world::{Device, Disk, UPLOADS, Values, World};
use crate::Lab;

/// Every name ends in one of these, so that only its whole path tells it from the others.
const DISK_ENDINGS: [&str; 2] = ["data.img", "data.qcow2"];
const MAX_DEVICES: usize = 4;

/// Compares every disk and folder, whether or not a device names it.
pub fn export_all(lab: &Lab, world: &World) -> Result<()> {
    let exports = tempfile::tempdir_in(lab.path(""))?;
    let export = |name: &str, file: String| {
        let target = exports.path().join(file);
        lab.tool("export")?.args(["--state-dir=state", "--own", name]).arg(&target).read()?;
        anyhow::Ok(target)
    };
    for (number, (name, disk)) in world.disks.iter().enumerate() {
        let mut file = export(name, format!("{number}.raw"))?;
        // An upload that has never been attached is only a file.
        if name.starts_with(UPLOADS) && fs::read(&file)?.starts_with(b"QFI") {
            let raw = file.with_extension("converted");
            command("qemu-img").args(["convert", "-f", "qcow2"]).args([&file, &raw]).read()?;
            file = raw;
        }
        assert!(fs::read(file)? == disk.bytes(), "the export of {name} differs");
    }
    for (number, (name, values)) in world.folders.iter().enumerate() {
        let mut found = Values::new();
        for file in fs::read_dir(export(name, format!("folder-{number}"))?)? {
            let file = file?;
            if let Ok(number) = file.file_name().to_string_lossy().parse() {
                found.insert(number, fs::read_to_string(file.path())?.trim().parse()?);
            }
        }
        assert_eq!(found, *values, "{name}");
    }
    Ok(())
}

/// Gives one disk or folder new contents.
pub fn import(lab: &Lab, world: &mut World, value: u32, rng: &mut Rng) -> Result<String> {
    let (_, _, Device { name, blocks, .. }) = rng.choice(world.devices()).expect("there are some");
    let source = lab.path(&name);
    fs::create_dir_all(source.with_file_name(""))?;
    if blocks.is_some() {
        let disk = Disk { blocks: rng.u32(8..512), values: [(rng.u32(..8), value)].into() };
        let format = if name.ends_with(".qcow2") || rng.bool() { "qcow2" } else { "raw" };
        fs::write(lab.path("raw"), disk.bytes())?;
        let mut convert = command("qemu-img");
        convert
            .args(["convert", "-f", "raw", "-O", format])
            .args([lab.path("raw"), source])
            .read()?;
        world.attached.remove(&name);
        world.disks.insert(name.clone(), disk);
    } else {
        fs::create_dir_all(&source)?;
        fs::write(source.join("9"), value.to_string())?;
        world.folders.insert(name.clone(), [(9, value)].into());
    }
    let reimport = Reimport::These(vec![name.parse().map_err(anyhow::Error::msg)?]);
    State::lock(&lab.path("state"))?.prepare_disk(&lab.layout(&world.system_file())?, &reimport)?;
    Ok(format!("import {name}"))
}

/// Every guest keeps a device, and some disk keeps a qcow2 name. Returns what was done.
pub fn edit(lab: &Lab, world: &mut World, value: u32, rng: &mut Rng) -> Result<String> {
    world.guests.iter_mut().flat_map(|it| &mut it.devices).for_each(|it| it.renamed_from = None);
    let named: Vec<String> = world.devices().into_iter().map(|it| it.2.name).collect();
    let [ours, theirs] = [(); 2].map(|()| rng.usize(..world.guests.len()));
    let number = rng.usize(..world.guests[ours].devices.len());
    let device = world.guests[ours].devices[number].clone();
    let is_spare = world.guests[ours].devices.len() > 1;
    let has_room = world.guests[theirs].devices.len() < MAX_DEVICES;
    Ok(match rng.u32(..7) {
        0 => {
            world.guests[ours].name = format!("g{value}");
            "rename a guest".into()
        }
        1 => {
            let ending = device.name.rsplit('/').next().unwrap_or_default();
            let name = format!("{value}/{ending}");
            rename(lab, world, &device.name, &name)?;
            let renamed_from = Some(device.name.clone());
            world.guests[ours].devices[number] = Device { name, renamed_from, ..device.clone() };
            format!("rename {}", device.name)
        }
        2 if is_spare && !device.name.ends_with(".qcow2") => {
            world.guests[ours].devices.remove(number);
            format!("drop {}", device.name)
        }
        3 if is_spare && has_room => {
            world.guests[ours].devices.remove(number);
            world.guests[theirs].devices.insert(0, device.clone());
            format!("give {} to another guest", device.name)
        }
        4 if has_room => {
            let is_dropped = |name: &&String| !named.contains(name) && !name.starts_with(UPLOADS);
            let dropped = world.disks.keys().find(is_dropped).cloned();
            let name =
                dropped.unwrap_or_else(|| format!("{value}/{}", DISK_ENDINGS[rng.usize(..2)]));
            let added = Device { name: name.clone(), blocks: Some(64), renamed_from: None };
            world.guests[theirs].devices.insert(0, added);
            format!("add {name}")
        }
        5 if device.blocks.is_some() => {
            world.guests[ours].devices[number].blocks = Some(rng.u32(8..1024));
            format!("change the size of {}", device.name)
        }
        _ => {
            rng.shuffle(&mut world.guests);
            world.guests.iter_mut().for_each(|guest| rng.shuffle(&mut guest.devices));
            "reorder".into()
        }
    })
}

fn rename(lab: &Lab, world: &mut World, old: &str, new: &str) -> Result<()> {
    let World { disks, folders, attached, .. } = world;
    disks.remove(old).map(|disk| disks.insert(new.into(), disk));
    folders.remove(old).map(|files| folders.insert(new.into(), files));
    attached.remove(old).map(|upload| attached.insert(new.into(), upload));
    if lab.path(old).exists() {
        fs::create_dir_all(lab.path(new).with_file_name(""))?;
        fs::rename(lab.path(old), lab.path(new))?;
    }
    Ok(())
}
