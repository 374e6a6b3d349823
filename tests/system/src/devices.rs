//! The backends for peripherals, each driven by the guest's own Linux driver.

use anyhow::Result;
use trestle::run::Machine;

use crate::{Lab, Test, case};

/// Each event has a time, a type, a code and a value, and is followed by one that ends the report.
const LIST_EVENTS: &str = "od -An -td2 -w48 events | awk '{ print $9, $10, $11 }'";
const PCM_FORMAT: &str = "-q -D hw:0 -t raw -f dat --period-size=6000 --buffer-size=36000";
/// In evemu's format: a name, IDs, the "direct" property, and two absolute axes with their ranges.
const TABLET: &str = "# EVEMU 1.3
N: Tablet
I: 0003 1234 5678 0001
P: 02 00 00 00 00 00 00 00
B: 03 03 00 00 00 00 00 00 00
A: 00 0 1023 0 0 10
A: 01 -5 767 0 2 12
";

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, gpio_and_i2c_reach_their_chips),
        case!(Sel4, scsi_carries_data),
        case!(Sel4, console_carries_any_bytes_and_keeps_unread_output),
        case!(Sel4, gpu_input_and_sound_carry_a_frame_keys_and_samples),
        case!(Sel4, can_frames_cross_both_ways).long(),
    ]
}

/// Fails unless `condition` comes true within some seconds.
pub fn eventually(machine: &mut Machine, vm: &str, condition: &str) -> Result<()> {
    let script = format!("for i in $(seq 200); do {condition} && exit; sleep 0.1; done; exit 1");
    machine.run(vm, &script).map(drop)
}

/// The display has to be the guest's first device.
pub fn pixels_arrive(machine: &mut Machine) -> Result<()> {
    eventually(machine, "guest", "[ -c /dev/fb0 ]")?;
    machine.run("guest", "echo 0 >/sys/class/graphics/fb0/blank")?;
    // The whole screen, and then a part of one row.
    for draw in ["bs=3M", "bs=100 seek=9000"] {
        let script = format!("dd if=/dev/urandom of=/dev/fb0 count=1 {draw} && md5sum </dev/fb0");
        let drawn = machine.run("guest", &script)?;
        let shown = format!("md5sum </run/trestle/guest.0/frame | grep -q {}", &drawn[..32]);
        eventually(machine, "io", &shown)?;
    }
    Ok(())
}

/// The sound card has to play into `/tmp/played`.
pub fn samples_arrive(machine: &mut Machine) -> Result<()> {
    eventually(machine, "guest", "[ -c /dev/snd/pcmC0D0p ]")?;
    // More than three times the guest's buffer.
    let play =
        format!("head -c 480000 /dev/urandom >clip && aplay {PCM_FORMAT} clip && md5sum <clip");
    let clip = machine.run("guest", &play)?;
    let played = format!("head -c 480000 /tmp/played | md5sum | grep -q {}", &clip[..32]);
    eventually(machine, "io", &played)
}

pub fn input_events_arrive(machine: &mut Machine) -> Result<()> {
    eventually(machine, "guest", "[ -c /dev/input/event0 ]")?;
    machine.run("guest", "exec 3</dev/input/event0; cat <&3 >events &")?;
    for (kind, code, value) in [("KEY", "A", 1), ("KEY", "A", 0), ("REL", "Y", 7)] {
        let event = format!("--type EV_{kind} --code {kind}_{code} --value {value}");
        machine.run("io", &format!("evemu-event /dev/input/mock --sync {event}"))?;
    }
    eventually(machine, "guest", "[ $(wc -c <events) = 144 ]")?;
    assert_eq!(machine.run("guest", LIST_EVENTS)?, "1 30 1\n1 30 0\n2 1 7\n");
    Ok(())
}

