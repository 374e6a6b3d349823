//! VMs that span cores, and service VMs on cores of their own.

use std::time::Duration;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use trestle::host::process::{Background, CommandOutcome, command};
use trestle::run::Machine;

use crate::load::{DiskLoad, TcpLoad};
use crate::management::control;
use crate::processor::exits;
use crate::recovery::fell;
use crate::{Lab, Test, case, script};

const SERVICE_ADDRESS: &str = "10.0.2.100";
const DEVICES: &str =
    "device = [{ type = 'block', image = 'a.img', size = '16M' }, { type = 'net' }]";
const PING: &str = "ping -c 2 -A 10.0.2.2";

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, two_cores_bear_stress_beside_io, 5),
        case!(Sel4, two_cores_bear_stress_beside_io, 300).long(),
        case!(Sel4, two_cores_come_through_reboots_and_hot_plug, 2),
        case!(Sel4, two_cores_come_through_reboots_and_hot_plug, 20).long(),
        case!(Sel4, each_vcpu_has_queues_and_takes_the_interrupts_routed_to_it),
        case!(Sel4, a_service_vm_on_its_own_core_needs_no_kicks_and_misses_no_request),
        case!(Sel4, four_cores_boot_on_one_busy_core_of_the_host).long(),
        case!(Sel4, a_slot_on_two_cores_pauses_under_load_and_starts_with_one).long(),
        case!(Sel4, a_service_vm_spans_cores_and_its_idle_vcpus_sleep).long(),
        case!(Sel4, a_budget_caps_a_guest_on_each_of_its_cores).long(),
        case!(Sel4, debian_boots_on_three_cores).long(),
    ]
}

/// The service VM has core 0, and the guest has cores 1 and 2.
fn system(service: &str, guest: &str) -> String {
    Lab::system("window", &format!("cores = [1, 2]\n{DEVICES}\n{guest}"))
        .replace("[service.io]", &format!("[service.io]\n{service}"))
}

fn assert_io_on_each_cpu(machine: &mut Machine, cpus: usize) -> Result<()> {
    let work = [include_str!("../scripts/disk-keeps-data.sh"), PING, ">/dev/null"].concat();
    let all: String = (0..cpus).map(|cpu| format!("{cpu}\n")).collect();
    assert_eq!(machine.run("guest", &script!("on-each-cpu", work))?, all);
    Ok(())
}

fn two_cores_bear_stress_beside_io(lab: &Lab, seconds: u32) -> Result<()> {
    let service = format!("address = '{SERVICE_ADDRESS}/24'\npackages = ['iperf3']");
    let system = system(&service, "packages = ['fio', 'iperf3', 'stress-ng']");
    // stress-ng depends on a graphics library.
    let mut machine =
        lab.boot(&system.replace("guest]\nmemory = '256M'", "guest]\nmemory = '640M'"))?;
    machine.run("io", "iperf3 --server --daemon")?;
    let disk = DiskLoad::start(&mut machine, "")?;
    let report = machine.run("guest", &script!("stress-beside-tcp", seconds, SERVICE_ADDRESS))?;
    assert_eq!(report, "futex\ntimer\ntlb-shootdown\nvm\nreceived\nreceived\n");
    disk.finish(&mut machine)?;
    let log = machine.run("guest", "dmesg")?;
    assert!(!log.contains("Call trace") && !log.contains("stall"), "{log}");
    assert_eq!(lab.count(": booting"), 2);
    machine.shut_down()
}

fn two_cores_come_through_reboots_and_hot_plug(lab: &Lab, rounds: usize) -> Result<()> {
    let mut machine = lab.boot(&system("", ""))?;
    let busy = "while dd if=/dev/vda of=/dev/null bs=64k iflag=direct; do :; done 2>/dev/null &";
    machine.run("guest", busy)?;
    let counts = machine.run("guest", &script!("cycle-cpus", rounds))?;
    assert_eq!(counts, format!("2\n{}", "1\n2\n".repeat(rounds)));
    // Every other time the second vCPU resets the VM, under a first that is busy.
    let abrupt = format!("{busy} sleep 0.1; taskset 2 sh -c 'echo b >/proc/sysrq-trigger'");
    for reboot in ["reboot", &abrupt].into_iter().cycle().take(rounds) {
        Lab::be_patient(&mut machine);
        machine.run("guest", reboot)?;
        assert_io_on_each_cpu(&mut machine, 2)?;
    }
    assert_eq!((lab.count("guest: booting"), lab.count("crashed")), (1 + rounds, 0));
    machine.shut_down()
}

