//! Sector sizes, transfers that direct I/O cannot take, and write-through.

use backends::{DeviceModel, Image, Progress, SectorSize};
use fake_driver::Driver;
use fake_driver::rigs::*;
use virtio_bindings::virtio_blk::*;

fn on_4k_media(len: usize, sector_size: SectorSize) -> BlockRig {
    let file = image_of(&pattern(len));
    let image = Image::open(file.path(), false).unwrap();
    let image = image.with_media_block_size(SectorSize::Bytes4096).with_sector_size(sector_size);
    BlockRig::serve(image, file, 256)
}

/// The capacity in units of 512 bytes, the sector size, and the physical block's exponent.
fn geometry(rig: &BlockRig) -> (u64, u32, u8) {
    let config = rig.block.config();
    let capacity = u64::from_le_bytes(config[..8].try_into().unwrap());
    (capacity, u32::from_le_bytes(config[20..24].try_into().unwrap()), config[24])
}

#[test]
fn only_a_driver_that_cannot_flush_gets_write_through() {
    for (features, durable_writes) in [(FLUSH, 0), (0, 1)] {
        let mut rig = BlockRig::default();
        rig.block.stop(0).unwrap();
        rig.block.start(0, ring(&rig.driver), features).unwrap();
        assert_eq!(rig.run(VIRTIO_BLK_T_OUT, 0, &[rig.window.readable(&[1; 4096])]), OK);
        assert_eq!(rig.block.counters().durable_writes, durable_writes);
    }
}

#[test]
fn large_media_blocks_show_as_the_physical_block() {
    let rig = on_4k_media(17 * 512, SectorSize::Bytes512);
    assert_ne!(rig.block.features() & 1 << VIRTIO_BLK_F_TOPOLOGY, 0);
    assert_eq!(geometry(&rig), (17, 512, 3));
}

#[test]
fn large_sectors_can_be_chosen_and_are_then_the_least_transfer() {
    let mut rig = on_4k_media(17 * 512, SectorSize::Bytes4096);
    assert_eq!(geometry(&rig), (16, 4096, 0));
    for (sector, len, status) in
        [(8, 4096, OK), (1, 4096, IO_ERROR), (0, 512, IO_ERROR), (16, 4096, IO_ERROR)]
    {
        assert_eq!(rig.run(VIRTIO_BLK_T_IN, sector, &[rig.window.writable(len)]), status);
    }
}

#[test]
fn the_last_sector_of_an_odd_image_is_served() {
    let mut rig = on_4k_media(17 * 512, SectorSize::Bytes512);
    assert_eq!(rig.run(VIRTIO_BLK_T_OUT, 16, &[rig.window.readable(&[7; 512])]), OK);
    let all = rig.window.writable(17 * 512);
    assert_eq!(rig.run(VIRTIO_BLK_T_IN, 0, &[all]), OK);
    let expected = [pattern(8192), vec![7; 512]].concat();
    assert!(rig.window.read(all) == expected && rig.contents() == expected);
}

#[test]
fn only_a_write_of_part_of_a_block_is_buffered_and_so_durable() {
    let mut rig = on_4k_media(IMAGE_LEN, SectorSize::Bytes512);
    for (sector, len, total) in [(8, 4096, 0), (8, 512, 1), (9, 4096, 2)] {
        assert_eq!(rig.run(VIRTIO_BLK_T_OUT, sector, &[rig.window.readable(&vec![1; len])]), OK);
        let counters = rig.block.counters();
        assert_eq!((counters.buffered_transfers, counters.durable_writes), (total, total));
    }
}

#[test]
fn a_buffered_transfer_comes_between_its_neighbours() {
    let mut rig = on_4k_media(IMAGE_LEN, SectorSize::Bytes512);
    let mut reads = Vec::new();
    for round in 0..40 {
        rig.add(VIRTIO_BLK_T_OUT, 0, &[rig.window.readable(&[round; 4096])]);
        rig.add(VIRTIO_BLK_T_OUT, 1, &[rig.window.readable(&[!round; 512])]);
        let (whole, part) = (rig.window.writable(4096), rig.window.writable(1024));
        rig.add(VIRTIO_BLK_T_IN, 0, &[whole]);
        rig.add(VIRTIO_BLK_T_IN, 0, &[part]);
        reads.push((round, whole, part));
    }
    rig.finish(160);
    for (round, whole, part) in reads {
        let mut expected = [round; 4096];
        expected[512..1024].fill(!round);
        assert!(rig.window.read(whole) == expected && rig.window.read(part) == expected[..1024]);
    }
}

#[test]
fn a_barrier_holds_up_other_queues_but_does_not_starve_them() {
    let mut rig = on_4k_media(IMAGE_LEN, SectorSize::Bytes512);
    let mut second = Driver::new(&rig.window, 8);
    rig.block.start(1, ring(&second), FLUSH).unwrap();
    (0..8).for_each(|_| _ = rig.add(VIRTIO_BLK_T_OUT, 1, &[rig.window.readable(&[1; 512])]));
    second.add(&[block_request(&rig.window, VIRTIO_BLK_T_GET_ID, 0, &[]).0]);
    wait_until(|| {
        rig.block.work().unwrap();
        second.used_index() == 1
    });
    assert_eq!(rig.driver.used_index(), 1);
}

#[test]
fn requests_behind_a_barrier_need_no_kick() {
    let mut rig = on_4k_media(IMAGE_LEN, SectorSize::Bytes512);
    (0..8).for_each(|_| _ = rig.add(VIRTIO_BLK_T_IN, 1, &[rig.window.writable(512)]));
    wait_until(|| {
        let is_idle = rig.block.work().unwrap() == Progress::Idle;
        let (started, completed) =
            (rig.block.counters().buffered_transfers, rig.driver.used_index());
        assert!(!is_idle || completed == 8 || started > completed.into(), "no event would come");
        completed == 8
    });
}

#[test]
fn stopping_a_queue_finishes_a_transfer_that_awaits_its_turn() {
    let mut rig = on_4k_media(IMAGE_LEN, SectorSize::Bytes512);
    rig.add(VIRTIO_BLK_T_FLUSH, 0, &[]);
    (0..2).for_each(|_| _ = rig.add(VIRTIO_BLK_T_OUT, 1, &[rig.window.readable(&[1; 512])]));
    rig.block.work().unwrap();
    let ring = rig.block.stop(0).unwrap().unwrap();
    assert_eq!((ring.next_avail(), rig.driver.used_index()), (2, 2));
}
