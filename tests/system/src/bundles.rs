//! Containers in updates, and updates of one guest alone.

use std::fs;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use serde_json::Value;
use trestle::host::process::{CommandOutcome, command};
use trestle::run::Machine;

use crate::applications::make_container;
use crate::updates::{self, PANICS, build_update, build_with, make_keys, open, over_ssh, reboot};
use crate::{Lab, Test, case, records};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_container_is_updated_with_its_system_and_checked_as_it_is_read),
        case!(Sel4, a_guest_is_updated_alone_and_falls_back).long(),
    ]
}

fn system(version: u64, rest: &str) -> String {
    updates::system(version, &format!("container = 'app.tar'\n{rest}"))
}

/// Its file `/version` is one block, which no other is like.
fn make_version(lab: &Lab, version: u64) -> Result<()> {
    command("rm").current_dir(lab.path("")).args(["-rf", "root", "oci"]).read()?;
    make_container(lab, |root| {
        Ok(fs::write(root.join("version"), format!("container {version}\n"))?)
    })
}

/// Both the kernel's command line and the container have it.
fn assert_runs(machine: &mut Machine, version: u64) -> Result<()> {
    let versions = machine.run("guest", "busybox cat /version; echo $version")?;
    assert_eq!(versions, format!("container {version}\n{version}\n"));
    Ok(())
}

fn await_fall_back(lab: &Lab, machine: &mut Machine, why: &str) -> Result<()> {
    Lab::be_patient(machine);
    let failure = format!("version 4 of guest has failed: {why}");
    while !lab.console().split_once(&failure).is_some_and(|(_, it)| it.contains("guest: booting")) {
        machine.step()?;
    }
    Ok(())
}

fn count_roots(machine: &mut Machine) -> Result<usize> {
    Ok(machine.run("io", "trestlectl disks")?.matches(".sealed").count())
}

fn a_container_is_updated_with_its_system_and_checked_as_it_is_read(lab: &Lab) -> Result<()> {
    make_keys(lab)?;
    make_version(lab, 1)?;
    let (mut machine, [port]) = lab.boot_forwarding(&system(1, ""), "io", [22])?;
    make_version(lab, 2)?;
    build_update(lab, "qemu-virt", &system(2, ""))?;
    over_ssh(lab, port, "update")?;
    assert_runs(&mut machine, 1)?;
    reboot(&mut machine)?;
    assert_runs(&mut machine, 2)?;
    // This reboot ends the trial.
    reboot(&mut machine)?;
    assert_runs(&mut machine, 1)?;
    assert_eq!(count_roots(&mut machine)?, 2);

    let disk = open(lab, "state/qemu-virt.img")?;
    let ranges = trestle::host::files::data_ranges(&disk, 0..disk.metadata()?.len())?;
    for place in ranges.into_iter().flat_map(|range| range.step_by(4096)) {
        let mut start = [0; 12];
        disk.read_exact_at(&mut start, place)?;
        if start == *b"container 1\n" {
            disk.write_all_at(b"9", place + 10)?;
        }
    }
    machine.run("guest", "echo 3 >/proc/sys/vm/drop_caches")?;
    let read = machine.capture("guest", "busybox cat /version")?;
    assert!(read.output.is_empty() && read.errors.contains("Input/output error"), "{read:?}");
    machine.shut_down()
}

