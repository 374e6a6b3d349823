//! `trestlectl`, and the images that it loads.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use system_plan::{Access, BUILT_IN_CMDLINE};
use trestle::host::process::CommandOutcome;
use trestle::run::Machine;

use crate::load::DiskLoad;
use crate::recovery::fell;
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_manager_starts_pauses_and_stops_its_own_guests),
        case!(Sel4, a_slot_takes_an_image_and_is_wiped_after_it),
        case!(Sel4, only_a_signed_image_starts),
        case!(Sel4, a_stopped_guests_disk_gets_an_image_and_a_running_ones_grows),
        case!(Sel4, restart_policies_apply),
        case!(Sel4, start_and_stop_cycles_spare_a_neighbours_io, 3),
        case!(Sel4, start_and_stop_cycles_spare_a_neighbours_io, 100).long(),
    ]
}

pub fn control(machine: &mut Machine, arguments: &str) -> Result<Value> {
    Ok(serde_json::from_str(&machine.run("io", &format!("trestlectl --json {arguments}"))?)?)
}

pub fn assert_refused(machine: &mut Machine, arguments: &str, reason: &str) -> Result<()> {
    let outcome = machine.capture("io", &format!("trestlectl {arguments}"))?;
    assert!(outcome.status == 1 && outcome.errors.contains(reason), "{arguments}: {outcome:?}");
    Ok(())
}

fn a_manager_starts_pauses_and_stops_its_own_guests(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("managed")?)?;
    let off = json!([{ "name": "slot", "state": "off", "memory_mib": 128, "vcpus": 2, "devices": ["0:block", "1:net"] }]);
    assert_eq!(control(&mut machine, "list")?, off);
    assert_refused(&mut machine, "stop guest", "does not manage `guest`")?;
    assert_refused(&mut machine, "pause slot", "not running")?;
    assert_eq!(control(&mut machine, "start slot")?[0]["state"], "running");
    assert_refused(&mut machine, "start slot", "stopped first")?;
    machine.run(
        "slot",
        "while :; do dd if=/dev/vda of=/dev/null count=1 iflag=direct; done 2>/dev/null &",
    )?;
    assert!(
        machine.run("io", "echo 'echo $((6 * 7))' | trestlectl console slot")?.contains("\n42\r")
    );
    assert!(machine.run("io", "trestlectl logs slot")?.contains("\n42\n"));

    assert_eq!(control(&mut machine, "pause slot")?[0]["state"], "paused");
    let progress = |machine: &mut Machine| {
        machine.run("io", "sleep 0.5")?;
        let stats = control(machine, "stats slot")?;
        anyhow::Ok(
            ["mmio_exits", "interrupts", "awake_seconds", "device_0_requests"]
                .map(|name| stats[name].as_f64().unwrap()),
        )
    };
    let paused = progress(&mut machine)?;
    assert_eq!(progress(&mut machine)?, paused);
    control(&mut machine, "resume slot")?;
    machine.run("slot", "sleep 0.5")?;
    assert!(
        progress(&mut machine)?
            .iter()
            .zip(paused)
            .all(|(&now, before)| now > before && before > 0.0)
    );

    // Each of these lets the guest write what it has cached.
    for (word, arguments) in
        [("rebooted", "reboot slot"), ("stopped", "stop slot && trestlectl start slot")]
    {
        machine.run("slot", &format!("exec 3>/dev/vda; echo {word} >&3; sleep 600 &"))?;
        machine.run("io", &format!("trestlectl {arguments}"))?;
        assert_eq!(machine.run("slot", "head -n 1 /dev/vda")?, format!("{word}\n"));
    }
    assert_eq!(lab.count("by force"), 0);
    machine.run("slot", "echo keys >/sys/bus/platform/drivers/gpio-keys/unbind")?;
    assert_eq!(control(&mut machine, "stop slot --grace 1")?, off);
    assert!(machine.run("io", "trestlectl logs --vmm slot")?.ends_with("by force\npowered off\n"));
    assert_eq!(control(&mut machine, "stats slot")?["boots"], 3);
    let boots =
        "# TYPE trestle_guest_boots_total counter\ntrestle_guest_boots_total{guest=\"slot\"} 3\n";
    assert!(machine.run("io", "trestlectl metrics")?.contains(boots));
    machine.run("guest", "poweroff")?;
    lab.step_until(&mut machine, "guest: powered off", 1)?;
    assert!(!machine.has_ended());
    machine.shut_down()
}

