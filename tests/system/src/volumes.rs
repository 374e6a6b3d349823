//! Whose data is whose, and changes to it that are refused or fail.

use std::fs;

use anyhow::Result;

use crate::command_line::{assert_ended, text};
use crate::management::{assert_refused, control};
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Core, folders_whose_paths_end_alike_stay_apart),
        case!(Sel4, a_new_name_is_announced_and_a_renamed_disk_keeps_its_data),
        case!(Sel4, an_upload_that_is_cut_off_leaves_nothing),
        case!(Sel4, a_full_board_refuses_changes_and_its_guests_go_on).long(),
    ]
}

fn folders_whose_paths_end_alike_stay_apart(lab: &Lab) -> Result<()> {
    let guest = |name| {
        format!(
            "[vm.{name}]\nmemory = '96M'\ndevice = [{{ type = 'fs', folder = '{name}/data', mount = '/mnt' }}]\n"
        )
    };
    let service = "[service.io]\nmemory = '192M'\npassthrough = ['storage']\n";
    let mut machine = lab.boot(&format!("{service}{}{}", guest("alice"), guest("bob")))?;
    machine.run("alice", "echo secret >/mnt/file")?;
    assert_eq!(machine.run("bob", "ls -A /mnt")?, "");
    assert_eq!(machine.run("io", "cat /data/disks/alice%data/file")?, "secret\n");
    machine.shut_down()
}

fn a_new_name_is_announced_and_a_renamed_disk_keeps_its_data(lab: &Lab) -> Result<()> {
    let run = |keys: &str, command| {
        let device = format!("device = [{{ type = 'block', size = '1M', {keys} }}]");
        fs::write(lab.path("system.toml"), Lab::system("window", &device))?;
        anyhow::Ok(lab.run_qemu(&[command])?.output()?)
    };
    let read = "guest:tr -d '\\0' </dev/vda";
    assert_ended(&run("image = 'a/d.img'", "guest:echo kept >/dev/vda")?, 0, "");
    let stranger = run("image = 'b/d.img'", read)?;
    assert_ended(&stranger, 0, "");
    let notice = "b/d.img is new, and the board keeps data that no device names: a/d.img";
    assert!(text(&stranger.stderr).contains(notice));
    assert_ended(&run("image = 'c.img', renamed_from = 'a/d.img'", read)?, 0, "kept\n");

    assert_ended(&lab.tool("remove")?.arg("c.img").output()?, 1, "");
    fs::write(lab.path("other.toml"), Lab::system("window", ""))?;
    assert_ended(&lab.tool("remove")?.args(["c.img", "--system=other.toml"]).output()?, 1, "");
    assert_ended(&lab.tool("remove")?.arg("b/d.img").output()?, 0, "");
    let listing =
        "NAME   KIND              ROOM  USED BY\nc.img  disk             1 MiB  guest.0\n";
    assert_ended(&lab.tool("disks")?.output()?, 0, listing);
    assert_ended(&run("image = 'c.img'", read)?, 0, "kept\n");
    Ok(())
}

fn an_upload_that_is_cut_off_leaves_nothing(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("managed")?)?;
    assert_refused(&mut machine, "put a --bytes 9 </etc/hosts", "and not 9")?;
    assert_refused(&mut machine, "put a --sha256 00 </etc/hosts", "has the hash")?;
    // As when the ssh server loses its client: the input ends, and nobody reads the output.
    let orphaned = machine.capture("io", "echo short | trestlectl put a | true")?;
    assert!(orphaned.errors.contains("the connection has ended"), "{orphaned:?}");
    machine.run("io", "! yes | timeout -s KILL 1 trestlectl put a")?;
    assert_eq!(machine.run("io", "ls -A /data/images")?, "");

    let hash = machine.run("io", "echo whole | sha256sum")?;
    machine
        .run("io", &format!("echo whole | trestlectl put a --bytes 6 --sha256 {}", &hash[..64]))?;
    assert_eq!(machine.run("io", "cat /data/images/a")?, "whole\n");
    machine.shut_down()
}

fn a_full_board_refuses_changes_and_its_guests_go_on(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("managed")?)?;
    machine.wait_until_up("guest")?;
    machine.run("io", "head -c 64m /dev/zero | trestlectl put sparse.img")?;
    let before = control(&mut machine, "disks")?;
    let free = "$(df -k /data | awk 'END { print $4 - 20000 }')";
    machine.run("io", &format!("fallocate -l {free}K /data/filler"))?;
    for filler in ["true", "! cat /dev/zero >/data/rest"] {
        machine.run("io", filler)?;
        assert_refused(&mut machine, "put big </dev/urandom", "more of the board's disk")?;
        assert_refused(&mut machine, "resize slot.0 1G", "more of the board's disk")?;
        assert_refused(&mut machine, "attach slot.0 sparse.img", "more of the board's disk")?;
        assert_eq!(control(&mut machine, "disks")?, before);
    }
    control(&mut machine, "start slot")?;
    for guest in ["guest", "slot"] {
        machine.run(guest, "yes | dd of=/dev/vda bs=1M count=16 iflag=fullblock conv=fsync")?;
    }
    machine.run("io", "trestlectl remove sparse.img")?;
    machine.shut_down()
}
