use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use anyhow::{Error, Result};
use trestle::host::process::CommandOutcome;
use trestle::run::Machine;
use volumes::Name;

use crate::recovery::fell;
use crate::{Lab, SHARING, Test, case};

const OURS: &str = "trestle-block";
const STOCK: &str = "qemu-storage-daemon";
const CRASH: &str = "echo c >/proc/sysrq-trigger";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        case!(Core, files_survive_a_reboot_and_a_new_run, "window", STOCK, "disk.qcow2"),
        case!(Sel4, files_survive_a_reboot_and_a_new_run, "all", STOCK, "disk.img").long(),
        case!(Sel4, a_read_only_disk_cannot_be_changed),
        case!(Core, each_disk_keeps_a_serial_number_of_its_own),
        case!(Sel4, a_guest_keeps_its_room_when_the_service_vm_fills_its_disk),
        case!(Sel4, a_discard_lasts_and_shrinks_the_state_file).long(),
        case!(Sel4, first_writes_need_few_flushes_and_outlive_the_service_vm).long(),
    ];
    for sharing in SHARING {
        let files = case!(Core, files_survive_a_reboot_and_a_new_run, sharing, OURS, "disk.img");
        tests.push(if sharing == "window" { files } else { files.long() });
        tests.push(case!(Sel4, fio_verifies_at_depth_32, sharing, OURS));
        tests.push(case!(Sel4, fio_verifies_at_depth_32, sharing, STOCK).long());
    }
    tests.extend([OURS, STOCK].map(|backend| case!(Sel4, flushes_reach_the_boards_disk, backend)));
    tests
}

fn system(sharing: &str, backend: &str, image: &str, package: &str) -> String {
    let device = format!("type = 'block'\nimage = '{image}'\nsize = '64M'\nbackend = '{backend}'");
    Lab::system(sharing, &format!("packages = ['{package}']\n[[vm.guest.device]]\n{device}\n"))
}