fn a_guest_is_updated_alone_and_falls_back(lab: &Lab) -> Result<()> {
    let system = |version, rest: &str| {
        system(version, &format!("public_key = 'release.key.pub'\n{rest}"))
            .replace("ssh_keys", "manages = ['guest']\nssh_keys")
            .replace("[update]", "[update]\nconfirm_within = '40s'")
    };
    let build = |system: &str| build_with(lab, &["qemu-virt", "--guest=guest"], system);
    make_keys(lab)?;
    make_version(lab, 1)?;
    let (mut machine, [port]) = lab.boot_forwarding(&system(1, ""), "io", [22])?;
    let listed = || -> Result<String> {
        let guest = &serde_json::from_str::<Value>(&over_ssh(lab, port, "list --json")?)?[0];
        Ok(format!("{} {} {}", guest["image"], guest["version"], guest["bundles"]).replace('"', ""))
    };
    let with_tools = |script: String| format!("busybox --install -s; {script}");
    machine.run("guest", &with_tools(records::write("/dev/vda", 1..=3)))?;
    assert_eq!(listed()?, "system 1 []");

    make_version(lab, 3)?;
    build(&system(3, ""))?;
    assert!(over_ssh(lab, port, "update")?.starts_with("version 3 of guest is installed"));
    assert_eq!(listed()?, "system 1 [{state:pending,version:3}]");
    machine.run("io", "trestlectl reboot guest")?;
    lab.step_until(&mut machine, "version 3 of guest is confirmed", 1)?;
    assert_runs(&mut machine, 3)?;
    assert_eq!(lab.count("io: booting"), 1);
    reboot(&mut machine)?;
    assert_runs(&mut machine, 3)?;
    assert_eq!(listed()?, "bundle 3 [{state:confirmed,version:3}]");
    // The service VM finds the bundle's root again.
    machine.run("io", "reboot")?;
    machine.run("guest", "echo 3 >/proc/sys/vm/drop_caches")?;
    assert_runs(&mut machine, 3)?;

    make_version(lab, 4)?;
    for (next, refusal) in [
        (system(2, ""), "it is version 2, and guest has confirmed version 3"),
        (system(4, "watchdog = '9s'"), "update the whole system"),
    ] {
        build(&next)?;
        let error = over_ssh(lab, port, "update").unwrap_err().to_string();
        assert!(error.contains(refusal), "{error}");
    }
    let hangs = "startup = [['busybox', 'sleep', '9999']]";
    for (rest, why) in [(PANICS, "it has crashed"), (hangs, "it has not come up in time")] {
        build(&system(4, rest))?;
        over_ssh(lab, port, "update")?;
        machine.run("io", "trestlectl reboot guest")?;
        await_fall_back(lab, &mut machine, why)?;
        assert_runs(&mut machine, 3)?;
        assert!(over_ssh(lab, port, "list")?.contains("bundle 3; 4 failed"));
    }
    // A trial does not outlast the caretaker.
    build(&system(4, ""))?;
    over_ssh(lab, port, "update")?;
    machine.run("io", "trestlectl reboot guest")?;
    assert!(over_ssh(lab, port, "list")?.contains("bundle 4 on trial"));
    machine.run("io", "reboot")?;
    await_fall_back(lab, &mut machine, "its manager was restarted")?;
    assert_runs(&mut machine, 3)?;
    assert!(over_ssh(lab, port, "logs")?.contains("version 4 of guest has failed: it has crashed"));
    machine.run("guest", &with_tools(records::check("/dev/vda", 3)))?;

    let flip =
        "echo damage | dd of=/data/board/bundles/guest/confirmed bs=1 seek=20000 conv=notrunc";
    machine.run("io", &format!("{flip}; trestlectl stop guest; trestlectl start guest"))?;
    assert_runs(&mut machine, 1)?;
    assert!(over_ssh(lab, port, "logs")?.contains("the signature does not match"));
    // Not even the one that was still booting.
    assert_eq!(lab.count("stopping it by force"), 0);

    // A system overtakes the bundles before it.
    build_update(lab, "qemu-virt", &system(4, ""))?;
    over_ssh(lab, port, "update")?;
    reboot(&mut machine)?;
    assert_runs(&mut machine, 4)?;
    lab.step_until(&mut machine, "version 4 is confirmed", 1)?;
    reboot(&mut machine)?;
    assert_eq!((count_roots(&mut machine)?, listed()?), (2, "system 4 []".into()));
    machine.shut_down()
}
