//! What a guest sees when each type of backend is killed, and when it hangs.

use anyhow::Result;
use system_plan::device_type::DeviceType;
use trestle::run::Machine;

use self::Outcome::{Pause, Restart};
use crate::devices::{eventually, input_events_arrive, pixels_arrive, samples_arrive};
use crate::{Lab, Test, Tier, case};

const KILL: &str = "KILL";
const HANG: &str = "STOP";

#[derive(Clone, Copy)]
enum Outcome {
    /// The device works on, in the same boot.
    Pause,
    /// The VMM reports the loss, and the device works in the next boot.
    Restart,
}

/// Fails unless the device works.
type Probe = fn(&mut Machine) -> Result<()>;

struct Case<'a> {
    type_name: &'static str,
    keys: &'a str,
    outcome: Outcome,
    /// What the probe needs in the guest.
    packages: &'static [&'static str],
    probe: Probe,
}

impl<'a> Case<'a> {
    const fn new(type_name: &'static str, keys: &'a str, outcome: Outcome, probe: Probe) -> Self {
        Self { type_name, keys, outcome, packages: &[], probe }
    }

    const fn with(self, packages: &'static [&'static str]) -> Self {
        Self { packages, ..self }
    }
}

/// A probe that is one command in the guest.
macro_rules! succeeds {
    ($command:expr) => {
        |machine| eventually(machine, "guest", $command)
    };
}

const IMAGE: &str = "image = 'disk.img'\nsize = '8M'";
const READ_BLOCK: &str = "dd if=/dev/vda of=/dev/null count=1 iflag=direct";
const READ_SCSI: &str = "dd if=/dev/sda of=/dev/null count=1 iflag=direct";
/// Nothing listens, and only a backend can say so.
const VSOCK_REFUSES: &str = "socat /dev/null VSOCK-CONNECT:2:1 2>&1 | grep reset";
const SCSI: Case = Case::new("scsi", IMAGE, Pause, succeeds!(READ_SCSI));
const CASES: [Case; 13] = [
    Case::new("block", IMAGE, Pause, succeeds!(READ_BLOCK)),
    SCSI,
    Case::new("net", "backend = 'trestle-net'", Pause, succeeds!("ping -c 1 -W 1 192.168.100.1")),
    Case::new("rng", "", Pause, succeeds!("head -c 4k /dev/hwrng >/dev/null")),
    Case::new("console", "", Pause, succeeds!("echo hello >/dev/hvc0")),
    Case::new("fs", "folder = 'f'\nmount = '/mnt'", Restart, succeeds!("date >/mnt/now")),
    Case::new("i2c", "", Restart, succeeds!("i2cget -y 0 0x50 1")),
    Case::new("gpio", "", Restart, a_line_follows_its_pull).with(&["gpiod"]),
    Case::new("input", "", Restart, input_events_arrive),
    Case::new("sound", "source = 'file:/tmp/played,raw'", Restart, samples_arrive)
        .with(&["alsa-utils"]),
    Case::new("gpu", "", Restart, pixels_arrive),
    Case::new("can", "", Restart, succeeds!("ip link set can0 up")),
    Case::new("vsock", "", Restart, succeeds!(VSOCK_REFUSES)).with(&["socat"]),
];

/// All but `recovery`. The daemon writes through, so that a relay is safe.
const CUSTOM_DISK: &str = "virtio_id = 2\nqueues = [128]\nconfig_size = 60\npackages = ['qemu-utils']
    command = ['qemu-storage-daemon',
        '--blockdev', 'file,node-name=disk,filename={image},cache.direct=on',
        '--export', 'vhost-user-blk,id=disk,node-name=disk,writable=on,writethrough=on,addr.type=unix,addr.path={socket}']";

pub fn tests() -> Vec<Test> {
    let each_type = DeviceType::names().map(|name| {
        let test = Test::new(
            Tier::Sel4,
            format!("a_backend_is_killed_and_then_hangs/{name}"),
            move |lab| {
                let case = CASES.iter().find(|case| case.type_name == name);
                strike(lab, case.expect("each type needs a case"), &[KILL, HANG])
            },
        );
        // The others' hangs take 10 s to notice.
        if ["block", "net", "rng", "scsi"].contains(&name) { test } else { test.long() }
    });
    let custom = ["none", "relay"].into_iter().flat_map(|recovery| {
        [
            case!(Sel4, a_custom_backend_is_killed, recovery),
            // The bridge takes 30 s to notice.
            case!(Sel4, a_custom_backend_hangs, recovery).long(),
        ]
    });
    let others = [case!(Sel4, a_scsi_disk_that_has_failed_for_good_fails_its_commands)];
    each_type.chain(custom).chain(others).collect()
}

