//! VMs and backends that misbehave, and the neighbours that must not suffer.

use std::fs;

use anyhow::Result;
use nix::errno::Errno;
use service_manifest::ServedDevice;
use system_plan::{Access, Layout};

use crate::load::{DiskLoad, TcpLoad};
use crate::time::seconds_for_work;
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_hostile_guest_harms_no_neighbours_data, "0"),
        // It runs on its second vCPU: once beside the neighbour, and once with only its VMM there.
        case!(Sel4, a_hostile_guest_harms_no_neighbours_data, "1,0").long(),
        case!(Sel4, a_hostile_guest_harms_no_neighbours_data, "0,1").long(),
        case!(Sel4, a_hostile_guest_takes_no_more_than_its_share).long(),
        case!(Sel4, a_service_vm_that_scribbles_on_its_links_harms_nobody_else),
        case!(Sel4, no_call_on_a_window_hangs_the_service_vm),
        case!(Sel4, unpinned_io_reaches_only_what_its_caller_has),
        case!(Sel4, a_backend_reaches_only_its_own_files),
        case!(Sel4, backends_have_their_own_limits_and_are_killed_first),
        case!(Sel4, a_minimal_service_vm_is_small_and_serves),
    ]
}

pub const NEIGHBOUR: &str = "packages = ['fio']
    device = [{ type = 'block', image = 'guest.img', size = '16M', service = 'io' }, { type = 'net', service = 'io' }]\n";

fn with_hostile_guest(lab: &Lab, neighbour: &str, cores: &str) -> Result<Layout> {
    lab.build_guest("hostile-guest")?;
    let hostile = "[vm.hostile]\nmemory = '16M'\nkernel = 'hostile-guest'\nshared_memory = 'all'\nrestart = 'never'
        device = [{ type = 'block', image = 'a.img', size = '1M' }, { type = 'net', backend = 'trestle-net' },
                  { type = 'net', requests_per_second = 1000000 }]";
    lab.layout(&Lab::system("window", &format!("{neighbour}{hostile}\ncores = [{cores}]")))
}

pub fn assert_no_vmm_stopped(lab: &Lab) {
    assert_eq!(
        (lab.count("panicked"), lab.count("has stopped"), lab.count("io: booting")),
        (0, 0, 1)
    );
}

fn a_hostile_guest_harms_no_neighbours_data(lab: &Lab, cores: &str) -> Result<()> {
    let mut machine = lab.boot_on(&lab.platform, &with_hostile_guest(lab, NEIGHBOUR, cores)?)?;
    let (disk, tcp) = (DiskLoad::start(&mut machine, "")?, TcpLoad::start(&mut machine)?);
    lab.step_until(&mut machine, "hostile| all misused", 1)?;
    for way in ["k", "s", "a", "c", "t", "p"] {
        machine.type_on_console("hostile", way.as_bytes())?;
        lab.step_until(&mut machine, &format!("flooding {way}"), 1)?;
        disk.await_progress(&mut machine)?;
        tcp.await_progress(lab)?;
    }
    tcp.finish().and(disk.finish(&mut machine))?;
    assert_no_vmm_stopped(lab);
    let console = lab.console();
    let is_on_timers_core = cores.ends_with('0');
    assert_eq!(console.contains("timer: a guest has set the physical timer"), is_on_timers_core);
    let forged: Vec<_> = console
        .lines()
        .filter(|line| ["crashed", "powered off", "forged"].iter().any(|it| line.contains(it)))
        .collect();
    assert!(
        forged.len() == 3 && forged.iter().all(|line| line.starts_with("hostile| ")),
        "{forged:?}"
    );
    machine.type_on_console("hostile", b"r")?;
    lab.step_until(&mut machine, "hostile: booting", 2)?;
    machine.shut_down()
}

fn a_hostile_guest_takes_no_more_than_its_share(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot_counted(&with_hostile_guest(lab, "", "0")?)?;
    lab.step_until(&mut machine, "hostile| all misused", 1)?;
    let alone = seconds_for_work(&mut machine, "guest")?;
    // Kicks also make work for the service VM, which has a share of its own.
    for (way, vms) in [("k", 3.0), ("s", 2.0), ("a", 2.0), ("c", 2.0), ("t", 2.0), ("p", 2.0)] {
        machine.type_on_console("hostile", way.as_bytes())?;
        lab.step_until(&mut machine, &format!("flooding {way}"), 1)?;
        let slowdown = seconds_for_work(&mut machine, "guest")? / alone;
        println!("flood {way}: the neighbour takes {slowdown:.2} times as long");
        assert!(slowdown < 1.25 * vms, "{way}: {slowdown}");
    }
    assert_no_vmm_stopped(lab);
    machine.shut_down()
}

