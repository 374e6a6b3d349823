//! What is on the disks after the power has gone.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use trestle::run::Machine;

use crate::volatile_disk::VolatileDisk;
use crate::{Lab, Test, case, records};

/// Something that a guest can write records to.
#[derive(Clone, Copy)]
struct Storage {
    name: &'static str,
    device: &'static str,
    file: &'static str,
}

impl std::fmt::Display for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

const BLOCK: Storage = Storage {
    name: "trestle-block",
    device: "type = 'block', image = 'records.img', size = '16M'",
    file: "/dev/vda",
};
const STORAGE_DAEMON: Storage = Storage {
    name: "qemu-storage-daemon",
    device: "type = 'block', image = 'records.img', size = '16M', backend = 'qemu-storage-daemon'",
    file: "/dev/vda",
};
const SCSI: Storage = Storage {
    name: "scsi",
    device: "type = 'scsi', image = 'records.img', size = '16M'",
    file: "/dev/sda",
};
const FOLDER: Storage = Storage {
    name: "folder",
    device: "type = 'fs', folder = 'records', size = '16M', mount = '/mnt'",
    file: "/mnt/records",
};

impl Storage {
    fn system(self) -> String {
        Lab::system("window", &format!("device = [{{ {} }}]", self.device))
    }
}

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        case!(Core, unflushed_writes_are_lost_though_qemu_flushes_as_it_exits),
        case!(Core, a_shutdown_flushes_what_the_guest_has_not),
        case!(Sel4, a_first_boot_can_be_cut_at_its_first_flush),
    ];
    for storage in [BLOCK, STORAGE_DAEMON, SCSI, FOLDER] {
        tests.push(case!(Sel4, flushed_writes_survive_power_cuts, storage, 2));
        tests.push(case!(Sel4, flushed_writes_survive_power_cuts, storage, 16).long());
    }
    tests
}

fn flushed_writes_survive_power_cuts(lab: &Lab, storage: Storage, cuts: u64) -> Result<()> {
    let (mut machine, mut disk) = lab.boot_volatile(&storage.system(), 0)?;
    let mut flushed = 0;
    for seed in 0..cuts {
        flushed = write_until_cut(machine, &disk, storage.file, flushed, seed)?;
        (machine, disk) = lab.boot_volatile(&storage.system(), seed + 1)?;
        let found = machine.run("guest", &records::check(storage.file, flushed));
        found.with_context(|| format!("after the cut with seed {seed}"))?;
    }
    machine.shut_down()
}

/// Returns the number of the last record that the guest was told is flushed.
fn write_until_cut(
    mut machine: Machine,
    disk: &VolatileDisk,
    file: &str,
    before: u32,
    seed: u64,
) -> Result<u32> {
    let mut random = Rng::with_seed(seed);
    let mut flushed = before + random.u32(2..6);
    machine.run("guest", &records::write(file, before + 1..=flushed))?;
    // A cut between records shows a missing flush, and one within a record shows a wrong order.
    // Three does not divide the seeds' four kinds of loss, so both cuts meet every kind.
    if !seed.is_multiple_of(3) {
        disk.cut_after_flushes(random.u64(1..8));
        let most = flushed + 100;
        while machine.run("guest", &records::write(file, flushed + 1..=flushed + 1)).is_ok() {
            flushed += 1;
            ensure!(flushed < most, "the guest's flushes do not reach the board's disk");
        }
        ensure!(disk.is_cut(), "record {} failed with the power on", flushed + 1);
    }
    disk.cut(machine);
    Ok(flushed)
}

/// Boots with "old" flushed to the guest's disk, and "new" written over it but not flushed.
fn boot_with_an_unflushed_write(lab: &Lab) -> Result<(Machine, VolatileDisk)> {
    let (mut machine, disk) = lab.boot_volatile(&BLOCK.system(), 0)?;
    let write =
        |word| format!("yes {word} | dd of=/dev/vda bs=4k count=1 iflag=fullblock oflag=direct");
    machine.run("guest", &format!("{} conv=fsync", write("old")))?;
    // ext4 would flush the disk for its own ends.
    machine.run("io", "mount -o remount,commit=3600,noinit_itable /data && sync")?;
    let flushes = disk.flushes();
    machine.run("guest", &write("new"))?;
    assert_eq!(first_word(&mut machine)?, "new\n");
    assert_eq!(disk.flushes(), flushes);
    Ok((machine, disk))
}

fn first_word(machine: &mut Machine) -> Result<String> {
    machine.run("guest", "dd if=/dev/vda bs=4k count=1 iflag=direct | head -n 1")
}

fn unflushed_writes_are_lost_though_qemu_flushes_as_it_exits(lab: &Lab) -> Result<()> {
    drop(boot_with_an_unflushed_write(lab)?);
    assert_eq!(first_word(&mut lab.boot(&BLOCK.system())?)?, "old\n");
    Ok(())
}

fn a_shutdown_flushes_what_the_guest_has_not(lab: &Lab) -> Result<()> {
    let (machine, disk) = boot_with_an_unflushed_write(lab)?;
    machine.shut_down()?;
    drop(disk);
    assert_eq!(first_word(&mut lab.boot(&BLOCK.system())?)?, "new\n");
    Ok(())
}

fn a_first_boot_can_be_cut_at_its_first_flush(lab: &Lab) -> Result<()> {
    let (mut machine, disk) = lab.boot_volatile_until(&BLOCK.system(), 1, 1)?;
    assert!(machine.wait_until_up("guest").is_err());
    assert_eq!((disk.is_cut(), disk.flushes()), (true, 0));
    let mut machine = lab.boot(&BLOCK.system())?;
    assert_eq!(machine.run("guest", "blockdev --getsize64 /dev/vda")?, "16777216\n");
    machine.shut_down()
}
