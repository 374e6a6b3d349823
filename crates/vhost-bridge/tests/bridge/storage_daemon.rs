//! An independent driver against a stock backend.

use std::fs;
use std::path::Path;

use nix::sys::signal::kill;
use service_manifest::ImageFormat::{self, Qcow2, Raw};
use service_manifest::{Protocol, ServedDevice, Storage};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
};

use crate::support::driver::{self, Disk, SharedRig};
use crate::support::{MIB, Rig, disk, fake, scratch, stand_in};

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

fn round_trip(image: &Path, format: ImageFormat) {
    let (_rig, mut disk) = attach(disk(image, format, 4 * MIB));
    assert_eq!(disk.capacity() * 512, 4 * MIB);
    disk.write_blocks(8, &DATA).unwrap();
    assert_eq!((read(&mut disk, 0), read(&mut disk, 8)), ([0; _], DATA));
}

#[test]
fn a_raw_image_holds_what_was_written() {
    let directory = scratch();
    let image = directory.path().join("disk");
    round_trip(&image, Raw);
    assert_eq!(fs::read(image).unwrap()[4096..8192], DATA);
}

#[test]
fn a_qcow2_image_holds_what_was_written() {
    let directory = scratch();
    let image = directory.path().join("disk");
    round_trip(&image, Qcow2);
    assert!(fs::read(image).unwrap().starts_with(b"QFI\xfb"));
}

#[test]
fn punctuation_in_a_path_is_only_text() {
    let directory = scratch();
    round_trip(&directory.path().join(r#"nbd:a b,driver=raw,, "c" 'd' \e"#), Qcow2);
}

#[test]
fn flush_is_offered_without_a_cache_switch_and_completes() {
    let directory = scratch();
    let (rig, mut disk) = attach(disk(&directory.path().join("disk"), Raw, MIB));
    let cache_bits = 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_CONFIG_WCE;
    assert_eq!(rig.borrow().offer().features & cache_bits, 1 << VIRTIO_BLK_F_FLUSH);
    disk.write_blocks(0, &DATA).unwrap();
    disk.flush().unwrap();
}

#[test]
fn the_daemon_is_told_the_images_sector_size() {
    let directory = scratch();
    let mut block = disk(&directory.path().join("disk"), Raw, MIB);
    let Some(Storage::Image(image)) = &mut block.storage else { unreachable!() };
    image.sector_size = 4096;
    let mut rig = Rig::serving(block);
    rig.reset();
    assert!(rig.backend().1.contains(r#""logical-block-size":4096"#));
}

#[test]
fn only_a_fully_written_raw_image_is_served_without_writethrough() {
    let directory = scratch();
    fs::write(directory.path().join("written"), [1; 1 << 20]).unwrap();
    for (name, writethrough) in [("written", false), ("new", true)] {
        let mut rig = Rig::serving(disk(&directory.path().join(name), Raw, MIB));
        rig.reset();
        assert!(rig.backend().1.contains(&format!(r#""writethrough":{writethrough}"#)), "{name}");
    }
}

#[test]
fn a_disk_works_again_after_a_reset() {
    let directory = scratch();
    let (rig, mut disk) = attach(disk(&directory.path().join("disk"), Qcow2, MIB));
    disk.write_blocks(0, &DATA).unwrap();
    drop(disk);
    assert_eq!(read(&mut driver::probe(&rig), 0), DATA);
}

#[test]
fn a_reset_completes_only_once_the_backend_has_exited() {
    let directory = scratch();
    let mut rig = Rig::serving(disk(&directory.path().join("disk"), Raw, MIB));
    rig.start();
    let (backend, _) = rig.backend();
    rig.reset();
    assert!(kill(backend, None).is_err());
}

#[test]
fn a_backend_that_never_had_rings_survives_a_reset() {
    let directory = scratch();
    let mut rig = Rig::serving(disk(&directory.path().join("disk"), Raw, MIB));
    rig.reset();
    let backend = rig.backend();
    rig.reset();
    assert_eq!(rig.backend(), backend);
}

#[test]
fn io_resumes_after_an_idle_backend_is_killed() {
    let directory = scratch();
    let (rig, mut disk) = attach(disk(&directory.path().join("disk"), Qcow2, MIB));
    disk.write_blocks(0, &DATA).unwrap();
    rig.borrow_mut().kill_backend();
    assert_eq!(read(&mut disk, 0), DATA);
    assert_eq!(rig.borrow().fault, None);
}

#[test]
fn a_read_only_disk_refuses_writes() {
    let directory = scratch();
    let mut block = disk(&directory.path().join("disk"), Raw, MIB);
    let Some(Storage::Image(image)) = &mut block.storage else { unreachable!() };
    image.read_only = true;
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
    let directory = scratch();
    let protocol = Protocol::Block { request_bytes: Some(128 << 10) };
    let mut rig =
        Rig::serving(ServedDevice { protocol, ..disk(&directory.path().join("disk"), Raw, MIB) });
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
    let directory = scratch();
    let mut rig = Rig::serving(disk(&directory.path().join("disk"), Raw, MIB));
    rig.reset();
    assert_eq!((segment_limits(&rig)[1], rig.offer().queue_max[0]), (62, 64));
}

#[test]
fn the_cache_is_switched_off_only_for_a_driver_that_declines_flush() {
    const WRITEBACK: usize = 32;
    for (declined, writeback) in [(0, 1), (1 << VIRTIO_BLK_F_FLUSH, 0)] {
        let directory = scratch();
        let image = directory.path().join("written");
        fs::write(&image, [1; 1 << 20]).unwrap();
        let device = ServedDevice { launch: stand_in(60).launch, ..disk(&image, Raw, MIB) };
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
    let directory = scratch();
    let mut rig = Rig::serving(disk(&directory.path().join("disk"), Raw, MIB));
    rig.start_without(1 << VIRTIO_BLK_F_FLUSH);
    assert_eq!(rig.offer().health, sel4_virt_sys::Health::SERVING);
}
