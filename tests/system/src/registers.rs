//! What a guest does with the processor itself: system registers, calls and debugging.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::TcpListener;

use anyhow::Result;
use trestle::host::process::{CommandOutcome, command};
use trestle::host::tools;
use trestle::run::Machine;

use crate::containment::{NEIGHBOUR, assert_no_vmm_stopped};
use crate::load::{DiskLoad, TcpLoad};
use crate::network::LOOPBACK;
use crate::{Lab, Test, case};

/// The counters, and the timers' views of them.
const CLOCKS: [&str; 4] = ["S3_3_C14_C0_1", "S3_3_C14_C0_2", "S3_3_C14_C2_0", "S3_3_C14_C3_0"];
/// On QEMU's `virt` machine the timer PD uses it too.
const PHYSICAL_TIMER: [&str; 2] = ["S3_3_C14_C2_1", "S3_3_C14_C2_2"];
const PATTERNS: usize = 5;
/// Where `stepper` stops in each round. After the system call Linux reports a step of its own, and
/// then the processor's.
const STOPS: &str = "[2, 3, 2, 3, 4, 5, 6, 8, 9, 15, 10, 11, 12, 12, 13, 15, 14, 16, 17]\n";

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, no_register_or_call_harms_a_neighbour, "0"),
        case!(Sel4, no_register_or_call_harms_a_neighbour, "1,0").long(),
        case!(Sel4, no_register_reaches_the_next_occupant, "0"),
        case!(Sel4, no_register_reaches_the_next_occupant, "1").long(),
        case!(Sel4, no_register_reaches_the_next_occupant, "1,2").long(),
        // On KVM the processor steps, which shows that the expected stops are right.
        case!(Core, stepping_is_exact_and_stops_nobody, "qemu-virt", "0"),
        case!(Sel4, stepping_is_exact_and_stops_nobody, "qemu-virt", "0,0"),
        case!(Sel4, stepping_is_exact_and_stops_nobody, "qemu-virt", "1").long(),
        case!(Sel4, stepping_is_exact_and_stops_nobody, "qemu-virt", "1,2").long(),
        case!(Sel4, stepping_is_exact_and_stops_nobody, "rpi4", "0").long(),
        case!(Sel4, stepping_is_exact_and_stops_nobody, "rpi4", "2,3").long(),
        case!(Sel4, stepping_is_exact_under_debians_kernel).long(),
        case!(Sel4, gdb_breaks_steps_and_watches).long(),
    ]
}

fn boot_register_guest(lab: &Lab, cores: &str, neighbour: &str) -> Result<Machine> {
    lab.build_guest("register-guest")?;
    let mut machine = lab.boot(&format!(
        "[service.io]\nmemory = '128M'\npassthrough = ['net', 'storage']\nmanages = ['hostile']\n{neighbour}
         [vm.hostile]\nmemory = '16M'\nkernel = 'register-guest'\nshared_memory = 'all'
         restart = 'never'\nwatchdog = 'off'\ncores = [{cores}]"
    ))?;
    lab.step_until(&mut machine, "hostile| all read", 1).map(|()| machine)
}

fn no_register_or_call_harms_a_neighbour(lab: &Lab, cores: &str) -> Result<()> {
    let mut machine =
        boot_register_guest(lab, cores, &format!("[vm.guest]\nmemory = '384M'\n{NEIGHBOUR}"))?;
    let (disk, tcp) = (DiskLoad::start(&mut machine, "")?, TcpLoad::start(&mut machine)?);
    let writes = (1..=PATTERNS).map(|count| (b"w", "written to", count));
    for (key, answer, count) in writes.chain([(b"c", "all called", 1), (b"m", "", 0)]) {
        machine.type_on_console("hostile", key)?;
        lab.step_until(&mut machine, answer, count)?;
        disk.await_progress(&mut machine)?;
        tcp.await_progress(lab)?;
    }
    tcp.finish().and(disk.finish(&mut machine))?;
    let console = lab.console();
    let counts = console.lines().filter_map(|line| line.strip_prefix("hostile| written to "));
    let counts: Vec<u32> = counts.filter_map(|rest| rest.split(' ').next()?.parse().ok()).collect();
    assert!(counts.len() == PATTERNS && counts.iter().all(|&count| count > 80), "{counts:?}");
    assert_no_vmm_stopped(lab);
    assert_eq!((lab.count("guest: booting"), lab.count("hostile: booting")), (1, 1));
    machine.shut_down()
}