fn files_survive_a_reboot_and_a_new_run(
    lab: &Lab,
    sharing: &str,
    backend: &str,
    image: &str,
) -> Result<()> {
    let system = system(sharing, backend, image, "e2fsprogs");
    let sums = "mkdir -p /mnt && mount -t ext4 /dev/vda /mnt && sha256sum /mnt/*.bin";
    let mut machine = lab.boot(&system)?;
    let written = machine.run(
        "guest",
        "mkfs.ext4 -q /dev/vda >&2 && mkdir /mnt && mount /dev/vda /mnt &&
         for size in 1 4097 9000000; do head -c $size /dev/urandom >/mnt/$size.bin; done &&
         sha256sum /mnt/*.bin",
    )?;
    assert_eq!(written.lines().count(), 3);
    machine.run("guest", "reboot")?;
    assert_eq!(machine.run("guest", sums)?, written);
    machine.shut_down()?;

    let mut machine = lab.boot(&system)?;
    machine.run("guest", "e2fsck -fn /dev/vda")?;
    assert_eq!(machine.run("guest", sums)?, written);
    machine.shut_down()
}

fn fio_verifies_at_depth_32(lab: &Lab, sharing: &str, backend: &str) -> Result<()> {
    let mut machine = lab.boot(&system(sharing, backend, "disk.img", "fio"))?;
    let fio = "fio --name=verify --filename=/dev/vda --direct=1 --ioengine=libaio --iodepth=32 \
               --rw=randwrite --verify=crc32c --verify_fatal=1";
    for sizes in ["--bs=4k --size=8m", "--bsrange=512-2m --size=64m"] {
        assert!(machine.run("guest", &format!("{fio} {sizes}"))?.contains("err= 0"));
    }
    assert!(!machine.run("guest", "dmesg")?.contains("swiotlb buffer is full"));
    machine.shut_down()
}

/// How often the board's disk is flushed while the guest runs `script`.
fn flushes_during(machine: &mut Machine, script: &str) -> Result<u32> {
    let count = "echo 1 >/sys/block/vda/queue/iostats; awk '{ print $16 }' /sys/block/vda/stat";
    let before: u32 = machine.run("io", count)?.trim().parse()?;
    machine.run("guest", script)?;
    Ok(machine.run("io", count)?.trim().parse::<u32>()? - before)
}

/// The image is fully written, so no write causes a flush of its own.
fn flushes_reach_the_boards_disk(lab: &Lab, backend: &str) -> Result<()> {
    fs::write(lab.path("dense.img"), vec![1; 64 << 20])?;
    let mut machine = lab.boot(&system("window", backend, "dense.img", "fio"))?;
    assert_eq!(machine.run("guest", "cat /sys/block/vda/queue/write_cache")?, "write back\n");
    let writes = |conversion: &str| {
        let write = "dd if=/dev/zero of=/dev/vda bs=4k count=1 oflag=direct";
        format!("for i in $(seq 20); do {write} conv={conversion}; done")
    };
    assert!(flushes_during(&mut machine, &writes("notrunc"))? < 10);
    assert!(flushes_during(&mut machine, &writes("fsync"))? >= 20);
    machine.shut_down()
}

/// The room that the board's disk takes on this machine.
fn state_mib(lab: &Lab) -> Result<u64> {
    Ok(lab.path("state/qemu-virt.img").metadata()?.blocks() >> 11)
}

fn first_writes_need_few_flushes_and_outlive_the_service_vm(lab: &Lab) -> Result<()> {
    let disk =
        "packages = ['fio']\ndevice = [{ type = 'block', image = 'new.img', size = '512M' }]";
    let mut machine = lab.boot(&Lab::system("window", disk))?;
    let fio = "fio --name=first --filename=/dev/vda --direct=1 --ioengine=libaio --iodepth=8 \
               --rw=randwrite --bs=4k --io_size=4m --verify=crc32c --verify_fatal=1";
    let before = state_mib(lab)?;
    for seed in [1, 2] {
        machine.run("guest", "blkdiscard /dev/vda")?;
        let flushes =
            flushes_during(&mut machine, &format!("{fio} --randseed={seed} --do_verify=0"))?;
        assert!(flushes < 50, "{flushes} flushes for 1024 writes");
    }
    assert!(state_mib(lab)? < before + 32);
    fell(lab, &mut machine, "io", CRASH)?;
    machine.run("guest", &format!("{fio} --randseed=2 --verify_only"))?;
    machine.shut_down()
}

fn a_discard_lasts_and_shrinks_the_state_file(lab: &Lab) -> Result<()> {
    let disks = "device = [{ type = 'block', image = 'a.img', size = '80M' },
                           { type = 'scsi', image = 'b.img', size = '80M' }]";
    let mut machine = lab.boot(&Lab::system("all", disks))?;
    machine
        .run("guest", "until [ -b /dev/sda ]; do sleep 0.1; done; head -c 1m /dev/urandom >data")?;
    for disk in ["/dev/vda", "/dev/sda"] {
        machine.run(
            "guest",
            &format!("for i in $(seq 80); do cat data; done | dd of={disk} bs=1M conv=fsync"),
        )?;
        let full = state_mib(lab)?;
        machine.run("guest", &format!("blkdiscard -o 1048576 {disk}"))?;
        // The service VM's file system discards in the background.
        lab.wait_for(|| state_mib(lab).is_ok_and(|mib| mib + 70 < full))?;
    }
    fell(lab, &mut machine, "io", CRASH)?;
    machine.run(
        "guest",
        "truncate -s 80M data; for disk in vda sda; do
             dd if=/dev/$disk bs=1M iflag=direct | cmp - data || exit; done",
    )?;
    machine.shut_down()?;

    fs::write(lab.path("system.toml"), Lab::system("all", disks))?;
    lab.tool("export")?.args(["--state-dir=state", "a.img", "out.img"]).read()?;
    let exported = lab.path("out.img").metadata()?;
    assert_eq!((exported.len() >> 20, exported.blocks() >> 11), (80, 1));
    Ok(())
}

fn a_guest_keeps_its_room_when_the_service_vm_fills_its_disk(lab: &Lab) -> Result<()> {
    File::create(lab.path("sparse.img"))?.set_len(16 << 20)?;
    let disks = "device = [{ type = 'block', image = 'discarded.img', size = '16M' },
                           { type = 'block', image = 'sparse.img' },
                           { type = 'block', image = 'new.qcow2', size = '16M' }]";
    let mut machine = lab.boot(&Lab::system("all", disks))?;
    let fill = "dd if=data of=/dev/$disk bs=1M oflag=direct conv=fsync";
    let discard = "blkdiscard /dev/vda";
    machine
        .run("guest", &format!("head -c 16m /dev/urandom >data; disk=vda; {fill} && {discard}"))?;
    // The second discard finds the service VM's disk full.
    for round in [1, 2] {
        let take_all = format!(
            "! fallocate -l 1G /data/filler{round}; sync; ! cat /dev/zero >/data/rest{round}; sync
             stat -f -c %a /data"
        );
        assert!(machine.run("io", &take_all)?.trim().parse::<u32>()? < 256);
        let check = "dd if=/dev/$disk bs=1M iflag=direct | cmp - data";
        machine.run(
            "guest",
            &format!("for disk in vda vdb vdc; do {fill} && {check} || exit; done; {discard}"),
        )?;
    }
    machine.shut_down()
}

fn each_disk_keeps_a_serial_number_of_its_own(lab: &Lab) -> Result<()> {
    let custom = "type = 'custom', virtio_id = 2, queues = [128], config_size = 60, \
        recovery = 'relay', packages = ['qemu-utils'], command = ['qemu-storage-daemon', \
        '--blockdev', 'file,node-name=d,filename={image}', '--export', \
        'vhost-user-blk,id=d,node-name=d,writable=on,addr.type=unix,addr.path={socket}']";
    let stock = format!("type = 'block', backend = '{STOCK}'");
    let kinds = [
        ("ours", "type = 'block'"),
        ("stock", &stock),
        ("scsi", "type = 'scsi'"),
        ("custom", custom),
    ];
    let (mut devices, mut expected) = (Vec::new(), Vec::new());
    for (kind, keys) in kinds {
        // The two paths end alike, and are too long to be serial numbers.
        for image in ["first", "second"].map(|folder| format!("{folder}/{kind}/data-disk.img")) {
            devices.push(format!("{{ {keys}, image = '{image}', size = '1M' }}"));
            expected.push(image.parse::<Name>().map_err(Error::msg)?.serial());
        }
    }
    expected.sort();
    let for_each_disk = |action: &str| {
        format!(
            "until [ -b /dev/sda -a -b /dev/sdb ]; do sleep 0.1; done; cd /sys/block
             for disk in vd? sd?; do
                 serial=$(cat $disk/serial 2>/dev/null || tail -c +5 $disk/device/vpd_pg80)
                 {action} || exit
             done"
        )
    };
    for action in
        ["echo $serial | dd of=/dev/$disk conv=fsync", "[ $(head -n 1 /dev/$disk) = $serial ]"]
    {
        let system = Lab::system("all", &format!("device = [{}]", devices.join(",\n")));
        let mut machine = lab.boot(&system)?;
        let found = machine.run("guest", &for_each_disk(&format!("{action} && echo $serial")))?;
        let found: BTreeSet<&str> = found.lines().collect();
        assert_eq!(Vec::from_iter(found), expected);
        machine.shut_down()?;
        devices.reverse();
    }
    Ok(())
}

fn a_read_only_disk_cannot_be_changed(lab: &Lab) -> Result<()> {
    fs::write(lab.path("fixed.img"), [b'x'; 4096])?;
    let device = "[[vm.guest.device]]\ntype = 'block'\nimage = 'fixed.img'\nread_only = true";
    let mut machine = lab.boot(&Lab::system("window", device))?;
    assert_ne!(machine.capture("guest", "echo y | dd of=/dev/vda conv=fsync")?.status, 0);
    assert_eq!(machine.run("guest", "cat /dev/vda")?, "x".repeat(4096));
    machine.shut_down()
}
