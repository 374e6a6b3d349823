use std::fs::{self, File};
use std::io::Read;
use std::process::Command;

use anyhow::{Context, Result};
use system_plan::{Access, DEFAULT_SYSTEM};
use trestle::host::process::CommandOutcome;
use trestle::run::card_board;
use trestle::run::state::State;

use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, the_card_boots_and_keeps_its_guests_files),
        case!(Sel4, a_card_that_asks_for_neither_has_no_prompt_and_no_shell),
        case!(Sel4, the_self_test_tells_working_devices_from_missing_ones).long(),
        case!(Sel4, every_model_builds_single_core_and_smp).long(),
        case!(Sel4, boot_files_leave_other_files_alone),
    ]
}

fn the_card_boots_and_keeps_its_guests_files(lab: &Lab) -> Result<()> {
    let system = DEFAULT_SYSTEM.replace("\"1GiB\"", "'16M'");
    let layout = lab.layout_for("rpi4", &system)?;
    let mount = "mkdir /mnt && mount -t ext2 /dev/vda /mnt";
    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    assert!(machine.run("io", "mount")?.contains("/dev/mmcblk0p2 on /data"));
    // The partition, and the file system in it, have grown to the end of the 1 GiB card.
    assert_eq!(
        machine.run("io", "cd /sys/class/block/mmcblk0p2; echo $(($(cat start) + $(cat size)))")?,
        "2097152\n"
    );
    assert!(
        machine.run("io", "df -m /data | awk 'END { print $2 }'")?.trim().parse::<u32>()? > 700
    );
    machine.run(
        "guest",
        &format!("mke2fs /dev/vda && {mount} && echo kept >/mnt/file && ping -c 3 192.168.100.1"),
    )?;
    assert!(machine.run("guest", "dmesg")?.contains("crng init done"));
    let serial = State::lock(&lab.path("state"))?.board_mac()?.replace(':', "");
    assert!(machine.run("io", "cat /proc/device-tree/board/serial-number")?.contains(&serial));
    let address = machine.run("guest", "cat /sys/class/net/eth0/address")?;
    machine.shut_down()?;
    assert!(lab.console().contains("Hit any key"));

    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    let found =
        machine.run("guest", &format!("{mount} && cat /mnt/file /sys/class/net/eth0/address"))?;
    assert_eq!(found, format!("kept\n{address}"));
    machine.shut_down()
}

/// An emulator with the card that `build-image` would make, and the files that it starts from.
fn emulator(lab: &Lab, system: &str) -> Result<(Command, trestle::build::Output)> {
    let layout = lab.layout_for("rpi4", system)?;
    let mut output = lab.builder.sel4_image(lab.sdk()?, &layout, Access::AsDeclared)?;
    let (qemu, _) = card_board::emulator(
        &lab.builder,
        &layout,
        &mut output,
        &State::lock(&lab.path("state"))?,
        &trestle::storage::Reimport::Nothing,
    )?;
    Ok((qemu, output))
}

fn a_card_that_asks_for_neither_has_no_prompt_and_no_shell(lab: &Lab) -> Result<()> {
    let (qemu, _files) = emulator(lab, &DEFAULT_SYSTEM.replace("= true", "= false"))?;
    let _board = lab.start_with_socket(qemu)?;
    lab.wait_for(|| lab.console().contains("udhcpc: lease of"))?;
    // A shell would start right after the lease.
    std::thread::sleep(std::time::Duration::from_secs(3));
    let shown = lab.console();
    assert!(shown.contains("Executing script"), "{shown}");
    assert!(!shown.contains("Hit any key") && !shown.contains("built-in shell"), "{shown}");
    Ok(())
}

fn the_self_test_tells_working_devices_from_missing_ones(lab: &Lab) -> Result<()> {
    let system = DEFAULT_SYSTEM
        .replace("prompt = true", "")
        .replace("\"storage\"", "'storage', 'spi', 'usb'");
    let system = system.replace("[vm.guest]", "[vm.guest]\npassthrough = ['i2c', 'uart']");
    fs::write(lab.path("system.toml"), &system)?;
    let (qemu, _files) = emulator(lab, &system)?;
    let _board = lab.start_with_socket(qemu)?;
    let output = lab
        .tool("self-test")?
        .args(["--board", "rpi4", "--timeout", "300", "--serial", "serial"])
        .output()?;
    let report = String::from_utf8(output.stdout)?;
    let works = [
        "io: timer",
        "io: storage",
        "io: spi",
        "io: gpio",
        "guest: i2c",
        "guest: uart",
        "guest: vda",
        "guest: eth0",
    ];
    assert!(works.iter().all(|device| report.contains(&format!("{device} works"))), "{report}");
    assert!(report.contains("io: net FAILS") && report.contains("io: usb FAILS"), "{report}");
    assert_eq!(output.status.code(), Some(1));
    Ok(())
}

fn every_model_builds_single_core_and_smp(lab: &Lab) -> Result<()> {
    let everything =
        DEFAULT_SYSTEM.replace("\"storage\"", "'storage', 'usb', 'gpio', 'i2c', 'spi', 'uart'");
    let smp = everything.replace("[vm.guest]", "[vm.guest]\ncores = [1]");
    for (system, kernel) in [(everything, "/release\t"), (smp, "/smp-release\t")] {
        fs::write(lab.path("system.toml"), system)?;
        for model in ["1", "2gb", "4GB", "8G"] {
            lab.tool("build-image")?.args(["rpi4", "--model", model, "--output", "card"]).read()?;
            let mut record = [0; 512];
            File::open(lab.path("card"))?.read_exact(&mut record)?;
            assert_eq!(
                [record[450], record[466], record[510], record[511]],
                [0x0c, 0x83, 0x55, 0xaa]
            );
            assert!(fs::read_to_string(lab.path("card.versions"))?.contains(kernel));
        }
    }
    Ok(())
}

fn boot_files_leave_other_files_alone(lab: &Lab) -> Result<()> {
    fs::create_dir(lab.path("boot"))?;
    fs::write(lab.path("boot/mine"), "kept")?;
    lab.tool("build-image")?.args(["rpi4", "--boot-files", "boot"]).read()?;
    let names =
        fs::read_dir(lab.path("boot"))?.map(|file| file.ok()?.file_name().into_string().ok());
    let mut names: Vec<String> = names.collect::<Option<_>>().context("unreadable")?;
    names.sort();
    let expected = "bcm2711-rpi-4-b.dtb boot.scr config.txt fixup4.dat mine start4.elf trestle.img u-boot.bin uboot.env versions.txt";
    assert_eq!(names.join(" "), expected);
    Ok(())
}
