//! Signed updates of the whole system, through U-Boot.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use serde_json::Value;
use slots::{HEADER_BYTES, Header, Medium, Slot};
use trestle::host::process::{CommandOutcome, command};
use trestle::host::tools;
use trestle::run::Machine;
use trestle::run::qemu::{self, Peripherals};

use crate::command_line::text;
use crate::load::DiskLoad;
use crate::product::{ADMIN, make_ssh_key, ssh_command};
use crate::{Lab, Test, case, migration, records, script};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_board_updates_over_ssh_under_guest_io),
        case!(Sel4, u_boot_starts_nothing_that_fails_its_check).long(),
        case!(Sel4, a_board_goes_back_from_a_panic_a_hang_and_a_dead_sel4).long(),
        case!(Sel4, the_emulated_pi_moves_to_slots_updates_and_goes_back).long(),
        case!(Sel4, a_released_card_keeps_its_data_when_it_gets_slots).long(),
        case!(Sel4, a_new_card_and_a_boot_partition_have_a_signed_boot_loader).long(),
        case!(Sel4, an_update_is_whole_or_absent_after_each_power_cut, 50).long(),
    ]
}

pub const SLOTS: &str = "state/qemu-virt.slots";
pub const PANICS: &str = "startup = ['echo c >/proc/sysrq-trigger']";

/// `guest` has a disk, and its table ends with `rest`.
pub fn system(version: u64, rest: &str) -> String {
    format!(
        "[update]\npublic_key = 'release.key.pub'\nversion = {version}
         [service.io]\nmemory = '128M'\npassthrough = ['net', 'storage']\nssh_keys = ['admin.pub']
         [vm.guest]\nmemory = '128M'\ncmdline = 'version={version}'
         device = [{{ type = 'block', image = 'data.img', size = '16M' }}]\n{rest}"
    )
}

pub fn make_keys(lab: &Lab) -> Result<()> {
    lab.tool("make-key")?.arg("release.key").read()?;
    // Every command over ssh has this for its input.
    fs::write(lab.path("update"), "")?;
    make_ssh_key(lab, "admin")
}

/// Writes the file `update`.
pub fn build_update(lab: &Lab, board: &str, system: &str) -> Result<()> {
    build_with(lab, &[board], system)
}

pub fn build_with(lab: &Lab, arguments: &[&str], system: &str) -> Result<()> {
    fs::write(lab.path("next.toml"), system)?;
    let options = ["--emulated", "--system=next.toml", "--key=release.key", "--output=update"];
    lab.tool("build-update")?.args(arguments).args(options).read().map(drop)
}

pub fn over_ssh(lab: &Lab, port: u16, line: &str) -> Result<String> {
    let output =
        ssh_command(lab, port, ADMIN, line).stdin(File::open(lab.path("update"))?).output()?;
    ensure!(output.status.success(), "{}", text(&output.stderr));
    Ok(text(&output.stdout))
}

/// As the guest and the updater both see it.
fn running_version(machine: &mut Machine) -> Result<u64> {
    let in_guest = machine.run("guest", "echo $version")?.trim().parse()?;
    let status: Value =
        serde_json::from_str(&machine.run("io", "trestlectl --json board status")?)?;
    ensure!(status["version"] == in_guest, "the guest has version {in_guest}, but {status}");
    Ok(in_guest)
}

pub fn reboot(machine: &mut Machine) -> Result<()> {
    machine.run("io", "trestlectl board reboot").map(drop)
}

