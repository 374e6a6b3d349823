//! What Trestle 0.1.0 stored opens whole, on disks and cards, whenever the power goes.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use trestle::build::card::DATA_START;
use trestle::host::files::mirror;
use trestle::host::process::{CommandOutcome, command};
use trestle::run::Machine;

use crate::{Lab, Test, case, script};

const USED: &str = "0.1.0/used";
const DISK: &str = "state/qemu-virt.img";

pub fn tests() -> Vec<Test> {
    vec![
        case!(Core, a_released_state_folder_opens_whole),
        case!(Sel4, a_released_card_opens_whole).long(),
        case!(Sel4, released_data_exports_the_same_before_and_after_its_migration).long(),
        case!(Sel4, a_full_disk_is_migrated_in_place).long(),
        case!(Sel4, a_migration_survives_cuts, 11).long(),
        case!(Sel4, a_migration_survives_cuts, 1).long(),
    ]
}

/// Returns the system file's text.
fn unpack(lab: &Lab, release: &str) -> Result<String> {
    let folder = crate::workspace().join("tests/system/released").join(release);
    command("tar").arg("-xf").arg(folder.join("state.tar.xz")).current_dir(lab.path("")).read()?;
    fs::copy(folder.join("system.toml"), lab.path("system.toml"))?;
    Ok(fs::read_to_string(lab.path("system.toml"))?)
}

pub fn assert_has_samples(machine: &mut Machine) -> Result<()> {
    let read = "for it in /dev/vda /dev/vdb /mnt/note; do tr -d '\\0' <$it | head -n 1; done";
    assert_eq!(machine.run("guest", read)?, "raw-0.1.0\nqcow2-0.1.0\nfolder-0.1.0\n");
    Ok(())
}

fn a_released_state_folder_opens_whole(lab: &Lab) -> Result<()> {
    let system = unpack(lab, "0.1.0")?;
    for _boot in 0..2 {
        let mut machine = lab.boot(&system)?;
        assert_has_samples(&mut machine)?;
        let identities = "cat /sys/class/net/eth0/address /sys/block/vda/serial";
        assert_eq!(machine.run("guest", identities)?, "8e:bf:9e:d6:47:f2\nraw.img");
        machine.shut_down()?;
    }
    assert_eq!(lab.count("converting it"), 2);
    Ok(())
}

fn a_released_card_opens_whole(lab: &Lab) -> Result<()> {
    let system = unpack_card(lab)?;
    let mut machine = lab.boot_on(&lab.platform, &lab.layout_for("rpi4", &system)?)?;
    assert_has_samples(&mut machine)?;
    machine.shut_down()
}

pub fn unpack_card(lab: &Lab) -> Result<String> {
    let system = unpack(lab, "0.1.0")?;
    let (disk, card) = (File::open(lab.path(DISK))?, File::create(lab.path("state/rpi4.img"))?);
    let len = disk.metadata()?.len();
    card.set_len(DATA_START + len)?;
    mirror(&disk, 0..len, &card, DATA_START)?;
    Ok(system)
}

fn md5(shell: &str) -> Result<String> {
    command("sh").args(["-c", &format!("({shell}) | md5sum")]).read()
}

const ATTACHED: &str = "yes attached | head -c 1M";
const COW: &str = "head -c 8M /dev/zero; yes cow | head -c 40M; head -c 16M /dev/zero";
const LONG: &str = "yes long | head -c 40M";

fn assert_is_whole(machine: &mut Machine) -> Result<()> {
    let [attached, cow, long] =
        [md5(ATTACHED)?, md5(COW)?, md5(LONG)?].map(|it| it.trim().to_owned());
    let expected = format!(
        "1048576\n{attached}\n67108864\n{cow}\n\
         a drwxr-xr-x 3 0:0 1000000000\n\
         a/empty drwxr-xr-x 2 0:0 1000000000\n\
         a/long -rw-r--r-- 1 0:0 1000000000\n\
         a/short -rwsr-x--- 2 12:34 1000000000\n\
         link lrwxrwxrwx 1 0:0 1000000000\n\
         pipe prw-r--r-- 1 0:0 1000000000\n\
         same -rwsr-x--- 2 12:34 1000000000\n\
         a/long\n{long}\nshort\n"
    );
    assert_eq!(machine.run("guest", &script!("describe-migrated"))?, expected);
    assert_eq!(
        machine.run("io", "cat /data/images/note; head -n 1 /data/disks/own.img")?,
        "loose\nown\n"
    );
    Ok(())
}

fn released_data_exports_the_same_before_and_after_its_migration(lab: &Lab) -> Result<()> {
    let system = unpack(lab, USED)?;
    for stage in ["before", "after"] {
        for (name, file) in [("own.img", "img"), ("images/cow.qcow2", "raw"), ("team/share", "d")] {
            lab.tool("export")?
                .args(["--state-dir=state", name, &format!("{stage}.{file}")])
                .read()?;
        }
        for (file, expected) in [("img", ATTACHED), ("raw", COW), ("d/a/long", LONG)] {
            let mut sum = command("md5sum");
            sum.stdin(File::open(lab.path(&format!("{stage}.{file}")))?);
            assert_eq!(String::from_utf8(sum.output()?.stdout)?.trim(), md5(expected)?.trim());
        }
        let same = lab.path(&format!("{stage}.d/same")).metadata()?;
        assert_eq!((same.nlink(), same.mtime()), (2, 1_000_000_000));
        let mut machine = lab.boot(&system)?;
        assert_is_whole(&mut machine)?;
        machine.shut_down()?;
    }
    Ok(())
}

/// As on a card, which cannot grow. A guest has left only what ext4 keeps for itself.
fn a_full_disk_is_migrated_in_place(lab: &Lab) -> Result<()> {
    const ROOM: u64 = 16 << 20;
    let system = unpack(lab, USED)?;
    let disk = File::options().write(true).open(lab.path(DISK))?;
    let len = disk.metadata()?.len();
    let files = trestle::storage::ext4::View::of_file(File::open(lab.path(DISK))?, 0)?;
    let last = (trestle::storage::ext4::FileSystem::open(files)?.free_bytes() - ROOM) / 4096;
    for request in ["write /dev/null filler".into(), format!("fallocate filler 0 {last}")] {
        command("debugfs").args(["-w", "-R", &request]).arg(lab.path(DISK)).read()?;
    }
    let launch = lab.launch(&lab.platform, &lab.layout(&system)?)?;
    disk.set_len(len)?;
    let mut machine = lab.start(launch)?;
    assert_is_whole(&mut machine)?;
    assert_eq!(lab.count("team/share: its room is not reserved"), 1);
    machine.shut_down()
}

/// Each boot gets `step` more flushes than the last, until one finishes.
fn a_migration_survives_cuts(lab: &Lab, step: u64) -> Result<()> {
    let system = unpack(lab, USED)?;
    for cuts in 0.. {
        let (mut machine, disk) = lab.boot_volatile_until(&system, cuts, (cuts + 1) * step)?;
        let outcome = machine.run("guest", "ls /mnt/a /dev/vda /dev/vdb");
        if !disk.is_cut() {
            outcome?;
            assert!(cuts >= 2);
            disk.cut(machine);
            break;
        }
    }
    let mut machine = lab.boot(&system)?;
    assert_is_whole(&mut machine)?;
    assert_eq!(machine.run("io", "ls /data/volumes | wc -l")?, "3\n");
    machine.shut_down()
}
