//! Backends, bridges, service VMs and VMMs that die or hang under a guest's feet.

use std::io::Write;
use std::net::TcpListener;

use anyhow::{Context, Result};
use trestle::host::process::{CommandOutcome, command};
use trestle::host::tools;
use trestle::run::{Machine, gdb};

use crate::load::{DiskLoad, TcpLoad};
use crate::network::{LOOPBACK, echo_through_this_machine};
use crate::{Lab, Test, case, script};

const OURS: &str = "trestle-block";
const STOCK: &str = "qemu-storage-daemon";
/// AArch64's `udf #0`, and `b .`.
const CRASH: u32 = 0;
const HANG: u32 = 0x1400_0000;
const TIMER_HANDLER: &str = "arch_timer_handler_virt";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        case!(Sel4, io_survives, "STOP", STOCK, 1).long(),
        case!(Sel4, io_survives, "STOP", "trestle-", 1),
        case!(Sel4, a_disk_with_no_backend_fails_its_requests),
        case!(Sel4, a_guest_that_loses_a_shared_folder_is_restarted),
        case!(Sel4, a_guest_that_hangs_is_restarted, "0"),
        case!(Sel4, a_guest_that_hangs_is_restarted, "1,2").long(),
        case!(Sel4, a_dead_vmm_is_reported_and_restarted, "0"),
        case!(Sel4, a_dead_vmm_is_reported_and_restarted, "1,2").long(),
    ];
    for (kills, restarts) in [(2, 5), (100, 20)] {
        let counted = ["trestle-", STOCK, "vhost-bridge"]
            .map(|victim| case!(Sel4, io_survives, "KILL", victim, kills));
        let others = [
            case!(Sel4, io_survives_the_service_vm, restarts),
            case!(Sel4, passt_comes_back, kills),
        ];
        tests.extend(
            counted
                .into_iter()
                .chain(others)
                .map(|test| if kills > 10 { test.long() } else { test }),
        );
    }
    tests
}

fn system(disk: &str, net: &str) -> String {
    let devices = format!(
        "packages = ['fio']
         device = [{{ type = 'block', image = 'disk.img', size = '16M', backend = '{disk}' }},
                   {{ type = 'net', backend = '{net}' }}]"
    );
    Lab::system("window", &devices)
}

/// Strikes `count` times, each time when the guest's I/O is flowing.
fn under_load(
    lab: &Lab,
    what: &str,
    mut machine: Machine,
    count: u32,
    mut strike: impl FnMut(&mut Machine, u32) -> Result<()>,
) -> Result<()> {
    let (disk, tcp) = (DiskLoad::start(&mut machine, "")?, TcpLoad::start(&mut machine)?);
    for round in 0..count {
        Lab::be_patient(&mut machine);
        tcp.await_progress(lab)?;
        strike(&mut machine, round)?;
        disk.await_progress(&mut machine)?;
    }
    tcp.await_progress(lab)?;
    let (tcp, disk) = (tcp.finish()?, disk.finish(&mut machine)?);
    println!("longest pause over {count} x {what}: disk {disk:.2?}, TCP {tcp:.2?}");
    let is_unaware =
        !lab.console().contains("trestle: guest: virtio") && lab.count("guest: booting") == 1;
    assert!(is_unaware && !machine.run("guest", "dmesg")?.contains("I/O error"));
    machine.shut_down()
}

/// Signals every program whose name starts so, and returns once all have gone.
fn signal(machine: &mut Machine, signal: &str, victim: &str) -> Result<()> {
    let names = if victim == "trestle-" { "trestle-block trestle-net" } else { victim };
    machine.run("io", &script!("signal-and-await-end", signal, names)).map(drop)
}

/// vhost-net is a thread of the bridge, and so dies with it.
fn io_survives(lab: &Lab, how: &str, victim: &str, count: u32) -> Result<()> {
    let system = match victim {
        "trestle-" => system(OURS, "trestle-net"),
        STOCK => system(STOCK, "vhost-net"),
        _ => system(OURS, "vhost-net"),
    };
    under_load(lab, &format!("{how} {victim}"), lab.boot(&system)?, count, |machine, _| {
        signal(machine, how, victim)
    })
}

/// Its connections end with it, but the guest's NIC does not.
fn passt_comes_back(lab: &Lab, count: u32) -> Result<()> {
    let mut machine = lab.boot(&system(OURS, "passt"))?;
    let disk = DiskLoad::start(&mut machine, "--rate_iops=50")?;
    for _ in 0..count {
        Lab::be_patient(&mut machine);
        signal(&mut machine, "KILL", "passt")?;
        echo_through_this_machine(&mut machine, "guest", 1)?;
    }
    disk.finish(&mut machine)?;
    machine.shut_down()
}

/// A command that overwrites the first instruction of a function in the VM's kernel.
fn sabotage(machine: &mut Machine, vm: &str, function: &str, instruction: u32) -> Result<String> {
    let script =
        format!("grep 'Kernel code' /proc/iomem; grep -E ' (_stext|{function})$' /proc/kallsyms");
    let found = machine.run(vm, &script)?;
    let numbers = found
        .lines()
        .filter_map(|line| u64::from_str_radix(line.trim().split(['-', ' ']).next()?, 16).ok());
    let [physical, text, function] = numbers.collect::<Vec<_>>()[..].try_into().context(found)?;
    // The image, and the range in iomem, start at the 2 MiB boundary before the text.
    Ok(format!("devmem {} 32 {instruction}", physical + (function - (text & !0x1f_ffff))))
}

/// Runs a command after which the VM has to boot again.
pub fn fell(lab: &Lab, machine: &mut Machine, vm: &str, script: &str) -> Result<()> {
    let boots = lab.count(&format!("{vm}: booting"));
    // It may or may not get to answer.
    _ = machine.capture(vm, script);
    lab.step_until(machine, &format!("{vm}: booting"), boots + 1)?;
    machine.wait_until_up(vm)
}