fn a_board_updates_over_ssh_under_guest_io(lab: &Lab) -> Result<()> {
    make_keys(lab)?;
    build_update(lab, "qemu-virt", &system(2, ""))?;
    let first = system(1, "packages = ['fio']").replace("128M", "256M");
    let (mut machine, [port]) = lab.boot_forwarding(&first, "io", [22])?;
    let load = DiskLoad::start(&mut machine, "")?;
    assert!(over_ssh(lab, port, "update")?.starts_with("version 2 is installed"));
    load.finish(&mut machine)?;
    // Only a shutdown flushes this.
    machine.run("guest", "exec 3>/dev/vda; echo kept >&3; sleep 999 &")?;
    reboot(&mut machine)?;
    assert_eq!(running_version(&mut machine)?, 2);
    assert_eq!(machine.run("guest", "head -n 1 /dev/vda")?, "kept\n");
    let console = lab.console();
    assert!(console.find("guest: powered off").unwrap() < console.find("io: powered off").unwrap());

    lab.step_until(&mut machine, "version 2 is confirmed", 1)?;
    build_update(lab, "qemu-virt", &system(1, ""))?;
    let refusal = over_ssh(lab, port, "update").unwrap_err().to_string();
    assert!(
        refusal.contains("it is version 1, and the board has confirmed version 2"),
        "{refusal}"
    );
    machine.run("io", "trestlectl board poweroff")?;
    while machine.step().is_ok() {}
    assert!(machine.qemu_id().is_none());
    machine.check_devices()?;

    let mut machine = lab.boot(&first)?;
    assert_eq!(
        machine.run("io", "trestlectl board status")?,
        "running: version 2, confirmed, in slot B\nother:   version 1, former\n\
         started: the board had been shut down\n"
    );
    assert!(machine.run("io", "trestlectl metrics")?.ends_with("\ntrestle_board_version 2\n"));
    machine.shut_down()
}

/// Puts `update` on trial, as a service VM could without any check.
fn force_into_slot(medium: &File, update: &[u8]) -> Result<()> {
    medium.write_all_at(update, Slot::B.start())?;
    Ok(medium.write_all_at(&Slot::B.mark().to_le_bytes(), slots::TRIAL_MARK)?)
}

pub fn open(lab: &Lab, name: &str) -> Result<File> {
    Ok(File::options().read(true).write(true).open(lab.path(name))?)
}

fn u_boot_starts_nothing_that_fails_its_check(lab: &Lab) -> Result<()> {
    make_keys(lab)?;
    build_update(lab, "qemu-virt", &system(2, ""))?;
    let good = fs::read(lab.path("update"))?;
    let flipped = |index: usize| [&good[..index], &[good[index] ^ 1], &good[index + 1..]].concat();
    let manifest = Header::read(&good[..])?.manifest;
    let unsigned = Header::new(manifest.clone(), "echo forged script")?.to_bytes()?;
    let mut strangers = Header::new(manifest, "echo forged script")?;
    lab.tool("make-key")?.arg("other.key").read()?;
    strangers.sign(&slots::keys::private(&fs::read(lab.path("other.key"))?)?)?;
    let in_script = good.windows(9).position(|it| it == b"\"version\"").expect("it has one");
    let mut machine = lab.boot(&system(1, ""))?;
    let bad = [flipped(good.len() - 1), flipped(in_script), unsigned, strangers.to_bytes()?];
    for (count, update) in (1..).zip(&bad) {
        machine.wait_until_up("guest")?;
        force_into_slot(&open(lab, SLOTS)?, update)?;
        reboot(&mut machine)?;
        assert_eq!((running_version(&mut machine)?, lab.count("Slot B has no system")), (1, count));
    }
    assert_eq!(lab.count("forged script"), 0);

    // The first system is checked too, and the other slot then takes over.
    let medium = open(lab, SLOTS)?;
    medium.write_all_at(&good, Slot::B.start())?;
    medium.write_all_at(b"x", Slot::A.image_start())?;
    reboot(&mut machine)?;
    assert_eq!((running_version(&mut machine)?, lab.count("Slot A has no system")), (2, 1));
    machine.shut_down()?;

    // With neither, no key gives a prompt.
    medium.write_all_at(b"x", Slot::B.image_start())?;
    fs::remove_file(lab.path("console"))?;
    let launch = lab.launch(&lab.platform, &lab.layout(&system(1, ""))?)?;
    let peripherals =
        Peripherals::new(&lab.path("state/qemu-virt.img"), "02:00:00:00:00:01".into());
    let mut qemu = qemu::virt(&peripherals, 1);
    qemu::boot_from_slots(&mut qemu, &launch.output.path("flash"), &peripherals);
    qemu::add_watchdog(&mut qemu);
    let _board = lab.start_with_socket(qemu)?;
    let keyboard = UnixStream::connect(lab.path("serial"))?;
    keyboard.set_nonblocking(true)?;
    lab.wait_for(|| {
        _ = (&keyboard).write(b"\x03\rversion\r");
        _ = (&keyboard).read(&mut [0; 4096]);
        lab.count("Slot B has no system") >= 2 || lab.count("\n=> ") > 0
    })?;
    assert_eq!(lab.count("\n=> "), 0);
    Ok(())
}

