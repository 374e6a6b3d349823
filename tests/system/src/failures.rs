//! Guests that crash, hang or end abruptly, and what the user learns of it.

use std::fs;

use anyhow::Result;
use system_plan::Software;

use crate::command_line::{assert_ended, text};
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Core, a_command_fails_when_the_watchdog_ends_its_guest),
        case!(Core, a_kernel_with_the_default_command_line_is_restarted_after_a_panic),
        case!(Sel4, a_run_that_a_panic_ends_shows_the_whole_report),
        case!(Core, a_guests_last_words_come_before_its_end),
        case!(Kvm, restart_policies_decide_what_follows_an_end),
        case!(Kvm, a_guest_that_loses_its_folder_comes_back),
        case!(Core, a_run_fails_if_a_backend_cannot_start),
    ]
}

const OWN_KERNEL: &str = "kernel = 'Image'\n";

fn a_command_fails_when_the_watchdog_ends_its_guest(lab: &Lab) -> Result<()> {
    let mut software = Software::bare("own");
    software.init.shell = true;
    fs::write(lab.path("initrd"), lab.builder.initramfs(&software, &mut lab.builder.output()?)?)?;
    fs::copy(&lab.builder.linux.image, lab.path("Image"))?;
    let guest = format!("{OWN_KERNEL}initrd = 'initrd'\nwatchdog = '3s'");
    let mut machine = lab.boot(&Lab::system("all", &guest))?;
    let error = machine.capture("guest", "echo x >/dev/watchdog; sleep 500").unwrap_err();
    assert_eq!(error.to_string(), "guest crashed");
    assert_eq!(machine.run("guest", "echo back")?, "back\n");
    assert_eq!((lab.count("guest: its watchdog ran out"), lab.count("guest: booting")), (1, 2));
    machine.shut_down()
}

/// It panics because it has no root.
fn a_kernel_with_the_default_command_line_is_restarted_after_a_panic(lab: &Lab) -> Result<()> {
    fs::copy(&lab.builder.linux.image, lab.path("Image"))?;
    let mut machine = lab.boot(&Lab::system("all", OWN_KERNEL))?;
    lab.step_until(&mut machine, "guest: booting", 2)?;
    assert_eq!((lab.count("Kernel panic"), lab.count("guest: crashed")), (1, 1));
    Ok(())
}

fn a_run_that_a_panic_ends_shows_the_whole_report(lab: &Lab) -> Result<()> {
    fs::copy(&lab.builder.linux.image, lab.path("Image"))?;
    let mut machine =
        lab.boot(&format!("[vm.guest]\nmemory = '128M'\nshared_memory = 'all'\n{OWN_KERNEL}"))?;
    assert_eq!(machine.wait_until_up("guest").unwrap_err().to_string(), "guest crashed");
    machine.shut_down()?;
    assert_eq!((lab.count("Memory Limit: none"), lab.count("guest: crashed")), (1, 1));
    Ok(())
}

/// An arm64 Image that writes `text` to its console and powers off at once.
fn talker(text: &str) -> Vec<u8> {
    const BRANCH_OVER_HEADER: u32 = 0x1400_0010;
    const CODE: [u32; 11] = [
        0xd2a1_2001, // mov x1, #0x9000000
        0x1000_0143, // adr x3, text
        0x3840_1464, // next: ldrb w4, [x3], #1
        0x3400_00a4, // cbz w4, end
        0xb940_1825, // full: ldr w5, [x1, #0x18]
        0x372f_ffe5, // tbnz w5, #5, full
        0xb900_0024, // str w4, [x1]
        0x17ff_fffb, // b next
        0x52b0_8000, // end: mov w0, #0x84000000
        0x7280_0100, // movk w0, #8
        0xd400_0003, // smc #0
    ];
    let mut header = [0; 16];
    (header[0], header[14]) = (BRANCH_OVER_HEADER, u32::from_le_bytes(*b"ARM\x64"));
    let words = header.into_iter().chain(CODE).flat_map(u32::to_le_bytes);
    words.chain(text.bytes()).chain([0]).collect()
}

fn a_guests_last_words_come_before_its_end(lab: &Lab) -> Result<()> {
    fs::write(lab.path("Image"), talker(&("last words\n".repeat(400) + "unfinished")))?;
    let mut machine = lab.boot(&Lab::system("all", OWN_KERNEL))?;
    lab.step_until(&mut machine, "guest: powered off", 1)?;
    assert_eq!((lab.count("guest| last words\n"), lab.count("guest| unfinished\n")), (400, 1));
    Ok(())
}

fn restart_policies_decide_what_follows_an_end(lab: &Lab) -> Result<()> {
    let rest =
        "restart = 'always'\n[vm.once]\nmemory = '128M'\nshared_memory = 'all'\nrestart = 'never'";
    let mut machine = lab.boot(&Lab::system("all", rest))?;
    machine.run("guest", "poweroff")?;
    assert!(machine.capture("once", "echo c >/proc/sysrq-trigger").is_err());
    lab.step_until(&mut machine, "once: powered off", 1)?;
    lab.step_until(&mut machine, "guest: booting", 2)?;
    machine.run("guest", "true")?;
    machine.shut_down()?;
    assert_eq!((lab.count("guest: booting"), lab.count("once: booting")), (2, 1));
    Ok(())
}

fn a_guest_that_loses_its_folder_comes_back(lab: &Lab) -> Result<()> {
    let folder = "device = [{ type = 'fs', folder = 'f', mount = '/mnt' }]";
    let mut machine = lab.boot(&Lab::system("window", folder))?;
    machine.run("guest", "echo kept >/mnt/file; sync")?;
    machine.run("io", "kill -KILL $(pidof trestle-folder)")?;
    lab.step_until(&mut machine, "guest: has lost a device", 1)?;
    lab.step_until(&mut machine, "guest: booting", 2)?;
    assert_eq!(machine.run("guest", "cat /mnt/file")?, "kept\n");
    machine.shut_down()
}

fn a_run_fails_if_a_backend_cannot_start(lab: &Lab) -> Result<()> {
    let device = "[[vm.guest.device]]\ntype = 'custom'\nvirtio_id = 4\nqueues = [8]\n\
                  command = ['false', '{socket}']";
    fs::write(lab.path("system.toml"), Lab::system("window", device))?;
    let output = lab.run_qemu(&["guest:echo ran"])?.output()?;
    assert_ended(&output, 1, "ran\n");
    assert!(text(&output.stderr).contains("error: the backend of guest.0 has failed"));
    Ok(())
}