/// Writes `Image` and `initrd` for a built-in guest named `loaded`, and returns `system` with
/// those and `others` in its service VM's `/files`.
fn with_image(lab: &Lab, system: &str, others: &[&str]) -> Result<String> {
    let layout = lab.layout("[vm.loaded]\nmemory = '64M'")?;
    let [kernel, initrd] =
        lab.builder.vm_images(&layout, 0, Access::Open, &mut lab.builder.output()?)?;
    fs::write(lab.path("Image"), kernel)?;
    fs::write(lab.path("initrd"), initrd)?;
    let files =
        ["Image", "initrd"].iter().chain(others).map(|name| format!("'/files/{name}' = '{name}'"));
    Ok(system.replace(
        "[service.io]",
        &format!("[service.io]\nfiles = {{ {} }}", files.collect::<Vec<_>>().join(", ")),
    ))
}

const PUT: &str = "cd /files; for name in *; do trestlectl put $name <$name || exit; done";

/// Looks at memory that the service VM shares with the slot.
fn assert_stop_wipes(machine: &mut Machine, base: u64, size: u64) -> Result<()> {
    let hash =
        |file| format!("dd if={file} bs=1M skip={} count={} | md5sum", base >> 20, size >> 20);
    let zeroes = machine.run("io", &hash("/dev/zero"))?;
    assert_ne!(machine.run("io", &hash("/dev/mem"))?, zeroes);
    control(machine, "stop slot")?;
    assert_eq!(machine.run("io", &hash("/dev/mem"))?, zeroes);
    Ok(())
}

fn a_slot_takes_an_image_and_is_wiped_after_it(lab: &Lab) -> Result<()> {
    let system = Lab::example("managed")?.replace("[vm.slot]", "[vm.slot]\nshared_memory = 'all'");
    let layout = lab.layout(&with_image(lab, &system, &[])?)?;
    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    machine.run("io", PUT)?;
    let start =
        format!("start slot --kernel Image --initrd initrd --cmdline '{BUILT_IN_CMDLINE} chosen'");
    assert_refused(&mut machine, &format!("{start} --memory 256M"), "more memory")?;
    assert_refused(&mut machine, &format!("{start} --vcpus 3"), "more vCPUs")?;
    assert_refused(&mut machine, &format!("{start} --memory 4M"), "does not fit")?;
    assert_refused(&mut machine, "start slot --kernel initrd", "not an arm64 Image")?;
    control(&mut machine, &format!("{start} --memory 80M --vcpus 1 --devices 1"))?;
    let facts = "hostname; nproc; grep -o chosen /proc/cmdline; cat /sys/bus/virtio/devices/*/device; grep -m 1 RAM /proc/iomem";
    for _ in 0..2 {
        assert_eq!(
            machine.run("slot", facts)?,
            "loaded\n1\nchosen\n0x0001\n40000000-44ffffff : System RAM\n"
        );
        machine.run("slot", "reboot")?;
    }
    machine.wait_until_up("slot")?;
    let ram = layout.vms[2].ram;
    assert_stop_wipes(&mut machine, ram.base.0, ram.size)?;
    control(&mut machine, "start slot")?;
    assert_eq!(machine.run("slot", "hostname; nproc")?, "slot\n2\n");
    machine.shut_down()
}

fn only_a_signed_image_starts(lab: &Lab) -> Result<()> {
    let system = with_image(lab, Lab::example("signed")?, &["Image.sig", "stranger.sig"])?;
    for (key, signature) in [("release.key", "Image.sig"), ("stranger.key", "stranger.sig")] {
        lab.tool("make-key")?.arg(key).read()?;
        let parts = ["--kernel", "Image", "--initrd", "initrd", "--cmdline", BUILT_IN_CMDLINE];
        lab.tool("sign")?.args(parts).args(["--key", key, "--output", signature]).read()?;
    }
    assert!(lab.tool("make-key")?.arg("release.key").read().is_err());
    let layout = lab.layout(&system)?;
    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    machine.run("io", PUT)?;
    let start = format!(
        "start slot --kernel Image --initrd initrd --signature Image.sig --cmdline '{BUILT_IN_CMDLINE}'"
    );
    for (file, offset) in [("Image", 5_000_000), ("initrd", 200_000), ("Image.sig", 20)] {
        let flipped = fs::read(lab.path(file))?[offset] ^ 1;
        let flip = format!(
            "cp /files/{file} /tmp/bad; printf '\\{flipped:o}' | dd of=/tmp/bad bs=1 seek={offset} conv=notrunc"
        );
        machine.run("io", &flip)?;
        assert_refused(
            &mut machine,
            &start.replace(&format!(" {file} "), " /tmp/bad "),
            "signature does not match",
        )?;
    }
    for (good, bad) in
        [("quiet", "quieu"), ("Image.sig", "stranger.sig"), ("--signature Image.sig", "")]
    {
        assert_refused(&mut machine, &start.replace(good, bad), "signature does not match")?;
    }
    assert_eq!(lab.count("slot: booting"), 0);
    control(&mut machine, &start)?;
    machine.run("slot", "[ $(hostname) = loaded ] && yes | dd of=/dev/vda bs=64k count=8 iflag=fullblock oflag=direct")?;

    let window = layout.vms[1].windows[0];
    assert_stop_wipes(&mut machine, window.base.0, window.size)?;
    machine.shut_down()
}

