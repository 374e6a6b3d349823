//! What a board keeps across a reset: its logs, its time and its identity.

use std::fs;
use std::net::UdpSocket;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use trestle::host::process::CommandOutcome;
use trestle::run::Machine;

use crate::network::LOOPBACK;
use crate::product::{make_ssh_key, ssh_command};
use crate::updates::{self, SLOTS, build_update, make_keys, over_ssh, reboot};
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, logs_and_the_cause_of_a_start_outlast_a_reset_and_a_power_cut),
        case!(Sel4, guests_follow_ntp_and_time_never_goes_back),
        case!(Sel4, the_emulated_pi_keeps_time_without_a_clock).long(),
        case!(Sel4, logs_are_bounded_and_spare_the_card).long(),
        case!(Sel4, a_board_restarts_when_its_caretaker_stays_down).long(),
        case!(Sel4, a_minimal_service_vm_can_be_the_caretaker).long(),
        case!(Sel4, a_card_keeps_its_identity_through_an_update).long(),
    ]
}

/// `io` has the line `in_io`.
fn system(in_io: &str) -> String {
    format!(
        "[service.io]\nmemory = '128M'\npassthrough = ['net', 'storage']\ncontrols_board = true\n{in_io}
         [vm.guest]\nmemory = '96M'"
    )
}

fn assert_started(machine: &mut Machine, cause: &str) -> Result<()> {
    assert_eq!(machine.run("io", "trestlectl board status")?, format!("started: {cause}\n"));
    Ok(())
}

fn logs_and_the_cause_of_a_start_outlast_a_reset_and_a_power_cut(lab: &Lab) -> Result<()> {
    let (mut machine, disk) = lab.boot_volatile(&system(""), 0)?;
    assert_started(&mut machine, "this is the board's first start")?;
    for (count, vm) in (1..).zip(["guest", "io"]) {
        machine.run(vm, &format!("echo last words of {vm} >/dev/console"))?;
        assert!(machine.run(vm, "echo c >/proc/sysrq-trigger").is_err());
        lab.step_until(&mut machine, ": crashed", count)?;
    }
    reboot(&mut machine)?;
    assert_started(&mut machine, "a reboot was asked for")?;
    machine.run("guest", "echo before the cut >/dev/console")?;
    let saved = "until grep -q 'the cut' /data/board/logs/guest.console; do sleep 0.2; done";
    machine.run("io", &format!("{saved}; trestlectl logs guest"))?;
    disk.cut(machine);

    let mut machine = lab.boot(&system(""))?;
    assert_started(&mut machine, "the power was cut")?;
    for vm in ["guest", "io"] {
        let console = machine.run("io", &format!("trestlectl logs {vm}"))?;
        for line in [&format!("last words of {vm}\n"), "Kernel panic - not syncing: sysrq"] {
            assert_eq!(console.matches(line).count(), 1, "{console}");
        }
        assert_eq!(console.contains("before the cut\n"), vm == "guest");
        let events = machine.run("io", &format!("trestlectl logs {vm} --vmm | cut -c22-"))?;
        assert!(events.starts_with("booting\ncrashed\nbooting\n"), "{events}");
    }
    assert_eq!(
        machine.run("io", "trestlectl logs | cut -c22-")?,
        "the board has started: this is the board's first start\n\
         the board restarts, as it was asked to\n\
         the board has started: a reboot was asked for\n\
         the board has started: the power was cut\n"
    );
    machine.run("io", "trestlectl logs | cut -c-20 | sort -c")?;
    machine.shut_down()
}

fn logs_are_bounded_and_spare_the_card(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system(""))?;
    machine.run(
        "guest",
        "yes $(seq 300) | head -c 1500000 >/dev/console; echo the end >/dev/console",
    )?;
    lab.step_until(&mut machine, "the end", 1)?;
    let bytes: u64 = machine.run("io", "cat /data/board/logs/guest.* | wc -c")?.trim().parse()?;
    assert!((256 << 10..=644 << 10).contains(&bytes), "{bytes}");
    assert!(machine.run("io", "trestlectl logs guest")?.ends_with("the end\n"));
    // A line a second would be 90 saves.
    machine.run("guest", "while :; do date; sleep 0.3; done >/dev/console 2>&1 &")?;
    let sizes = "for i in $(seq 90); do wc -c </data/board/logs/guest.console; sleep 1; done";
    let saves: u32 = machine.run("io", &format!("{sizes} | uniq | wc -l"))?.trim().parse()?;
    assert!((2..=25).contains(&saves), "{saves}");
    machine.shut_down()
}

fn a_board_restarts_when_its_caretaker_stays_down(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system(""))?;
    machine.run("io", "poweroff")?;
    lab.step_until(&mut machine, "io: booting", 2)?;
    assert_started(&mut machine, "the service VM with the board's disk stayed down")?;
    machine.shut_down()
}

fn a_minimal_service_vm_can_be_the_caretaker(lab: &Lab) -> Result<()> {
    let services = "services = [['trestlectl', 'board', 'status']]";
    let mut machine = lab.boot(&system(&format!("profile = 'minimal'\n{services}")))?;
    lab.step_until(&mut machine, "started: this is the board's first start", 1)?;
    machine.wait_until_up("guest")?;
    machine.shut_down()
}