fn each_vcpu_has_queues_and_takes_the_interrupts_routed_to_it(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system("", ""))?;
    let queues = "cat /sys/block/vda/mq/*/cpu_list; ls /sys/class/net/eth0/queues";
    assert_eq!(machine.run("guest", queues)?, "0\n1\nrx-0\nrx-1\ntx-0\ntx-1\n");
    let read = "dd if=/dev/vda of=/dev/null count=8 iflag=direct";
    for (device, program) in [("virtio0", read), ("virtio1", PING)] {
        assert_eq!(machine.run("guest", &script!("route-interrupts", device, program))?, "1\n0\n");
    }
    let tap_queues = "ls /sys/class/net/tap1/queues";
    assert_eq!(machine.run("io", tap_queues)?, "tx-0\ntx-1\n");
    // The driver says only once how many pairs it uses, so the next service VM has to remember.
    fell(lab, &mut machine, "io", "echo c >/proc/sysrq-trigger")?;
    assert_io_on_each_cpu(&mut machine, 2)?;
    assert_eq!(machine.run("io", tap_queues)?, "tx-0\ntx-1\n");
    machine.shut_down()
}

fn a_service_vm_on_its_own_core_needs_no_kicks_and_misses_no_request(lab: &Lab) -> Result<()> {
    const READS: u64 = 1000;
    let mut machine = lab.boot(&Lab::system("window", &format!("cores = [1]\n{DEVICES}")))?;
    let read = format!("dd if=/dev/vda of=/dev/null bs=4k count={READS} iflag=direct");
    machine.run("guest", PING)?;
    let before = kicks(&mut machine)?;
    machine.run("guest", &read)?;
    // How many it is spared depends on the host's speed.
    let needed = kicks(&mut machine)? - before;
    assert!(needed < READS, "{needed} kicks");

    let before = exits(&mut machine, "io")?;
    std::thread::sleep(Duration::from_secs(3));
    let idle_exits = exits(&mut machine, "io")? - before;
    // A vCPU that went on spinning would exit 600 times for its ticks.
    assert!(idle_exits < 300, "{idle_exits} exits");

    // Each of these takes the service VM away while it has the guest's kicks turned off.
    machine.run("guest", &format!("while {read}; do echo >>rounds; done 2>/dev/null &"))?;
    let progress = "rm -f rounds; until [ -e rounds ]; do sleep 0.1; done";
    for distraction in ["yes >/dev/null &", "killall yes; killall -9 vhost-bridge"] {
        machine.run("io", distraction)?;
        machine.run("guest", progress)?;
    }
    fell(lab, &mut machine, "io", "echo c >/proc/sysrq-trigger")?;
    machine.run("guest", &format!("{progress}; {PING}"))?;
    assert_eq!((lab.count("completed nothing"), lab.count("guest: booting")), (0, 1));
    machine.shut_down()
}

fn kicks(machine: &mut Machine) -> Result<u64> {
    let counters = machine.counters("guest")?.into_iter();
    Ok(counters.filter(|(name, _)| *name == "kicks").map(|(_, count)| count).sum())
}

fn four_cores_boot_on_one_busy_core_of_the_host(lab: &Lab) -> Result<()> {
    let launch = lab.launch(&lab.platform, &lab.layout(Lab::example("separate-cores")?)?)?;
    // What this thread starts inherits its cores.
    let confined = || {
        let mut only_this = CpuSet::new();
        only_this.set(sched_getcpu()?)?;
        sched_setaffinity(Pid::from_raw(0), &only_this)?;
        let _rival = Background::start(command("sha256sum").arg("/dev/zero"))?;
        let mut machine = lab.start(launch)?;
        assert_io_on_each_cpu(&mut machine, 3)?;
        machine.shut_down()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().expect("an assertion failed"))
}

