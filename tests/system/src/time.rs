//! Priorities, budgets and limits. Time here is the emulator's count of instructions, so what else
//! this machine is doing does not matter.

use std::io::{Read, Write};
use std::net::TcpListener;

use anyhow::Result;
use trestle::run::Machine;

use crate::network::LOOPBACK;
use crate::{Lab, Test, case};

/// The register's offset in virtio-mmio.
const QUEUE_READY: u64 = 0x44;

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_budget_caps_a_guest),
        case!(Sel4, a_real_time_guest_does_not_wait_for_others),
        case!(Sel4, limits_hold_and_spare_the_neighbour),
        case!(Sel4, a_guest_cannot_renew_its_limit),
    ]
}

/// How long a command takes by the VM's own clock.
fn seconds_for(machine: &mut Machine, vm: &str, script: &str) -> Result<f64> {
    let timed = format!(
        "read a rest </proc/uptime; {{ {script}; }} >&2 || exit; read b rest </proc/uptime; echo $a $b"
    );
    let times = machine
        .run(vm, &timed)?
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<Vec<f64>, _>>()?;
    Ok(times[1] - times[0])
}

/// How long a fixed amount of computing takes.
pub fn seconds_for_work(machine: &mut Machine, vm: &str) -> Result<f64> {
    seconds_for(machine, vm, "dd if=/dev/zero bs=64k count=100 | sha256sum")
}

fn a_budget_caps_a_guest(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot_counted(&lab.layout(Lab::example("budget")?)?)?;
    machine.wait_until_up("capped")?;
    let share = seconds_for_work(&mut machine, "free")? / seconds_for_work(&mut machine, "capped")?;
    assert!((0.22..0.28).contains(&share), "{share}");
    machine.shut_down()
}

fn a_real_time_guest_does_not_wait_for_others(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot_counted(&lab.layout(Lab::example("real-time")?)?)?;
    machine.wait_until_up("other")?;
    let alone = seconds_for_work(&mut machine, "control")?;
    machine.run(
        "other",
        "yes >/dev/null & while dd if=/dev/vda of=/dev/null bs=4k iflag=direct; do :; done &",
    )?;
    let slowdown = seconds_for_work(&mut machine, "control")? / alone;
    assert!(slowdown < 1.05, "{slowdown}");
    machine.run("control", "echo x | dd of=/dev/vda conv=sync oflag=direct")?;
    machine.shut_down()
}

fn limits_hold_and_spare_the_neighbour(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot_counted(&lab.layout(Lab::example("limits")?)?)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let connect = format!("nc {LOOPBACK} {}", listener.local_addr()?.port());
    let bytes = 1536 << 10;
    std::thread::spawn(move || -> Result<()> {
        listener.accept()?.0.read_exact(&mut vec![0; bytes])?;
        Ok(listener.accept()?.0.write_all(&vec![0; bytes])?)
    });
    let read =
        |size, count| format!("dd if=/dev/vda of=/dev/null bs={size} count={count} iflag=direct");
    machine.wait_until_up("neighbour")?;
    // Each is three seconds' worth.
    for script in [
        read("4k", 150),
        read("64k", 48),
        format!("{connect} -e sh -c 'head -c {bytes} /dev/zero; cat'"),
        format!("{connect} -e sh -c 'head -c {bytes} >/dev/null'"),
        "ping -q -A -c 1500 10.0.2.2".into(),
    ] {
        let share = 3.0 / seconds_for(&mut machine, "limited", &script)?;
        println!("{share:.2} of the limit: {script}");
        assert!((0.9..1.1).contains(&share), "{script}: {share}");
    }
    let alone = seconds_for_work(&mut machine, "neighbour")?;
    let floods = format!(
        "for i in 1 2 3 4; do {} & done; ping -q -A -s 8000 10.0.2.2 & sleep 0.5",
        read("4k", 9999)
    );
    machine.run("limited", &floods)?;
    let slowdown = seconds_for_work(&mut machine, "neighbour")? / alone;
    println!("beside a flood the neighbour takes {slowdown:.2} times as long");
    assert!(slowdown < 1.1, "{slowdown}");
    machine.shut_down()
}

fn a_guest_cannot_renew_its_limit(lab: &Lab) -> Result<()> {
    let disk =
        "device = [{ type = 'block', image = 'a.img', size = '1M', bytes_per_second = '64K' }]";
    let layout = lab.layout(&Lab::system("window", disk))?;
    let queue_ready = layout.vms[1].config.map.virtio(0) + QUEUE_READY;
    let mut machine = lab.boot_counted(&layout)?;
    let read = "dd if=/dev/vda of=/dev/null bs=64k count=1 iflag=direct || exit";
    let restart_queue = format!("devmem {queue_ready:#x} 32 0; devmem {queue_ready:#x} 32 1");
    let rebind = "cd /sys/bus/virtio/drivers/virtio_blk; echo virtio0 >unbind; echo virtio0 >bind";
    for renewal in [&restart_queue, rebind] {
        let script = format!("for second in 1 2 3 4; do {read}; {renewal}; done");
        let seconds = seconds_for(&mut machine, "guest", &script)?;
        assert!(seconds > 3.6, "{renewal}: {seconds}");
    }
    machine.shut_down()
}
