use std::collections::BTreeSet;
use std::fs;

use anyhow::{Error, Result};
use volumes::Name;

use crate::{Lab, SHARING, Test, case};

const OURS: &str = "trestle-block";
const STOCK: &str = "qemu-storage-daemon";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        case!(Core, files_survive_a_reboot_and_a_new_run, "window", STOCK, "disk.qcow2"),
        case!(Sel4, files_survive_a_reboot_and_a_new_run, "all", STOCK, "disk.img"),
        case!(Sel4, a_read_only_disk_cannot_be_changed),
        case!(Core, each_disk_keeps_a_serial_number_of_its_own),
    ];
    for sharing in SHARING {
        tests.push(case!(Core, files_survive_a_reboot_and_a_new_run, sharing, OURS, "disk.img"));
        tests.extend(
            [OURS, STOCK].map(|backend| case!(Sel4, fio_verifies_at_depth_32, sharing, backend)),
        );
    }
    tests.extend([OURS, STOCK].map(|backend| case!(Sel4, flushes_reach_the_boards_disk, backend)));
    tests
}

fn system(sharing: &str, backend: &str, image: &str) -> String {
    let device = format!("type = 'block'\nimage = '{image}'\nsize = '64M'\nbackend = '{backend}'");
    Lab::system(
        sharing,
        &format!("packages = ['e2fsprogs', 'fio']\n[[vm.guest.device]]\n{device}\n"),
    )
}

fn files_survive_a_reboot_and_a_new_run(
    lab: &Lab,
    sharing: &str,
    backend: &str,
    image: &str,
) -> Result<()> {
    let system = system(sharing, backend, image);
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
    let mut machine = lab.boot(&system(sharing, backend, "disk.img"))?;
    let fio = "fio --name=verify --filename=/dev/vda --direct=1 --ioengine=libaio --iodepth=32 \
               --rw=randwrite --verify=crc32c --verify_fatal=1";
    for sizes in ["--bs=4k --size=8m", "--bsrange=512-2m --size=64m"] {
        assert!(machine.run("guest", &format!("{fio} {sizes}"))?.contains("err= 0"));
    }
    assert!(!machine.run("guest", "dmesg")?.contains("swiotlb buffer is full"));
    machine.shut_down()
}

/// The image is fully written, so no write causes a flush of its own.
fn flushes_reach_the_boards_disk(lab: &Lab, backend: &str) -> Result<()> {
    fs::write(lab.path("dense.img"), vec![1; 64 << 20])?;
    let mut machine = lab.boot(&system("window", backend, "dense.img"))?;
    assert_eq!(machine.run("guest", "cat /sys/block/vda/queue/write_cache")?, "write back\n");
    machine.run("io", "echo 1 >/sys/block/vda/queue/iostats")?;
    let mut flushes_during = |conversion: &str| -> Result<u32> {
        let count = "awk '{ print $16 }' /sys/block/vda/stat";
        let before: u32 = machine.run("io", count)?.trim().parse()?;
        let write =
            format!("dd if=/dev/zero of=/dev/vda bs=4k count=1 oflag=direct conv={conversion}");
        machine.run("guest", &format!("for i in $(seq 20); do {write}; done"))?;
        Ok(machine.run("io", count)?.trim().parse::<u32>()? - before)
    };
    assert!(flushes_during("notrunc")? < 10);
    assert!(flushes_during("fsync")? >= 20);
    machine.shut_down()
}

fn each_disk_keeps_a_serial_number_of_its_own(lab: &Lab) -> Result<()> {
    let custom = "type = 'custom', virtio_id = 2, queues = [128], config_size = 60, \
        recovery = 'relay', packages = ['qemu-utils'], command = ['qemu-storage-daemon', \
        '--blockdev', 'file,node-name=d,filename={image}', '--export', \
        'vhost-user-blk,id=d,node-name=d,writable=on,addr.type=unix,addr.path={socket}']";
    let stock = format!("type = 'block', backend = '{STOCK}'");
    let kinds =
        [("ours", "type = 'block'"), ("stock", &stock), ("scsi", "type = 'scsi'"), ("custom", custom)];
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
    for action in [
        "echo $serial | dd of=/dev/$disk conv=fsync",
        "[ $(head -n 1 /dev/$disk) = $serial ]",
    ] {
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