fn a_slot_on_two_cores_pauses_under_load_and_starts_with_one(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system("manages = ['guest']", "packages = ['fio']"))?;
    let (disk, tcp) = (DiskLoad::start(&mut machine, "")?, TcpLoad::start(&mut machine)?);
    // QEMU translates a program anew for each address, and is slow to wipe such pages.
    machine.run("guest", "echo 0 >/proc/sys/kernel/randomize_va_space")?;
    machine.run("guest", "taskset 2 sh -c 'while usleep 100; do :; done' &")?;
    let pauses =
        "for _ in $(seq 200); do trestlectl pause guest && trestlectl resume guest || exit; done";
    machine.run("io", pauses)?;
    machine.run("guest", "taskset 1 sleep 0.1 && taskset 2 sleep 0.1")?;
    control(&mut machine, "pause guest")?;
    let paused = exits(&mut machine, "guest")?;
    machine.run("io", "sleep 1")?;
    assert_eq!(exits(&mut machine, "guest")?, paused);
    control(&mut machine, "resume guest")?;
    tcp.await_progress(lab)?;
    tcp.finish().and(disk.finish(&mut machine))?;
    for vcpus in [1, 2] {
        control(&mut machine, "stop guest --grace 0")?;
        control(&mut machine, &format!("start guest --vcpus {vcpus}"))?;
        assert_io_on_each_cpu(&mut machine, vcpus)?;
    }
    machine.shut_down()
}

fn a_service_vm_spans_cores_and_its_idle_vcpus_sleep(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system("cores = [0, 3]", ""))?;
    assert_eq!(machine.run("io", "nproc")?, "2\n");
    assert_io_on_each_cpu(&mut machine, 2)?;
    fell(lab, &mut machine, "io", "taskset 2 sh -c 'echo c >/proc/sysrq-trigger'")?;
    assert_io_on_each_cpu(&mut machine, 2)?;
    for vm in ["io", "guest"] {
        let before = exits(&mut machine, vm)?;
        std::thread::sleep(Duration::from_secs(5));
        let idle_exits = exits(&mut machine, vm)? - before;
        // Two vCPUs that only ticked would exit 3,000 times.
        assert!(idle_exits < 1500, "{vm}: {idle_exits} exits");
    }
    machine.shut_down()
}

fn a_budget_caps_a_guest_on_each_of_its_cores(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(
        "[vm.guest]\nmemory = '160M'\ncores = [1, 2]\nbudget = '40ms'\nperiod = '100ms'
         packages = ['rt-tests']",
    )?;
    // A thread that never sleeps sees its clock jump for the rest of each period. A busy host can
    // only lengthen the jumps.
    let watch =
        "cyclictest -q -i 100 -D 2 | sed -n 's/.*Max: *//p' >gap$1; [ $(cat gap$1) -gt 40000 ]";
    machine.run("guest", "taskset 1 yes >/dev/null & taskset 2 yes >/dev/null &")?;
    assert_eq!(machine.run("guest", &script!("on-each-cpu", watch))?, "0\n1\n");
    machine.shut_down()
}

fn debian_boots_on_three_cores(lab: &Lab) -> Result<()> {
    lab.tool("debian-guest")?.read()?;
    let system = Lab::example("debian")?.replace("[vm.debian]", "[vm.debian]\ncores = [1, 2, 3]");
    let mut machine = lab.boot(&system)?;
    let facts = "cat /proc/1/comm; nproc; ls /sys/block/vda/mq; ls -d /sys/class/net/e*/queues/rx-* | wc -l";
    assert_eq!(machine.run("debian", facts)?, "systemd\n3\n0\n1\n2\n3\n");
    machine.run("debian", "until ip -4 address | grep -q 10.0.2; do sleep 1; done")?;
    machine.shut_down()
}