fn gpio_and_i2c_reach_their_chips(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("pins")?)?;
    machine.run("guest", "i2cset -y 0 0x50 1 0x1234 w")?;
    assert_eq!(machine.run("io", "i2cset -y 0 0x50 7 0x5a; i2cget -y 0 0x50 1 w")?, "0x1234\n");
    assert_eq!(machine.run("guest", "i2cget -y 0 0x50 7")?, "0x5a\n");
    assert_ne!(machine.capture("guest", "i2cget -y 0 0x51 7")?.status, 0);

    machine.run("guest", "gpioset --daemonize --chip 0 3=1 4=0")?;
    assert_eq!(machine.run("io", "cat /run/mock-gpio/sim_gpio[34]/value")?, "1\n0\n");
    machine.run("io", "echo pull-up >/run/mock-gpio/sim_gpio5/pull")?;
    let read = "gpioget --numeric --chip 0";
    assert_eq!(machine.run("guest", &format!("{read} --as-is button 6"))?, "1 0\n");
    assert_eq!(machine.run("guest", &format!("{read} 5 6"))?, "1 0\n");

    machine.run("guest", "gpiomon --banner -n 2 -F '%o %E' --chip 0 8 >edges &")?;
    eventually(&mut machine, "guest", "[ -s edges ]")?;
    for (pull, edge) in [("up", "rising"), ("down", "falling")] {
        // Waiting for an edge holds up no other line.
        assert_eq!(machine.run("guest", &format!("{read} 5"))?, "1\n");
        machine.run("io", &format!("echo pull-{pull} >/run/mock-gpio/sim_gpio8/pull"))?;
        eventually(&mut machine, "guest", &format!("grep -qx '8 {edge}' edges"))?;
    }

    // The lines that the guest held are free for it again.
    machine.run("guest", "reboot")?;
    assert_eq!(machine.run("guest", &format!("{read} 4 5"))?, "0 1\n");
    machine.shut_down()
}

fn scsi_carries_data(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("scsi-console")?)?;
    eventually(&mut machine, "guest", "[ -b /dev/sda ]")?;
    // Without a cache to flush, Linux would send no flushes.
    assert_eq!(machine.run("guest", "cat /sys/block/sda/queue/write_cache")?, "write back\n");
    // More at once than the window holds.
    let written = machine.run(
        "guest",
        "head -c 4m /dev/urandom >one && cat one one one one >data &&
         dd if=data of=/dev/sda bs=16M oflag=direct conv=fsync && md5sum <data",
    )?;
    assert!(!machine.run("guest", "dmesg")?.contains("swiotlb buffer is full"));
    assert_eq!(machine.run("io", "head -c 16m /data/disks/scsi.img | md5sum")?, written);

    machine.run("guest", "reboot")?;
    eventually(&mut machine, "guest", "[ -b /dev/sda ]")?;
    let read = "dd if=/dev/sda bs=16M count=1 iflag=direct | md5sum";
    assert_eq!(machine.run("guest", read)?, written);
    machine.shut_down()
}

fn console_carries_any_bytes_and_keeps_unread_output(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("scsi-console")?)?;
    eventually(&mut machine, "guest", "[ -c /dev/hvc0 ]")?;
    machine.run("io", "mkfifo keys; nc 127.0.0.1 1300 <>keys >screen 2>&1 &")?;
    machine.run("guest", "exec 3<>/dev/hvc0; stty raw -echo <&3; seq 40 >&3; cat <&3 >typed &")?;
    eventually(&mut machine, "io", "seq 40 | cmp -s - screen")?;
    // Pasted, and not UTF-8.
    let pasted = machine.run("io", "head -c 3000 /dev/urandom | tee keys | md5sum")?;
    eventually(&mut machine, "guest", &format!("md5sum <typed | grep -q {}", &pasted[..32]))?;
    machine.run("guest", "cat typed >/dev/hvc0")?;
    let echoed = format!("tail -c 3000 screen | md5sum | grep -q {}", &pasted[..32]);
    eventually(&mut machine, "io", &echoed)?;

    // Output that nobody has read outlives both the backend and the guest.
    machine.run("io", "kill -9 $(pidof trestle-backend)")?;
    machine.run("guest", "echo last words >/dev/hvc0")?;
    machine.run("guest", "reboot")?;
    machine.run("io", "nc 127.0.0.1 1300 <>keys >later 2>&1 &")?;
    eventually(&mut machine, "io", "grep -qx 'last words' later")?;
    machine.shut_down()
}