/// RFC 5905, 7.3. Its clock is `lead` ahead of this machine's.
fn answer_ntp(server: &UdpSocket, lead: Duration) -> Result<()> {
    const SECONDS_FROM_1900_TO_1970: u64 = 2_208_988_800;
    let mut packet = [0; 48];
    let (_, client) = server.recv_from(&mut packet)?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH)? + lead;
    let fraction = (u64::from(now.subsec_nanos()) << 32) / 1_000_000_000;
    let stamp = ((now.as_secs() + SECONDS_FROM_1900_TO_1970) << 32 | fraction).to_be_bytes();
    // Version 4, a server, of stratum 2.
    packet[..2].copy_from_slice(&[0x24, 2]);
    packet.copy_within(40..48, 24);
    packet[32..].copy_from_slice(&stamp.repeat(2));
    Ok(server.send_to(&packet, client).map(drop)?)
}

fn time_of(machine: &mut Machine, vm: &str) -> Result<u64> {
    Ok(machine.run(vm, "date +%s")?.trim().parse()?)
}

fn guests_follow_ntp_and_time_never_goes_back(lab: &Lab) -> Result<()> {
    // It leads past 2036, when NTP's seconds wrap.
    const LEAD: Duration = Duration::from_secs(15 * 365 * 24 * 60 * 60);
    let true_time = || anyhow::Ok((SystemTime::now().duration_since(UNIX_EPOCH)? + LEAD).as_secs());
    let server = UdpSocket::bind("127.0.0.1:0")?;
    let ntp = format!("ntp = ['{LOOPBACK}:{}']", server.local_addr()?.port());
    server.set_read_timeout(Some(crate::lab::PATIENCE))?;
    let alone = "\n[vm.alone]\nmemory = '96M'\nstandalone = true";
    let (mut machine, disk) = lab.boot_volatile(&(system(&ntp) + alone), 0)?;
    let start = true_time()?;
    let answering = std::thread::spawn(move || answer_ntp(&server, LEAD));
    machine.run("guest", &format!("until [ $(date +%s) -ge {start} ]; do sleep 0.2; done"))?;
    answering.join().expect("it does not panic")?;
    for clock in ["date +%s", "cat /sys/class/rtc/rtc0/since_epoch"] {
        let before = true_time()?;
        let shown: u64 = machine.run("guest", clock)?.trim().parse()?;
        // The answer may have been slow on its way, and an RTC shows whole seconds.
        assert!((before - 4..=true_time()? + 2).contains(&shown), "{clock}: {shown} at {before}");
    }
    assert!(time_of(&mut machine, "alone")? < start);

    let seen = time_of(&mut machine, "guest")?;
    disk.cut(machine);
    let mut machine = assert_goes_on(lab.boot(&system(""))?, seen)?;
    // Only a person sets it back, and that lasts too.
    machine.run("io", "date -s @1500000000")?;
    reboot(&mut machine)?;
    assert!((1_500_000_000..1_500_000_600).contains(&time_of(&mut machine, "guest")?));
    machine.shut_down()
}

/// Through a reboot too, which should cost no leap.
fn assert_goes_on(mut machine: Machine, seen: u64) -> Result<Machine> {
    let after_cut = time_of(&mut machine, "guest")?;
    assert!((seen..seen + 900).contains(&after_cut), "{after_cut} after {seen}");
    reboot(&mut machine)?;
    let after_reboot = time_of(&mut machine, "guest")?;
    assert!((after_cut..after_cut + 200).contains(&after_reboot), "{after_reboot}, {after_cut}");
    Ok(machine)
}

fn the_emulated_pi_keeps_time_without_a_clock(lab: &Lab) -> Result<()> {
    let layout = lab.layout_for("rpi4", &system(""))?;
    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    machine.run("io", "date -s @1900000000")?;
    machine.run("guest", "until [ $(date +%s) -ge 1900000000 ]; do sleep 0.2; done")?;
    let seen = time_of(&mut machine, "guest")?;
    drop(machine);
    assert_goes_on(lab.boot_on(&lab.platform, &layout)?, seen)?.shut_down()
}

fn a_card_keeps_its_identity_through_an_update(lab: &Lab) -> Result<()> {
    make_keys(lab)?;
    let system = |version| updates::system(version, "[vm.other]\nmemory = '96M'");
    drop(lab.launch(&lab.platform, &lab.layout(&system(1))?)?);
    ["for-guest/tls", "for-io"].iter().try_for_each(|it| fs::create_dir_all(lab.path(it)))?;
    fs::write(lab.path("for-guest/tls/key.pem"), "secret\n")?;
    make_ssh_key(lab, "customer")?;
    fs::copy(lab.path("customer.pub"), lab.path("for-io/authorized_keys"))?;
    let parts = ["--name=gate-17", "--files=guest:for-guest", "--files=io:for-io"];
    let refusal = lab.tool("identify")?.arg("state/qemu-virt.img").args(parts).read().unwrap_err();
    assert!(refusal.to_string().contains("has no system slots"), "{refusal}");
    lab.tool("identify")?.arg(SLOTS).args(parts).read()?;

    build_update(lab, "qemu-virt", &system(2))?;
    let (mut machine, [port]) = lab.boot_forwarding(&system(1), "io", [22])?;
    over_ssh(lab, port, "update")?;
    reboot(&mut machine)?;
    let files = "cd /etc/identity; find . -type f | sort | xargs cat";
    assert_eq!(machine.run("guest", files)?, "gate-17\nsecret\n");
    assert_eq!(machine.run("other", files)?, "gate-17\n");
    assert_eq!(
        machine.run("io", "hostname; ps w | grep -o 'hostname:gate.1[7]'")?,
        "gate-17\nhostname:gate-17\n"
    );
    let status = ssh_command(lab, port, ["trestle", "customer"], "board status").read()?;
    assert!(status.starts_with("name:    gate-17\nrunning: version 2"), "{status}");
    machine.shut_down()
}