fn a_service_vm_that_scribbles_on_its_links_harms_nobody_else(lab: &Lab) -> Result<()> {
    lab.build_program("scribbler")?;
    let others = "[service.evil]\nmemory = '96M'\nmanages = ['victim']\nwatchdog = 'off'\nfiles = { '/usr/bin/scribbler' = 'scribbler' }
        [vm.victim]\nmemory = '96M'\nload_unsigned = true\ndevice = [{ type = 'net', service = 'evil' }]";
    let layout = lab.layout(&Lab::system("window", &format!("{NEIGHBOUR}{others}")))?;
    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    let (disk, tcp) =
        (DiskLoad::start(&mut machine, "--rate_iops=200")?, TcpLoad::start(&mut machine)?);
    machine.wait_until_up("victim")?;
    let (map, desk) = (layout.vms[1].config.map, layout.vms[3].desk.unwrap().seen_in_place().base);
    let pages =
        [map.link(0), map.link(1), desk + (1 << 20), layout.vms[3].windows[0].seen_in_place().base];
    machine.run(
        "evil",
        &format!("scribbler 2000 {}", pages.map(|page| page.0.to_string()).join(" ")),
    )?;
    // Each VMM still answers.
    assert!(!machine.counters("victim")?.is_empty() && !machine.counters("evil")?.is_empty());
    assert!(lab.console().contains("trestle: victim: virtio device 0:"));
    tcp.await_progress(lab)?;
    tcp.finish().and(disk.finish(&mut machine))?;
    assert_no_vmm_stopped(lab);
    Ok(())
}

fn no_call_on_a_window_hangs_the_service_vm(lab: &Lab) -> Result<()> {
    lab.build_program("window-calls")?;
    let system = Lab::system("window", NEIGHBOUR).replace(
        "[service.io]",
        "[service.io]\nfiles = { '/usr/bin/window-calls' = 'window-calls' }",
    );
    let mut machine = lab.boot(&system)?;
    let results = machine.run("io", "window-calls /dev/sel4-virt/guest.0/window")?;
    assert_eq!(results, "Err(TimedOut)\n0\nall returned\n");
    DiskLoad::start(&mut machine, "")?.finish(&mut machine)?;
    assert!(!machine.run("io", "dmesg")?.contains("Call trace"));
    machine.shut_down()
}

fn unpinned_io_reaches_only_what_its_caller_has(lab: &Lab) -> Result<()> {
    lab.build_program("unpinned-calls")?;
    let system = Lab::system("window", NEIGHBOUR).replace(
        "[service.io]",
        "[service.io]\nfiles = { '/usr/bin/unpinned-calls' = 'unpinned-calls' }",
    );
    let mut machine = lab.boot(&system)?;
    machine.run("io", "head -c 8192 /dev/urandom >/data/test; head -c 4096 /data/test >/first")?;
    let results = machine.run("io", "unpinned-calls /dev/sel4-virt/guest.0/window /data/test")?;
    let [fault, bad_file, invalid] =
        [Errno::EFAULT, Errno::EBADF, Errno::EINVAL].map(|it| it as i32);
    let expected = [
        "read: Ok(4096)".to_owned(),
        "write: Ok(4096)".to_owned(),
        format!("past the window: Err({fault})"),
        format!("outside a window: Err({fault})"),
        format!("into a read-only page: Err({fault})"),
        format!("to a read-only image: Err({bad_file})"),
        format!("a buffered image: Err({invalid})"),
        format!("a wrapper: Err({invalid})"),
    ];
    assert_eq!(Vec::from_iter(results.lines()), expected);
    machine.run("io", "cat /first /first | cmp - /data/test")?;
    assert!(!machine.run("io", "dmesg")?.contains("Call trace"));
    machine.shut_down()
}

