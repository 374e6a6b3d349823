//! Which writes are synchronous. These need a file system that overwrites in place, such as ext4.

use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES,
};

use fake_driver::rigs::{BlockRig, OK, image_of};

const BLOCK: u64 = 4096;

/// For each of the first four blocks, whether a write to it would be synchronous.
fn synchronous(rig: &BlockRig) -> [bool; 4] {
    [0, 1, 2, 3]
        .map(|block| rig.block.image().write_needs_sync(&(block * BLOCK..(block + 1) * BLOCK)))
}

#[test]
fn only_the_written_parts_of_a_huge_sparse_image_skip_the_sync() {
    let file = image_of(&[]);
    file.as_file().set_len(100 << 30).unwrap();
    file.as_file().write_all_at(&[1; 4096], BLOCK).unwrap();
    let rig = BlockRig::open(file, false, 8);
    assert_eq!(synchronous(&rig), [true, false, true, true]);
    assert!(rig.block.image().write_needs_sync(&(BLOCK..3 * BLOCK)));
}

#[test]
fn allocated_but_unwritten_blocks_need_the_sync_even_if_cached() {
    let file = image_of(&[]);
    fallocate(&file, FallocateFlags::empty(), 0, 4 * BLOCK).unwrap();
    std::fs::read(&file).unwrap();
    assert_eq!(synchronous(&BlockRig::open(file, false, 8)), [true; 4]);
}

#[test]
fn only_the_first_write_to_a_hole_is_synchronous() {
    let file = image_of(&[]);
    file.as_file().set_len(4 * BLOCK).unwrap();
    let mut rig = BlockRig::open(file, false, 8);
    assert_eq!(rig.run(VIRTIO_BLK_T_OUT, 16, &[rig.window.readable(&[1; 4096])]), OK);
    assert_eq!(synchronous(&rig), [true, true, false, true]);
}

#[test]
fn erased_blocks_need_the_sync_again() {
    let mut rig = BlockRig::default();
    assert_eq!(rig.erase(VIRTIO_BLK_T_DISCARD, 0, 8, 0), OK);
    assert_eq!(rig.erase(VIRTIO_BLK_T_WRITE_ZEROES, 16, 8, 0), OK);
    assert_eq!(synchronous(&rig), [true, false, true, false]);
}

/// Each write is the first to an unwritten megabyte.
fn write_each_megabyte(rig: &mut BlockRig, count: u64) {
    for megabyte in 0..count {
        let data = rig.window.readable(&[7; 4096]);
        assert_eq!(rig.run(VIRTIO_BLK_T_OUT, megabyte << 11, &[data]), OK);
    }
}

#[test]
fn zeroing_ends_where_the_file_system_does_not_oblige() {
    let file = image_of(&[]);
    file.as_file().set_len(16 << 20).unwrap();
    let mut rig = BlockRig::open(file, false, 8);
    write_each_megabyte(&mut rig, 8);
    let counters = rig.block.counters();
    assert_eq!((counters.zeroing_attempts, counters.durable_writes), (3, 8));
}

#[test]
fn zeroing_spares_data_that_the_backend_does_not_know_of() {
    let file = image_of(&[]);
    fallocate(&file, FallocateFlags::empty(), 0, 4 << 20).unwrap();
    let mut rig = BlockRig::open(file, false, 8);
    rig.file.as_file().write_all_at(&[1; 4096], BLOCK).unwrap();
    write_each_megabyte(&mut rig, 1);
    assert_eq!(rig.block.counters().zeroing_attempts, 1);
    assert!(rig.contents()[..3 << 12] == [[7; 4096], [1; 4096], [0; 4096]].concat());
}