fn io_survives_the_service_vm(lab: &Lab, count: u32) -> Result<()> {
    let system = system(OURS, "vhost-net").replace("[service.io]", "[service.io]\nwatchdog = '4s'");
    let flood = TcpListener::bind("127.0.0.1:0")?;
    let receive = format!(
        "timeout 3 nc {LOOPBACK} {} -e sh -c 'cat >/dev/null' & sleep 0.5",
        flood.local_addr()?.port()
    );
    std::thread::spawn(move || {
        for mut stream in flood.incoming().flatten().take(count as usize) {
            std::thread::spawn(move || while stream.write_all(&[0; 1 << 16]).is_ok() {});
        }
    });
    under_load(
        lab,
        "restart of the service VM, by hangs too",
        lab.boot(&system)?,
        count,
        |machine, round| {
            let script = match round % 5 {
                0 => "echo c >/proc/sysrq-trigger".into(),
                1 => "reboot".into(),
                2 => sabotage(machine, "io", TIMER_HANDLER, CRASH)?,
                3 => sabotage(machine, "io", TIMER_HANDLER, HANG)?,
                _ => {
                    let script = sabotage(machine, "io", "vm_interrupt", CRASH)?;
                    machine.run("guest", &receive).map(|_| script)?
                }
            };
            fell(lab, machine, "io", &script)
        },
    )?;
    let rounds = count as usize / 5;
    assert_eq!(lab.count("Fatal exception in interrupt"), 2 * rounds);
    assert_eq!(lab.count("io: its watchdog ran out"), rounds);
    Ok(())
}

fn a_disk_with_no_backend_fails_its_requests(lab: &Lab) -> Result<()> {
    let mut machine =
        lab.boot(&system(OURS, "vhost-net").replace("packages", "restart = 'never'\npackages"))?;
    let read = "dd if=/dev/vda of=/dev/null count=1 iflag=direct";
    machine.run("guest", read)?;
    machine.run("io", "rm /usr/bin/trestle-block; kill -STOP $(pidof trestle-block)")?;
    // One that was in flight, and one that comes later.
    for _ in 0..2 {
        assert!(machine.capture("guest", read)?.errors.contains("Input/output error"));
    }
    assert!(lab.console().contains("guest: virtio device 0: its backend failed"));
    machine.shut_down()
}

fn a_guest_that_loses_a_shared_folder_is_restarted(lab: &Lab) -> Result<()> {
    let mut machine = lab
        .boot(&Lab::system("window", "device = [{ type = 'fs', folder = 'f', mount = '/mnt' }]"))?;
    machine.run("guest", "echo kept >/mnt/file; sync")?;
    signal(&mut machine, "KILL", "trestle-folder")?;
    lab.step_until(&mut machine, "guest: has lost a device", 1)?;
    assert_eq!(machine.run("guest", "cat /mnt/file")?, "kept\n");
    assert_eq!(lab.count("guest: booting"), 2);
    machine.shut_down()
}

fn a_guest_that_hangs_is_restarted(lab: &Lab, cores: &str) -> Result<()> {
    let mut machine =
        lab.boot(&Lab::system("window", &format!("watchdog = '4s'\ncores = [{cores}]")))?;
    // One that is only busy is left alone.
    machine.run("guest", "timeout 6 yes >/dev/null; true")?;
    let script = sabotage(&mut machine, "guest", TIMER_HANDLER, HANG)?;
    fell(lab, &mut machine, "guest", &script)?;
    assert_eq!((lab.count("guest: its watchdog ran out"), lab.count("guest: booting")), (1, 2));
    machine.shut_down()
}

fn a_dead_vmm_is_reported_and_restarted(lab: &Lab, cores: &str) -> Result<()> {
    tools::install(&lab.builder.cache, &[&[("gdb-multiarch", "gdb-multiarch")]])?;
    let system = format!("{}\ncores = [{cores}]", system(OURS, "vhost-net"));
    let (layout, port, script) = (lab.layout(&system)?, gdb::check_port(0)?, lab.path("gdbinit"));
    let mut launch = lab.launch(&lab.platform, &layout)?;
    gdb::attach(&mut launch.qemu, port, &layout, lab.builder.programs.folder(), &script)?;
    let mut machine = lab.start(launch)?;
    let debug = |commands: &[&str]| {
        let mut gdb = command("timeout");
        gdb.args(["60", "gdb-multiarch", "-nx", "-batch", "-x"]).arg(&script);
        gdb.args(commands.iter().chain(&["detach"]).flat_map(|line| ["-ex", line])).read()
    };
    let mut source = include_str!("../../../crates/vmm/src/vm/mod.rs").lines();
    let line = source.position(|line| line.contains("fn settle(")).context("no such function")? + 1;
    let kill_vmm = |machine: &mut Machine, vm: &str| {
        debug(&[&format!("break-vmm-{vm} vm/mod.rs:{line}"), "continue", "delete", "set $pc = 0"])?;
        lab.step_until(machine, &format!("{vm}: its VMM has been restarted"), 1)?;
        lab.step_until(machine, &format!("{vm}: its VMM has stopped"), 1)?;
        lab.step_until(machine, &format!("{vm}: booting"), 2)
    };
    debug(&[])?;
    let disk = DiskLoad::start(&mut machine, "")?;
    kill_vmm(&mut machine, "io")?;
    disk.await_progress(&mut machine)?;
    kill_vmm(&mut machine, "guest")?;
    DiskLoad::start(&mut machine, "")?.finish(&mut machine)?;
    machine.shut_down()
}