fn a_backend_reaches_only_its_own_files(lab: &Lab) -> Result<()> {
    let devices = "device = [{ type = 'block', image = 'a.img', size = '1M' },
        { type = 'block', image = 'b.img', size = '1M', backend = 'qemu-storage-daemon' },
        { type = 'net', backend = 'trestle-net' }, { type = 'fs', folder = 'f', mount = '/mnt' },
        { type = 'fs', folder = 'f', tag = 'ro', read_only = true }]";
    let mut machine = lab.boot(&Lab::system("window", devices))?;
    machine.run("guest", "echo secret >/mnt/file; chown 12:34 /mnt/file")?;
    assert_eq!(
        machine.run("io", "stat -c %u:%g /data/disks/f/file /data/disks/a.img")?,
        "12:34\n0:0\n"
    );
    let field = |program, name| {
        format!("awk '/^{name}:/ {{ print $2 }}' /proc/$(pidof {program} | cut -d ' ' -f 1)/status")
    };
    let programs = ["trestle-block", "qemu-storage-daemon", "trestle-relay", "trestle-net"];
    let users = programs
        .map(|program| machine.run("io", &field(program, "Uid")).unwrap().trim().to_owned());
    assert_eq!(users, ["65536", "131072", "131072", "196608"]);
    let file_servers = "for pid in $(pidof trestle-folder); do
        awk '/^(Uid|CapPrm|Seccomp):/ { printf \"%s \", $2 }' /proc/$pid/status
        stat -f -c %T /proc/$pid/root/file; done | sort";
    assert_eq!(
        machine.run("io", file_servers)?,
        "262144 00000000882000df 2 ext2/ext3\n327680 0000000000200004 2 ext2/ext3\n"
    );
    let write = "for pid in $(pidof trestle-folder); do touch /proc/$pid/root/new; done";
    assert_eq!(machine.capture("io", write)?.errors.matches("Read-only file system").count(), 1);
    for program in ["trestle-block", "trestle-net", "trestle-relay"] {
        assert_eq!(machine.run("io", &field(program, "Seccomp"))?, "2\n");
    }
    let shared = machine.run("io", "realpath /data/disks/f/file")?;
    for (file, may) in [
        ("/run/trestle/guest.0.files/a.img", true),
        ("/run/trestle/guest.1.files/b.img", false),
        (shared.trim(), false),
        ("/data/disks/b.img", false),
        ("/dev/sel4-virt/guest.1/window", false),
        ("/dev/vda", false),
        ("/dev/mem", false),
    ] {
        let open = machine
            .capture("io", &format!("ls {file} && nsenter -S 65536 -G 65536 sh -c ': <{file}'"))?;
        assert!(
            open.output.contains(file) && open.errors.contains("Permission denied") != may,
            "{file}: {open:?}"
        );
    }
    machine.shut_down()
}

fn backends_have_their_own_limits_and_are_killed_first(lab: &Lab) -> Result<()> {
    let devices =
        "device = [{ type = 'block', image = 'a.img', size = '1M', requests_per_second = 9999 },
        { type = 'fs', folder = 'f', size = '1M', mount = '/mnt' }]";
    let mut machine = lab.boot(&Lab::system("window", devices))?;
    machine.run("guest", "ls /mnt /dev/vda")?;
    let mut number = |script: &str| anyhow::Ok(machine.run("io", script)?.trim().parse::<u64>()?);
    let bridges_score = number("cat /proc/$(pidof vhost-bridge)/oom_score")?;
    let mut all_files = 0;
    for program in ["trestle-block", "trestle-relay", "trestle-folder"] {
        let process = format!("/proc/$(pidof {program})");
        let files = number(&format!("awk '/open files/ {{ print $5 }}' {process}/limits"))?;
        assert_eq!(files, u64::from(ServedDevice::OPEN_FILES));
        assert!(number(&format!("cat {process}/oom_score"))? > bridges_score);
        all_files += files;
    }
    assert!(number("cat /proc/sys/fs/file-max")? > all_files);
    machine.shut_down()
}

fn a_minimal_service_vm_is_small_and_serves(lab: &Lab) -> Result<()> {
    let layout = lab.layout(Lab::example("minimal")?)?;
    let [kernel, initrd] =
        lab.builder.vm_images(&layout, 0, Access::AsDeclared, &mut lab.builder.output()?)?;
    println!("the minimal service VM has {} + {} bytes", kernel.len(), initrd.len());
    assert!(kernel.len() + initrd.len() < 12_300_000 && layout.vms[0].ram.size == 64 << 20);
    // A message of the module loader's.
    let can_load = |kernel: &[u8]| kernel.windows(13).any(|text| text == b"version magic");
    assert!(can_load(&fs::read(&lab.builder.linux.image)?) && !can_load(&kernel));

    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    assert!(machine.capture("io", "true")?.errors.contains("has no `sh`"));
    let (disk, tcp) = (DiskLoad::start(&mut machine, "")?, TcpLoad::start(&mut machine)?);
    tcp.await_progress(lab)?;
    tcp.finish().and(disk.finish(&mut machine))?;
    machine.shut_down()
}
