use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use system_plan::DEFAULT_SYSTEM;
use trestle::run::Machine;

use crate::{Lab, SHARING, Test, case, script};

const DEVICES_WORK: &str = "echo data | dd of=/dev/vda conv=fsync && ping -c 1 10.0.2.2";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        case!(Core, four_vcpus_go_offline_and_online).long(),
        case!(Core, the_clock_is_set_and_the_generator_seeded),
        case!(Core, poweroff_stops_that_vm_alone),
        case!(Core, devices_work_after_each_reboot, 2),
        case!(Sel4, devices_work_after_each_reboot, 20).long(),
        case!(Sel4, io_goes_on_while_both_vms_compute),
        case!(Sel4, devices_work_after_the_service_vm_reboots),
        case!(Sel4, a_guest_and_its_service_vm_have_four_vcpus_each),
        case!(Sel4, vms_on_separate_cores_do_io).long(),
        case!(Sel4, a_panic_is_reported_and_the_guest_comes_back),
        case!(Sel4, a_reboot_from_inside_an_interrupt_handler_leaves_nothing_active).long(),
    ];
    tests.extend(SHARING.map(|sharing| case!(Sel4, idle_vms_sleep_and_still_wake, sharing)));
    tests
}

fn four_vcpus_go_offline_and_online(lab: &Lab) -> Result<()> {
    let mut machine =
        lab.boot(&DEFAULT_SYSTEM.replace("[vm.guest]", "[vm.guest]\ncores = [0, 0, 0, 0]"))?;
    let counts = machine.run("guest", &script!("cycle-cpus", 20))?;
    assert_eq!(counts, format!("4\n{}", "1\n4\n".repeat(20)));
    machine.run("guest", &format!("taskset 8 sh -c '{DEVICES_WORK}'"))?;
    machine.shut_down()
}

fn the_clock_is_set_and_the_generator_seeded(lab: &Lab) -> Result<()> {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let before = now();
    let mut machine = lab.boot(DEFAULT_SYSTEM)?;
    let seconds: u64 = machine.run("guest", "date +%s")?.trim().parse()?;
    assert!((before - 3..=now() + 3).contains(&seconds));
    let log = machine.run("guest", "dmesg")?;
    assert!(
        log.find("crng init done").is_some_and(|at| Some(at) < log.find("Kernel command line"))
    );
    machine.shut_down()
}

fn poweroff_stops_that_vm_alone(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&format!("{DEFAULT_SYSTEM}[vm.other]\nmemory = '64M'"))?;
    machine.run("other", "poweroff")?;
    assert_eq!(machine.wait_until_up("other").unwrap_err().to_string(), "other is powered off");
    machine.run("guest", DEVICES_WORK)?;
    machine.shut_down()
}

fn devices_work_after_each_reboot(lab: &Lab, reboots: usize) -> Result<()> {
    let mut machine = lab.boot(DEFAULT_SYSTEM)?;
    // Every other time the devices are still busy, and the driver does not reset them.
    let abrupt =
        "dd if=/dev/vda of=/dev/null bs=1M iflag=direct & sleep 0.1; echo b >/proc/sysrq-trigger";
    for reboot in ["reboot", abrupt].into_iter().cycle().take(reboots) {
        machine.run("guest", &format!("touch marker; {reboot}"))?;
        machine.run("guest", &format!("test ! -e marker && {DEVICES_WORK}"))?;
    }
    machine.shut_down()
}

/// Neither VM is ever idle, so neither hands the core over or finds its events by polling.
fn io_goes_on_while_both_vms_compute(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(DEFAULT_SYSTEM)?;
    for vm in ["guest", "io"] {
        machine.run(vm, "while :; do :; done &")?;
        let copy = "head -c 400k /dev/urandom >data && dd if=data of=/dev/vda bs=4k oflag=direct";
        let compare = "dd if=/dev/vda bs=4k count=100 iflag=direct | cmp - data";
        machine.run("guest", &format!("{copy} && {compare} && {DEVICES_WORK}"))?;
    }
    machine.shut_down()
}

fn devices_work_after_the_service_vm_reboots(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(DEFAULT_SYSTEM)?;
    machine.run("guest", DEVICES_WORK)?;
    machine.run("io", "reboot")?;
    machine.wait_until_up("io")?;
    machine.run("guest", DEVICES_WORK)?;
    machine.shut_down()
}

fn a_guest_and_its_service_vm_have_four_vcpus_each(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("four-vcpus")?)?;
    assert_eq!(machine.run("io", "nproc")? + &machine.run("guest", "nproc")?, "4\n4\n");
    let work = [include_str!("../scripts/disk-keeps-data.sh"), "ping -c 1 10.0.2.2 >/dev/null"];
    let on_each = script!("on-each-cpu", work.concat());
    assert_eq!(machine.run("guest", &on_each)?, "0\n1\n2\n3\n");
    machine.shut_down()
}

fn vms_on_separate_cores_do_io(lab: &Lab) -> Result<()> {
    let layout = lab.layout(Lab::example("separate-cores")?)?;
    assert!(layout.is_smp());
    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    machine.run("guest", &script!("disk-keeps-data", 0))?;
    machine.run("guest", "ping -c 3 10.0.2.2")?;
    machine.shut_down()
}

fn wait_until_back(machine: &mut Machine) -> Result<()> {
    while machine.wait_until_up("guest").is_err() {
        machine.step()?;
    }
    machine.run("guest", DEVICES_WORK).map(drop)
}

fn a_panic_is_reported_and_the_guest_comes_back(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(DEFAULT_SYSTEM)?;
    let error = machine.capture("guest", "echo c >/proc/sysrq-trigger").unwrap_err();
    assert_eq!(error.to_string(), "guest crashed");
    wait_until_back(&mut machine)?;
    machine.shut_down()
}

/// An RCU stall panics from the timer's handler.
fn a_reboot_from_inside_an_interrupt_handler_leaves_nothing_active(lab: &Lab) -> Result<()> {
    let mut machine =
        lab.boot(&DEFAULT_SYSTEM.replace("[vm.guest]", "[vm.guest]\ncores = [0, 0]"))?;
    let stall = script!("stall-rcu");
    assert_eq!(machine.capture("guest", &stall).unwrap_err().to_string(), "guest crashed");
    assert!(lab.console().contains("RCU Stall"));
    wait_until_back(&mut machine)?;
    machine.run("guest", "taskset 1 sleep 0.1 && taskset 2 sleep 0.1")?;
    machine.shut_down()
}

pub fn exits(machine: &mut Machine, vm: &str) -> Result<u64> {
    let counters = machine.counters(vm)?.into_iter();
    Ok(counters.filter(|(name, _)| name.ends_with("-exits")).map(|(_, count)| count).sum())
}

fn idle_vms_sleep_and_still_wake(lab: &Lab, sharing: &str) -> Result<()> {
    let mut machine =
        lab.boot(&DEFAULT_SYSTEM.replace("= \"window\"", &format!("= '{sharing}'")))?;
    machine.run("guest", "sleep 1")?;
    let mut exits = || anyhow::Ok(exits(&mut machine, "io")? + exits(&mut machine, "guest")?);
    let before = exits()?;
    std::thread::sleep(Duration::from_secs(5));
    let idle_exits = exits()? - before;
    // A VM that spun would exit a hundred thousand times, and one that ticked, 1,500.
    assert!(before > 0 && idle_exits < 1000, "{idle_exits} exits");
    machine.shut_down()
}