fn a_board_goes_back_from_a_panic_a_hang_and_a_dead_sel4(lab: &Lab) -> Result<()> {
    make_keys(lab)?;
    let (mut machine, [port]) = lab.boot_forwarding(&system(1, ""), "io", [22])?;
    machine.run("guest", &records::write("/dev/vda", 1..=3))?;
    let hangs = system(3, "startup = ['sleep 9999']")
        .replace("[update]", "[update]\nconfirm_within = '30s'");
    for (version, next, cause) in [
        (2, system(2, PANICS), "a VM crashed in a version that was on trial"),
        (3, hangs, "a version on trial did not come up in time"),
        (4, system(4, ""), "the watchdog reset the board, as seL4 had hung"),
    ] {
        build_update(lab, "qemu-virt", &next)?;
        if version == 4 {
            make_sel4_hang(lab)?;
        }
        over_ssh(lab, port, "update")?;
        reboot(&mut machine)?;
        lab.step_until(&mut machine, "Starting version 1", version)?;
        assert_eq!(
            (running_version(&mut machine)?, lab.count(&format!("Starting version {version}"))),
            (1, 1)
        );
        let status = over_ssh(lab, port, "board status")?;
        assert!(status.ends_with(&format!("{version}, failed\nstarted: {cause}\n")), "{status}");
        machine.run("guest", &records::check("/dev/vda", 3))?;
    }
    assert!(over_ssh(lab, port, "logs guest")?.contains("Kernel panic - not syncing: sysrq"));
    machine.shut_down()
}

/// Signs `update` again, with an endless loop for its first instruction.
fn make_sel4_hang(lab: &Lab) -> Result<()> {
    const BRANCH_TO_ITSELF: [u8; 4] = [0, 0, 0, 0x14];
    let mut update = fs::read(lab.path("update"))?;
    let mut manifest = Header::read(&update[..])?.manifest;
    update[HEADER_BYTES..][..4].copy_from_slice(&BRANCH_TO_ITSELF);
    manifest.image_sha256 = slots::sha256(&update[HEADER_BYTES..]);
    let layout = lab.layout(&system(1, ""))?;
    let board = layout.updating().expect("it has [update]").1;
    let script = system_plan::emit::update::slot_script(&layout, board, &manifest);
    let mut header = Header::new(manifest, &script)?;
    header.sign(&slots::keys::private(&fs::read(lab.path("release.key"))?)?)?;
    update[..HEADER_BYTES].copy_from_slice(&header.to_bytes()?);
    Ok(fs::write(lab.path("update"), update)?)
}

/// QEMU's Pi has no network, so each update is imported as a disk of the guest's.
fn the_emulated_pi_moves_to_slots_updates_and_goes_back(lab: &Lab) -> Result<()> {
    make_keys(lab)?;
    let disks = "{ type = 'block', image = 'bad.img', read_only = true }, \
                 { type = 'block', image = 'good.img', read_only = true }]";
    let mut lens = Vec::new();
    for (name, version, rest) in [("bad.img", 2, PANICS), ("good.img", 3, "")] {
        build_update(lab, "rpi4", &system(version, rest))?;
        let len = lab.path("update").metadata()?.len();
        fs::rename(lab.path("update"), lab.path(name))?;
        open(lab, name)?.set_len(len.next_multiple_of(512))?;
        lens.push(len);
    }
    let first = system(1, "").replace("'16M' }]", &format!("'16M' }}, {disks}"));
    let vms = first.lines().skip_while(|line| !line.contains("[service"));
    let without_slots = &Vec::from_iter(vms.filter(|line| !line.contains("ssh_keys"))).join("\n");
    let mut machine = lab.boot_on(&lab.platform, &lab.layout_for("rpi4", without_slots)?)?;
    machine.run("guest", &records::write("/dev/vda", 1..=3))?;
    machine.shut_down()?;

    let mut machine = lab.boot_on(&lab.platform, &lab.layout_for("rpi4", &first)?)?;
    machine
        .run("io", &format!("head -c {} /data/volumes/*-bad.img | trestlectl update", lens[0]))?;
    reboot(&mut machine)?;
    lab.step_until(&mut machine, "Starting version 1", 2)?;
    assert_eq!((running_version(&mut machine)?, lab.count("new version has crashed")), (1, 1));
    machine
        .run("io", &format!("head -c {} /data/volumes/*-good.img | trestlectl update", lens[1]))?;
    reboot(&mut machine)?;
    lab.step_until(&mut machine, "version 3 is confirmed", 1)?;
    assert_eq!(running_version(&mut machine)?, 3);
    machine.run("guest", &records::check("/dev/vda", 3))?;
    machine.run("io", "trestlectl board poweroff")?;
    while machine.step().is_ok() {}
    assert!(machine.qemu_id().is_none());
    assert_eq!(Medium(open(lab, "state/rpi4.img")?).confirmed()?, Slot::B);
    Ok(())
}