fn a_line_follows_its_pull(machine: &mut Machine) -> Result<()> {
    eventually(machine, "guest", "[ -c /dev/gpiochip0 ]")?;
    for (pull, value) in [("up", "1\n"), ("down", "0\n")] {
        machine.run("io", &format!("echo pull-{pull} >/run/mock-gpio/sim_gpio5/pull"))?;
        assert_eq!(machine.run("guest", "gpioget --numeric --chip 0 5")?, value);
    }
    Ok(())
}

fn a_write_reaches_the_image(machine: &mut Machine) -> Result<()> {
    let write = "head -c 4k /dev/urandom >data && dd if=data of=/dev/vda bs=4k oflag=direct";
    let written = machine.run("guest", &format!("{write} && md5sum <data"))?;
    assert_eq!(
        machine.run("io", "dd if=/data/disks/disk.img bs=4k count=1 iflag=direct | md5sum")?,
        written
    );
    assert_eq!(
        machine.run("guest", "dd if=/dev/vda bs=4k count=1 iflag=direct | md5sum")?,
        written
    );
    Ok(())
}

fn boot(lab: &Lab, guest_keys: &str, case: &Case) -> Result<Machine> {
    let Case { type_name, keys, packages, probe, .. } = case;
    std::fs::write(lab.path("signal"), include_str!("../programs/signal-backend.sh"))?;
    let mut machine = lab.boot(&format!(
        "[service.io]\nmemory = '256M'\npassthrough = ['storage']\nfiles = {{ '/signal' = 'signal' }}
         [vm.guest]\nmemory = '192M'\npackages = {packages:?}\n{guest_keys}
         [[vm.guest.device]]\ntype = '{type_name}'\n{keys}"
    ))?;
    probe(&mut machine).map(|()| machine)
}

/// Sends the backend each signal in turn.
fn strike(lab: &Lab, case: &Case, signals: &[&str]) -> Result<()> {
    let mut machine = boot(lab, "", case)?;
    for (failures, signal) in (1..).zip(signals) {
        machine.run("io", &format!("/signal {signal} guest.0"))?;
        let restarts = match case.outcome {
            Pause => 0,
            Restart => failures,
        };
        lab.step_until(&mut machine, "guest: booting", 1 + restarts)?;
        (case.probe)(&mut machine)?;
        assert_eq!(lab.count("guest: has lost a device"), restarts);
        assert_eq!(lab.count("guest: booting"), 1 + restarts);
    }
    machine.shut_down()?;
    let sent = |signal| signals.iter().filter(|it| **it == signal).count();
    // A dying process closes its socket before its exit status can be had.
    assert_eq!(lab.count("was ended by SIGKILL") + lab.count("hung up"), sent(KILL));
    assert_eq!(lab.count("has completed nothing") + lab.count("does not answer"), sent(HANG));
    Ok(())
}

fn strike_custom(lab: &Lab, recovery: &str, signal: &str) -> Result<()> {
    let keys = format!("{IMAGE}\n{CUSTOM_DISK}\nrecovery = '{recovery}'");
    let outcome = if recovery == "none" { Restart } else { Pause };
    strike(lab, &Case::new("custom", &keys, outcome, a_write_reaches_the_image), &[signal])
}

fn a_custom_backend_is_killed(lab: &Lab, recovery: &str) -> Result<()> {
    strike_custom(lab, recovery, KILL)
}

fn a_custom_backend_hangs(lab: &Lab, recovery: &str) -> Result<()> {
    strike_custom(lab, recovery, HANG)
}

fn a_scsi_disk_that_has_failed_for_good_fails_its_commands(lab: &Lab) -> Result<()> {
    let mut machine = boot(lab, "restart = 'never'", &SCSI)?;
    machine.run("io", "rm /usr/bin/trestle-block; /signal KILL guest.0")?;
    lab.step_until(&mut machine, "its backend keeps failing", 1)?;
    let read = machine.capture("guest", READ_SCSI)?;
    assert!(read.status != 0 && read.errors.contains("error"), "{read:?}");
    machine.shut_down()
}
