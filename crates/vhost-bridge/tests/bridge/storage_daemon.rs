//! An independent driver against a stock backend.

use std::fs;

use nix::sys::signal::kill;
use service_manifest::{Protocol, ServedDevice};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
};

use crate::support::driver::{self, Disk, SharedRig};
use crate::support::{MIB, PATIENCE, Rig, disk, fake, stand_in};

const DATA: [u8; 4096] = [0x5a; _];

fn attach(block: ServedDevice) -> (SharedRig, Disk) {
    let rig = driver::share(Rig::serving(block));
    let disk = driver::probe(&rig);
    (rig, disk)
}

fn read(disk: &mut Disk, sector: usize) -> [u8; 4096] {
    let mut data = [0; _];
    disk.read_blocks(sector, &mut data).unwrap();
    data
}

#[test]
fn a_disk_holds_what_was_written() {
    let device = disk(r#"nbd:a b,driver=raw,, "c" 'd' \e"#, 4 * MIB);
    let (rig, mut disk) = attach(device.clone());
    assert_eq!(disk.capacity() * 512, 4 * MIB);
    disk.write_blocks(8, &DATA).unwrap();
    assert_eq!((read(&mut disk, 0), read(&mut disk, 8)), ([0; _], DATA));
    assert_eq!(fs::read(rig.borrow().image(&device)).unwrap()[4096..8192], DATA);
}

#[test]
fn flush_is_offered_without_a_cache_switch_and_completes() {
    let (rig, mut disk) = attach(disk("disk", MIB));
    let cache_bits = 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_CONFIG_WCE;
    assert_eq!(rig.borrow().offer().features & cache_bits, 1 << VIRTIO_BLK_F_FLUSH);
    disk.write_blocks(0, &DATA).unwrap();
    disk.flush().unwrap();
}

#[test]
fn the_daemon_is_told_the_images_sector_size() {
    let mut block = disk("disk", MIB);
    block.storage.as_mut().unwrap().sector_size = 4096;
    let mut rig = Rig::serving(block);
    rig.reset();
    assert!(rig.backend().1.contains(r#""logical-block-size":4096"#));
}

#[test]
fn only_a_fully_written_raw_image_is_served_without_writethrough() {
    for (name, writethrough) in [("written", false), ("new", true)] {
        let (mut rig, device) = (Rig::new(), disk(name, MIB));
        if !writethrough {
            fs::write(rig.image(&device), [1; 1 << 20]).unwrap();
        }
        rig.serve(device, PATIENCE);
        rig.reset();
        assert!(rig.backend().1.contains(&format!(r#""writethrough":{writethrough}"#)), "{name}");
    }
}

#[test]
fn a_disk_works_again_after_a_reset() {
    let (rig, mut disk) = attach(disk("disk", MIB));
    disk.write_blocks(0, &DATA).unwrap();
    drop(disk);
    assert_eq!(read(&mut driver::probe(&rig), 0), DATA);
}

#[test]
fn a_reset_completes_only_once_the_backend_has_exited() {
    let mut rig = Rig::serving(disk("disk", MIB));
    rig.start();
    let (backend, _) = rig.backend();
    rig.reset();
    assert!(kill(backend, None).is_err());
}

#[test]
fn a_backend_that_never_had_rings_survives_a_reset() {
    let mut rig = Rig::serving(disk("disk", MIB));
    rig.reset();
    let backend = rig.backend();
    rig.reset();
    assert_eq!(rig.backend(), backend);
}

#[test]
fn io_resumes_after_an_idle_backend_is_killed() {
    let (rig, mut disk) = attach(disk("disk", MIB));
    disk.write_blocks(0, &DATA).unwrap();
    rig.borrow_mut().kill_backend();
    assert_eq!(read(&mut disk, 0), DATA);
    assert_eq!(rig.borrow().fault, None);
}

#[test]
fn a_read_only_disk_refuses_writes() {
    let mut block = disk("disk", MIB);
    block.storage.as_mut().unwrap().read_only = true;
    let (_rig, mut disk) = attach(block);
    assert!(disk.readonly());
    assert!(disk.write_blocks(0, &DATA).is_err());
}

fn segment_limits(rig: &Rig) -> [u32; 2] {
    let (config, word) =
        (rig.offer().config, |bytes: &[u8]| u32::from_le_bytes(bytes.try_into().unwrap()));
    [word(&config[8..12]), word(&config[12..16])]
}

#[test]
fn requests_through_a_window_are_capped_in_the_guests_own_pages() {
    let protocol = Protocol::Block { request_bytes: Some(128 << 10) };
    let mut rig = Rig::serving(ServedDevice { protocol, ..disk("disk", MIB) });
    rig.reset();
    let bits = 1 << VIRTIO_BLK_F_SIZE_MAX | 1 << VIRTIO_BLK_F_SEG_MAX;
    assert_eq!(rig.offer().features & bits, bits);
    for (page_bytes, limits, entries) in [
        (0, [4096, 32], 64),
        (16_384, [16_384, 8], 16),
        (65_536, [65_536, 2], 16),
        (u64::MAX, [4096, 32], 64),
    ] {
        rig.forge(|session| session.page_bytes = page_bytes);
        assert_eq!((segment_limits(&rig), rig.offer().queue_max[0]), (limits, entries));
    }
}

#[test]
fn no_more_segments_are_offered_than_the_queue_holds() {
    let mut rig = Rig::serving(disk("disk", MIB));
    rig.reset();
    assert_eq!((segment_limits(&rig)[1], rig.offer().queue_max[0]), (62, 64));
}

#[test]
fn the_cache_is_switched_off_only_for_a_driver_that_declines_flush() {
    const WRITEBACK: usize = 32;
    for (declined, writeback) in [(0, 1), (1 << VIRTIO_BLK_F_FLUSH, 0)] {
        let device = ServedDevice { launch: stand_in(60).launch, ..disk("disk", MIB) };
        let (mut rig, fake) = fake::device_with(device, |state| {
            state.features |= 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_CONFIG_WCE;
            state.config[WRITEBACK] = 1;
        });
        rig.start_without(declined);
        assert_eq!(fake.state().config[WRITEBACK], writeback);
    }
}

#[test]
fn the_daemon_serves_a_driver_that_declines_flush() {
    let mut rig = Rig::serving(disk("disk", MIB));
    rig.start_without(1 << VIRTIO_BLK_F_FLUSH);
    assert_eq!(rig.offer().health, sel4_virt_sys::Health::SERVING);
}
