//! `mount` on a block device.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use trestle::host::process::{CommandOutcome, command};

use crate::applications::system;
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_disk_with_any_data_is_not_formatted),
        case!(Sel4, a_file_that_looks_like_the_formatting_mark_does_no_harm).long(),
        case!(Sel4, formatting_survives_cuts_and_the_file_system_grows).long(),
    ]
}

fn with_disk(size: &str) -> String {
    system(&format!(
        "device = [{{ type = 'block', image = 'data.img', size = '{size}', mount = '/data' }}]"
    ))
}

fn a_disk_with_any_data_is_not_formatted(lab: &Lab) -> Result<()> {
    let image = File::create(lab.path("data.img"))?;
    image.set_len(32 << 20)?;
    image.write_all_at(b"precious", 17 << 20)?;
    let mut machine = lab.boot(&with_disk("32M"))?;
    assert_eq!(machine.wait_until_up("guest").unwrap_err().to_string(), "guest could not start");
    machine.shut_down()?;
    assert_eq!(lab.count("it is not blank, and has no ext4"), 1);
    std::fs::write(lab.path("system.toml"), with_disk("32M"))?;
    lab.tool("export")?.args(["--state-dir=state", "data.img", "after.img"]).read()?;
    assert!(std::fs::read(lab.path("after.img"))? == std::fs::read(lab.path("data.img"))?);
    Ok(())
}

fn a_file_that_looks_like_the_formatting_mark_does_no_harm(lab: &Lab) -> Result<()> {
    std::fs::create_dir(lab.path("files"))?;
    std::fs::write(lab.path("files/file"), "precious")?;
    let arguments = ["-qtext4", "-b4096", "-dfiles", "data.img", "32M"];
    command("/usr/sbin/mke2fs").current_dir(lab.path("")).args(arguments).read()?;
    let image = File::options().write(true).open(lab.path("data.img"))?;
    image.write_all_at(b"Trestle is formatting this disk\n", (32 << 20) - 4096)?;
    let mut machine = lab.boot(&with_disk("32M"))?;
    assert_eq!(machine.run("guest", "cat /data/file")?, "precious");
    machine.shut_down()
}

fn formatting_survives_cuts_and_the_file_system_grows(lab: &Lab) -> Result<()> {
    // So that the service VM has no flushes of its own to make.
    let mut machine = lab.boot(&with_disk("64M").replace(", mount = '/data'", ""))?;
    machine.run("guest", "true")?;
    machine.shut_down()?;
    for flushes in (2..).step_by(2) {
        let (mut machine, disk) = lab.boot_volatile_until(&with_disk("64M"), flushes, flushes)?;
        let outcome = machine.run("guest", "echo kept >/data/file; sync");
        if !disk.is_cut() {
            outcome?;
            disk.cut(machine);
            break;
        }
    }
    assert!(lab.count("making an ext4") >= 2);
    let mut machine = lab.boot(&with_disk("520M"))?;
    let facts = "cat /data/file; [ $(stat -f -c %b /data) -gt 120000 ]";
    assert_eq!(machine.run("guest", facts)?, "kept\n");
    machine.shut_down()
}