fn gpu_input_and_sound_carry_a_frame_keys_and_samples(lab: &Lab) -> Result<()> {
    let mut machine = lab
        .boot(&Lab::example("desktop")?.replace("\"alsa-utils\"", "'alsa-utils', 'evemu-tools'"))?;
    pixels_arrive(&mut machine)?;

    let name = machine.run("guest", "cat /sys/class/input/event0/device/name")?;
    assert_eq!(name, "Trestle keyboard and mouse\n");
    input_events_arrive(&mut machine)?;

    samples_arrive(&mut machine)?;
    let record =
        format!("arecord {PCM_FORMAT} -d 3 heard && wc -c <heard && tr -d '\\0' <heard | wc -c");
    let played = machine.run("io", "md5sum </tmp/played")?;
    assert_eq!(machine.run("guest", &record)?, "576000\n0\n");
    assert_eq!(machine.run("io", "md5sum </tmp/played")?, played);

    // The backend opens its source again when the guest restarts.
    machine.run("io", &format!("printf '{TABLET}' >tablet; evemu-device tablet >node &"))?;
    eventually(&mut machine, "io", "[ -s node ]")?;
    machine.run("io", "ln -sf $(sed 's/.*: //' node) /dev/input/mock")?;
    machine.run("guest", "reboot")?;
    eventually(&mut machine, "guest", "[ -c /dev/input/event0 ]")?;
    let described = machine.run("guest", "evemu-describe /dev/input/event0")?;
    for line in TABLET.lines().skip(1) {
        assert!(described.lines().any(|it| it == line), "{line} is not in {described}");
    }
    machine.run("guest", "exec 3</dev/input/event0; cat <&3 >events &")?;
    machine
        .run("io", "evemu-event /dev/input/mock --sync --type EV_ABS --code ABS_Y --value 700")?;
    eventually(&mut machine, "guest", "[ $(wc -c <events) = 48 ]")?;
    assert_eq!(machine.run("guest", LIST_EVENTS)?, "3 1 700\n");
    machine.shut_down()
}

fn can_frames_cross_both_ways(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("can")?)?;
    machine.run("guest", "ip link set can0 up")?;
    let ends = [("guest", "can0"), ("io", "vcan0")];
    for (vm, bus) in ends {
        machine.run(vm, &format!("candump -L {bus} >frames &"))?;
        eventually(&mut machine, vm, &format!("grep -q {bus} /proc/net/can/rcvlist_all"))?;
    }
    let frames = [
        ["123#C0FFEE", "456##0112233445566778899AABBCC", "321#R"],
        ["1ABCDEF0#01", "7FF#0011223344556677", "00000042#R3"],
    ];
    for (sender, frames) in frames.iter().enumerate() {
        let ((from, bus), (to, _)) = (ends[sender], ends[1 - sender]);
        for frame in frames {
            machine.run(from, &format!("cansend {bus} {frame}"))?;
            // Linux adds a flag of its own to an FD frame.
            eventually(
                &mut machine,
                to,
                &format!("grep -q ' {}$' frames", frame.replace("##0", "##.")),
            )?;
        }
    }
    // Each end has seen its own frames once, as Linux echoes them, and not again from the backend.
    for (vm, _) in ends {
        assert_eq!(machine.run(vm, "killall candump; wc -l <frames")?, "6\n");
    }

    // Far more at once than the guest has buffers for.
    for (sender, (from, bus)) in ends.into_iter().enumerate() {
        let (to, other_bus) = ends[1 - sender];
        let count = format!("cat /sys/class/net/{other_bus}/statistics/rx_packets");
        let expected = machine.run(to, &count)?.trim().parse::<u32>()? + 3000;
        machine.run(from, &format!("cangen {bus} -g 0 -p 1000 -n 3000"))?;
        eventually(&mut machine, to, &format!("[ $({count}) = {expected} ]"))?;
    }
    machine.shut_down()
}
