//! Sizes that a guest and its device have to agree on: frames, sectors and pages.

use std::fs;

use anyhow::Result;
use trestle::build::linux::Linux;
use trestle::build::sources;
use trestle::debian_guest::BootFiles;

use crate::command_line::text;
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_guest_can_set_only_an_mtu_that_its_network_carries),
        case!(Sel4, disks_on_4kn_media_have_small_sectors_unless_they_ask),
        case!(Sel4, a_scsi_disk_can_be_read_only_or_huge),
        case!(Sel4, a_kernel_with_large_pages_has_a_disk_through_its_window, "16K").long(),
        case!(Sel4, a_kernel_with_large_pages_has_a_disk_through_its_window, "64K").long(),
    ]
}

fn a_guest_can_set_only_an_mtu_that_its_network_carries(lab: &Lab) -> Result<()> {
    let guest = |name, host| {
        format!(
            "[vm.{name}]\nmemory = '96M'\ndevice = [
                 {{ type = 'net', network = 'usual', address = '10.8.0.{host}/24' }},
                 {{ type = 'net', network = 'jumbo', address = '10.9.0.{host}/24' }}]\n"
        )
    };
    let service = "[service.io]\nmemory = '128M'\n[network.usual]
                   [network.jumbo]\nmtu = 9000\naddress = '10.9.0.9/24'\n";
    let mut machine = lab.boot(&format!("{service}{}{}", guest("a", 1), guest("b", 2)))?;
    assert_eq!(machine.run("b", "cat /sys/class/net/eth[01]/mtu")?, "1500\n9000\n");
    assert_ne!(machine.capture("a", "ip link set eth0 mtu 1501")?.status, 0);
    for peer in ["10.8.0.2", "10.9.0.2", "10.9.0.9"] {
        machine.run("a", &format!("ping -c 1 -W 20 -s 8972 {peer}"))?;
    }
    machine.shut_down()
}

fn disks_on_4kn_media_have_small_sectors_unless_they_ask(lab: &Lab) -> Result<()> {
    let disks = "device = [{ type = 'block', image = 'a', size = '8193K' },
                           { type = 'block', image = 'b', size = '8M', sector_size = 4096 }]";
    let mut launch = lab.launch(&lab.platform, &lab.layout(&Lab::system("window", disks))?)?;
    for size in ["logical", "physical"] {
        launch.qemu.args(["-global", &format!("virtio-blk-device.{size}_block_size=4096")]);
    }
    let mut machine = lab.start(launch)?;
    let sector_sizes = "cat /sys/block/vd?/queue/logical_block_size";
    assert_eq!(machine.run("io", sector_sizes)?, "4096\n");
    assert_eq!(machine.run("guest", sector_sizes)?, "512\n4096\n");
    assert_eq!(machine.run("guest", "cat /sys/block/vda/size")?, "16386\n");
    machine.run(
        "guest",
        "head -c 8193k /dev/urandom >data; dd if=data of=/dev/vda bs=1M conv=fsync",
    )?;
    for sector in [3, 16_385] {
        let write = format!("dd if=/dev/zero count=1 seek={sector}");
        machine.run(
            "guest",
            &format!("{write} of=data conv=notrunc; {write} of=/dev/vda oflag=direct"),
        )?;
    }
    machine.run("guest", "dd if=/dev/vda bs=1M iflag=direct | cmp - data")?;
    machine.shut_down()
}

fn a_scsi_disk_can_be_read_only_or_huge(lab: &Lab) -> Result<()> {
    fs::write(lab.path("fixed.img"), "DATA".repeat(1 << 18))?;
    let disks = "device = [{ type = 'scsi', image = 'fixed.img', read_only = true }]
                 [vm.other]\nmemory = '96M'\ndevice = [{ type = 'scsi', image = 'huge.img', size = '1M' }]";
    let mut machine = lab.boot(&Lab::system("window", disks))?;
    let await_disk = "until [ -b /dev/sda ]; do sleep 0.1; done";
    let facts = machine
        .run("guest", &format!("{await_disk}; cat /sys/block/sda/ro; head -c 4 /dev/sda"))?;
    assert_eq!(facts, "1\nDATA");

    machine.run("other", await_disk)?;
    machine.run("io", "truncate -s 3072G /data/disks/huge.img")?;
    machine.run("other", "reboot")?;
    let last = (3u64 << 31) - 1;
    machine
        .run("other", &format!("{await_disk}; echo end | dd of=/dev/sda seek={last} conv=fsync"))?;
    let read = format!("dd if=/data/disks/huge.img skip={last} iflag=direct | head -n 1");
    assert_eq!(machine.run("io", &read)?, "end\n");
    machine.shut_down()
}

fn a_kernel_with_large_pages_has_a_disk_through_its_window(lab: &Lab, size: &str) -> Result<()> {
    let fragments = ["images/examples/own-kernel.config", "images/linux/window.config"];
    let config = fragments.into_iter().flat_map(sources::under).map(|(_, config)| text(config));
    let config = config.collect::<String>() + &format!("CONFIG_ARM64_{size}_PAGES=y\n");
    fs::copy(Linux::with_config(&lab.builder.cache, "small", &config)?.image, lab.path("Image"))?;
    fs::copy(BootFiles::get(&lab.builder.cache)?.initrd(), lab.path("initrd.img"))?;
    let start = format!("quiet rdinit=/bin/sh -- -c \\\"{}\\\"", crate::guests::BARE_SHELL);
    let mut machine = lab.boot(&Lab::example("own-kernel")?.replace("quiet", &start))?;
    machine.run(
        "guest",
        "head -c 8388608 /dev/urandom >data; dd if=data of=/dev/vda bs=4M oflag=direct",
    )?;
    machine.run("guest", "dd if=/dev/vda bs=4M count=2 iflag=direct | cmp - data")?;
    assert!(!machine.run("guest", "dmesg")?.contains("swiotlb buffer is full"));
    Ok(())
}