fn no_register_reaches_the_next_occupant(lab: &Lab, cores: &str) -> Result<()> {
    let mut machine = boot_register_guest(lab, cores, "")?;
    machine.type_on_console("hostile", b"l")?;
    lab.step_until(&mut machine, "traces left", 1)?;
    machine.run("io", "trestlectl stop hostile --grace 1 && trestlectl start hostile")?;
    lab.step_until(&mut machine, "hostile| all read", 2)?;
    let console = lab.console();
    let found = console.split("hostile| all read").map(|boot| -> BTreeMap<&str, &str> {
        let lines = boot.lines().filter_map(|line| line.strip_prefix("hostile| found "));
        lines.filter_map(|line| line.split_once(' ')).collect()
    });
    let [mut first, mut second, _] = found.collect::<Vec<_>>().try_into().unwrap();
    for name in CLOCKS.iter().chain(&PHYSICAL_TIMER) {
        first.remove(name);
    }
    second.retain(|name, _| !CLOCKS.contains(name));
    assert!(first.len() > 30 && first.contains_key("S3_0_C0_C0_0"), "{first:?}");
    assert_eq!(first, second);
    machine.shut_down()
}

fn stepping_is_exact_and_stops_nobody(lab: &Lab, board: &str, cores: &str) -> Result<()> {
    lab.build_program("stepper")?;
    let system = format!(
        "[service.other]\nmemory = '96M'\nwatchdog = 'off'
         [vm.guest]\nmemory = '96M'\ncores = [{cores}]\nfiles = {{ '/usr/bin/stepper' = 'stepper' }}"
    );
    let mut machine = lab.boot_on(&lab.platform, &lab.layout_for(board, &system)?)?;
    machine.wait_until_up("other")?;
    // The busy shell brings interrupts, and on a second vCPU runs the kernel's same code.
    let stops = machine.run("guest", "while :; do : </; done & stepper 20; kill $!")?;
    assert_eq!(stops, STOPS.repeat(20));
    assert_eq!(machine.run("other", "echo answers")?, "answers\n");
    assert_eq!((lab.count("crashed"), lab.count("has stopped")), (0, 0));
    machine.shut_down()
}

/// Its way back to a program differs from the built-in kernel's, and the VMM has to follow it.
fn stepping_is_exact_under_debians_kernel(lab: &Lab) -> Result<()> {
    lab.build_program("stepper")?;
    lab.tool("debian-guest")?.read()?;
    let (listener, program) =
        (TcpListener::bind("127.0.0.1:0")?, std::fs::read(lab.path("stepper"))?);
    let source = format!("/dev/tcp/{LOOPBACK}/{}", listener.local_addr()?.port());
    std::thread::spawn(move || listener.accept()?.0.write_all(&program));
    let mut machine = lab.boot(Lab::example("debian")?)?;
    machine.run("debian", "until ip -4 address | grep -q 10.0.2; do sleep 1; done")?;
    machine.run("debian", &format!("bash -c 'cat <{source}' >stepper && chmod +x stepper"))?;
    assert_eq!(machine.run("debian", "./stepper 20")?, STOPS.repeat(20));
    machine.shut_down()
}

fn gdb_breaks_steps_and_watches(lab: &Lab) -> Result<()> {
    let library = ("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross");
    tools::install(&lab.builder.cache, &[&[library]])?;
    std::fs::write(lab.path("sum.c"), include_str!("../programs/sum.c"))?;
    let mut compiler = command("aarch64-linux-gnu-gcc");
    compiler
        .current_dir(lab.path(""))
        .args(["-g", "-Wall", "-Wextra", "-Werror", "sum.c", "-o", "sum"])
        .read()?;
    let mut machine = lab.boot(
        "[vm.guest]\nmemory = '384M'\npackages = ['gdb-minimal']\nfiles = { '/usr/bin/sum' = 'sum' }",
    )?;
    let commands = [
        "break add",
        "run",
        "continue",
        "next",
        "print total",
        "delete",
        "watch total",
        "continue",
        "delete",
        "continue",
    ];
    let commands = commands.map(|line| format!("-ex '{line}'")).join(" ");
    let session = machine.run("guest", &format!("gdb -nx -batch {commands} sum"))?;
    let expected = [
        "add (term=1)",
        "add (term=2)",
        "$1 = 3",
        "Old value = 3\nNew value = 6",
        "exited with code 06",
    ];
    assert!(expected.iter().all(|text| session.contains(text)), "{session}");
    machine.shut_down()
}
