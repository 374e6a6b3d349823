//! What is on the disks after the power has gone, or the room.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;

use crate::load::{DiskLoad, TcpLoad};
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, flushed_writes_survive_power_cuts, 3),
        case!(Sel4, flushed_writes_survive_power_cuts, 50).long(),
        case!(Sel4, a_full_service_disk_gives_errors_and_damages_nothing),
    ]
}

fn flushed_writes_survive_power_cuts(lab: &Lab, cuts: u32) -> Result<()> {
    let devices = "packages = ['fio']
        device = [{ type = 'block', image = 'load.img', size = '16M' },
                  { type = 'block', image = 'records.img', size = '128M' },
                  { type = 'block', image = 'records.qcow2', size = '128M' }, { type = 'net' }]";
    let (system, mut flushed) = (Lab::system("window", devices), 0u32);
    for cut in 0..=cuts {
        let mut machine = lab.boot(&system)?;
        // Block N of each disk holds the number N.
        let verify = format!(
            "seq 1 {flushed} >expected; for disk in vdb vdc; do
                 head -c {} /dev/$disk | tr -d '\\0' | cmp - expected || exit; done",
            4096 * (flushed + 1)
        );
        machine.run("guest", &verify).with_context(|| format!("after {cut} cuts"))?;
        if cut == cuts {
            return machine.shut_down();
        }
        let loads = (DiskLoad::start(&mut machine, "")?, TcpLoad::start(&mut machine)?);
        let record = "echo $n | dd of=/dev/$disk bs=4k seek=$n conv=sync,fsync 2>/dev/null || exit";
        let writer = format!(
            "n={flushed}; while n=$((n + 1)); do for disk in vdb vdc; do {record}; done; echo flushed $n.; done"
        );
        machine.run("guest", &format!("({writer}) >/dev/console &"))?;
        lab.step_until(&mut machine, &format!("flushed {}.", flushed + 1), 1)?;
        machine.deadline =
            Some(Instant::now() + Duration::from_millis(RandomState::new().hash_one(cut) % 1000));
        while machine.step().is_ok() {}
        kill(Pid::from_raw(machine.qemu_id().context("no QEMU")?.cast_signed()), SIGKILL)?;
        Lab::be_patient(&mut machine);
        while machine.step().is_ok() {}
        drop(loads);
        while lab.console().contains(&format!("flushed {}.", flushed + 1)) {
            flushed += 1;
        }
    }
    unreachable!("the last round returns")
}

fn a_full_service_disk_gives_errors_and_damages_nothing(lab: &Lab) -> Result<()> {
    File::create(lab.path("sparse.img"))?.set_len(64 << 20)?;
    let devices = "device = [{ type = 'block', image = 'sparse.img' }, { type = 'block', image = 'd.qcow2', size = '64M' }]";
    let mut machine = lab.boot(&Lab::system("window", devices))?;
    let write =
        |disk, at| format!("dd if=data of=/dev/{disk} bs=1M seek={at} oflag=direct conv=fsync");
    let check =
        |disk, at| format!("dd if=/dev/{disk} bs=1M skip={at} count=4 iflag=direct | cmp - data");
    machine.run(
        "guest",
        &format!("head -c 4m /dev/urandom >data && {} && {}", write("vda", 0), write("vdb", 0)),
    )?;
    machine.run("io", "! fallocate -l 1G /data/filler; ! cat /dev/zero >/data/rest; sync")?;
    for disk in ["vda", "vdb"] {
        assert!(machine.capture("guest", &write(disk, 32))?.errors.contains("Input/output error"));
        machine.run("guest", &check(disk, 0))?;
    }
    machine.run("io", "rm /data/filler; sync")?;
    machine.run("guest", &format!("{} && {}", write("vda", 32), write("vdb", 32)))?;
    machine.shut_down()?;

    let mut machine = lab.boot(&Lab::system("window", devices))?;
    machine.run("guest", "head -c 4m /dev/vda >data")?;
    for (disk, at) in [("vda", 32), ("vdb", 0), ("vdb", 32)] {
        machine.run("guest", &check(disk, at))?;
    }
    machine.shut_down()
}