fn a_released_card_keeps_its_data_when_it_gets_slots(lab: &Lab) -> Result<()> {
    make_keys(lab)?;
    let released = migration::unpack_card(lab)?;
    let system = format!("[update]\npublic_key = 'release.key.pub'\nversion = 1\n{released}");
    let mut machine = lab.boot_on(&lab.platform, &lab.layout_for("rpi4", &system)?)?;
    migration::assert_has_samples(&mut machine)?;
    assert_eq!(lab.count("Starting version 1"), 1);
    machine.shut_down()
}

fn a_new_card_and_a_boot_partition_have_a_signed_boot_loader(lab: &Lab) -> Result<()> {
    make_keys(lab)?;
    tools::install(
        &lab.builder.cache,
        &[&[("mcopy", "mtools"), ("openssl", "openssl"), ("xxd", "xxd")]],
    )?;
    fs::write(lab.path("system.toml"), system(7, ""))?;
    for target in ["--output=card", "--boot-partition=partition"] {
        lab.tool("build-image")?.args(["rpi4", "--key=release.key", target]).read()?;
    }
    assert_eq!(Medium(open(lab, "card")?).header(Slot::A)?.manifest.version, 7);
    let check = script!("check-signed-boot");
    let files = command("sh").current_dir(lab.path("")).args(["-c", &check]).read()?;
    assert_eq!(
        files,
        "Verified OK\n::/bcm2711-rpi-4-b.dtb\n::/config.txt\n::/fixup4.dat\n::/start4.elf\n::/u-boot.bin\n"
    );
    Ok(())
}

/// Each cut takes the place of one flush, from the update's first to the confirmation.
fn an_update_is_whole_or_absent_after_each_power_cut(lab: &Lab, cuts: u64) -> Result<()> {
    make_keys(lab)?;
    build_update(lab, "qemu-virt", &system(2, ""))?;
    let (mut machine, [port]) = lab.boot_forwarding(&system(1, ""), "io", [22])?;
    machine.run("guest", &records::write("/dev/vda", 1..=3))?;
    over_ssh(lab, port, "put update")?;
    machine.shut_down()?;
    // One for each MiB, four for the header and the marks, and the confirmation's.
    let flushes =
        (lab.path("update").metadata()?.len() - HEADER_BYTES as u64).div_ceil(1 << 20) + 5;
    let (mut versions, mut cut) = (Vec::new(), 0);
    loop {
        let (mut machine, disk) = lab.boot_with_volatile_slots(&system(1, ""), cut)?;
        let version = running_version(&mut machine)?;
        machine.run("guest", &records::check("/dev/vda", 3))?;
        versions.push(version);
        if cut == cuts {
            assert!(versions.contains(&1) && versions.contains(&2), "{versions:?}");
            return machine.shut_down();
        } else if version == 2 {
            machine.shut_down()?;
            fs::remove_file(lab.path(SLOTS))?;
            continue;
        }
        disk.cut_after_flushes(flushes - cut % flushes);
        _ = machine.run("io", "trestlectl update </data/images/update && trestlectl board reboot");
        while machine.step().is_ok() {}
        assert!(disk.is_cut());
        cut += 1;
    }
}
