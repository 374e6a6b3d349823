//! What a guest sees when each type of backend is killed, and when it hangs.

use anyhow::Result;
use system_plan::device_type::DeviceType;
use trestle::run::Machine;

use crate::{Lab, Test, Tier, case};

#[derive(Clone, Copy)]
enum Outcome {
    /// The device works on, in the same boot.
    Pause,
    /// The VMM reports the loss, and the device works in the next boot.
    Restart,
}

struct Case {
    type_name: &'static str,
    keys: &'static str,
    outcome: Outcome,
    /// A command that needs a working backend.
    probe: &'static str,
}

const fn case(
    type_name: &'static str,
    keys: &'static str,
    outcome: Outcome,
    probe: &'static str,
) -> Case {
    Case { type_name, keys, outcome, probe }
}

const IMAGE: &str = "image = 'disk.img'\nsize = '8M'";
const CASES: [Case; 13] = [
    case("block", IMAGE, Outcome::Pause, "dd if=/dev/vda of=/dev/null count=1 iflag=direct"),
    case("scsi", IMAGE, Outcome::Pause, "dd if=/dev/sda of=/dev/null count=1 iflag=direct"),
    case("net", "backend = 'trestle-net'", Outcome::Pause, "ping -c 1 -W 1 192.168.100.1"),
    case("rng", "", Outcome::Pause, "head -c 4k /dev/hwrng >/dev/null"),
    case("console", "", Outcome::Pause, "echo hello >/dev/hvc0"),
    case("fs", "folder = 'f'\nmount = '/mnt'", Outcome::Restart, "date >/mnt/now"),
    case("i2c", "", Outcome::Restart, "i2cget -y 0 0x50 1"),
    case("gpio", "", Outcome::Restart, "test -c /dev/gpiochip0"),
    case("input", "", Outcome::Restart, "grep -q Trestle /proc/bus/input/devices"),
    case("sound", "", Outcome::Restart, "test -c /dev/snd/pcmC0D0p"),
    case("gpu", "", Outcome::Restart, "test -c /dev/fb0"),
    case("can", "", Outcome::Restart, "ip link set can0 up"),
    // Nothing listens, and only a backend can say so.
    case("vsock", "", Outcome::Restart, "socat /dev/null VSOCK-CONNECT:2:1 2>&1 | grep reset"),
];

pub fn tests() -> Vec<Test> {
    let each_type = DeviceType::names().map(|name| {
        let test = Test::new(
            Tier::Sel4,
            format!("a_backend_is_killed_and_then_hangs/{name}"),
            move |lab| {
                let case = CASES.iter().find(|case| case.type_name == name);
                kill_and_then_hang(lab, case.expect("each type needs a case"))
            },
        );
        // Its driver takes a kernel of its own.
        if name == "can" { test.long() } else { test }
    });
    let others = [case!(Sel4, a_scsi_disk_that_has_failed_for_good_fails_its_commands)];
    each_type.chain(others).collect()
}

fn boot(lab: &Lab, guest_keys: &str, case: &Case) -> Result<Machine> {
    let Case { type_name, keys, .. } = case;
    std::fs::write(lab.path("signal"), include_str!("../programs/signal-backend.sh"))?;
    let mut machine = lab.boot(&format!(
        "[service.io]\nmemory = '256M'\npassthrough = ['storage']\nfiles = {{ '/signal' = 'signal' }}
         [vm.guest]\nmemory = '192M'\npackages = ['socat']\n{guest_keys}
         [[vm.guest.device]]\ntype = '{type_name}'\n{keys}"
    ))?;
    probe(&mut machine, case).map(|()| machine)
}

fn probe(machine: &mut Machine, Case { probe, .. }: &Case) -> Result<()> {
    let script = format!("for i in $(seq 100); do {probe} && exit; sleep 0.2; done; exit 1");
    machine.run("guest", &script).map(drop)
}

fn kill_and_then_hang(lab: &Lab, case: &Case) -> Result<()> {
    let mut machine = boot(lab, "", case)?;
    for (failures, signal) in [(1, "KILL"), (2, "STOP")] {
        machine.run("io", &format!("/signal {signal} guest.0"))?;
        let restarts = match case.outcome {
            Outcome::Pause => 0,
            Outcome::Restart => failures,
        };
        lab.step_until(&mut machine, "guest: booting", 1 + restarts)?;
        probe(&mut machine, case)?;
        assert_eq!(lab.count("guest: has lost a device"), restarts);
        assert_eq!(lab.count("guest: booting"), 1 + restarts);
    }
    machine.shut_down()?;
    // A dying process closes its socket before its exit status can be had.
    assert_eq!(lab.count("was ended by SIGKILL") + lab.count("hung up"), 1);
    assert_eq!(lab.count("has completed nothing") + lab.count("does not answer"), 1);
    Ok(())
}

fn a_scsi_disk_that_has_failed_for_good_fails_its_commands(lab: &Lab) -> Result<()> {
    let scsi = &CASES[1];
    let mut machine = boot(lab, "restart = 'never'", scsi)?;
    machine.run("io", "rm /usr/bin/trestle-block; /signal KILL guest.0")?;
    lab.step_until(&mut machine, "its backend keeps failing", 1)?;
    let read = machine.capture("guest", scsi.probe)?;
    assert!(read.status != 0 && read.errors.contains("error"), "{read:?}");
    machine.shut_down()
}