fn a_stopped_guests_disk_gets_an_image_and_a_running_ones_grows(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("managed")?)?;
    control(&mut machine, "start slot")?;
    let await_sectors =
        |count: u32| format!("until [ $(cat /sys/block/vda/size) = {count} ]; do sleep 0.1; done");
    let first_line = "dd if=/dev/vda count=1 iflag=direct | head -n 1";
    machine.run("slot", &await_sectors(32768))?;
    machine.run("io", "yes update | head -c 1m | trestlectl put new.img")?;
    assert_refused(&mut machine, "attach slot.0 new.img", "stop the guest first")?;
    control(&mut machine, "stop slot")?;
    assert_refused(&mut machine, "attach slot.0 /data/disks/guest.img", "belongs to guest.img")?;
    assert_refused(&mut machine, "attach slot.0 /etc/passwd", "service VM's disk")?;
    assert_refused(&mut machine, "attach slot.1 new.img", "not a block device")?;
    assert_refused(&mut machine, "resize guest.0 1G", "does not manage")?;
    control(&mut machine, "attach slot.0 new.img")?;
    control(&mut machine, "start slot")?;
    assert_eq!(machine.run("slot", &format!("{}; {first_line}", await_sectors(2048)))?, "update\n");
    assert_refused(&mut machine, "remove new.img", "belongs to the disk slot.img")?;
    control(&mut machine, "resize slot.0 3M")?;
    assert_refused(&mut machine, "resize slot.0 2M", "never shrunk")?;
    machine.run(
        "slot",
        &format!(
            "{}; echo end | dd of=/dev/vda seek=6143 conv=sync oflag=direct",
            await_sectors(6144)
        ),
    )?;
    // The choice outlives the service VM.
    fell(lab, &mut machine, "io", "echo c >/proc/sysrq-trigger")?;
    assert_eq!(machine.run("slot", first_line)?, "update\n");
    assert_eq!(machine.run("io", "tail -c 512 /data/images/new.img | head -n 1")?, "end\n");
    machine.shut_down()
}

fn restart_policies_apply(lab: &Lab) -> Result<()> {
    let policies = ["never", "on-failure", "always"];
    let guests =
        policies.map(|policy| format!("[vm.{policy}]\nmemory = '64M'\nrestart = '{policy}'\n"));
    let mut machine = lab.boot(&guests.concat())?;
    policies.iter().try_for_each(|vm| machine.wait_until_up(vm))?;
    fell(lab, &mut machine, "always", "poweroff")?;
    fell(lab, &mut machine, "on-failure", "echo c >/proc/sysrq-trigger")?;
    machine.run("on-failure", "poweroff")?;
    assert!(machine.run("never", "echo c >/proc/sysrq-trigger").is_err());
    lab.step_until(&mut machine, "powered off", 2)?;
    machine.shut_down()?;
    assert_eq!(policies.map(|vm| lab.count(&format!("{vm}: booting"))), [1, 2, 2]);
    Ok(())
}

fn start_and_stop_cycles_spare_a_neighbours_io(lab: &Lab, cycles: u32) -> Result<()> {
    let mut machine = lab.boot(Lab::example("managed")?)?;
    let disk = DiskLoad::start(&mut machine, "--rate_iops=100")?;
    for cycle in 1..=cycles {
        Lab::be_patient(&mut machine);
        control(&mut machine, "start slot --vcpus 1")?;
        let count = "n=$(head -c 512 /dev/vda | tr -d '\\0'); echo $((n + 1)) | tee /dev/vda; sync";
        assert_eq!(machine.run("slot", count)?, format!("{cycle}\n"));
        control(&mut machine, &format!("stop slot --grace {}", 30 * (cycle % 2)))?;
    }
    disk.finish(&mut machine)?;
    machine.shut_down()
}
