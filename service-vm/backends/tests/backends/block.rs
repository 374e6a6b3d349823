use std::os::unix::fs::{FileExt, MetadataExt};

use backends::{DeviceModel, Image, Serial};
use fake_driver::{Buffer, Driver, Used, block_header};
use rustix::fs::{SeekFrom, seek};
use virtio_bindings::virtio_blk::*;

use fake_driver::rigs::*;

const SECTORS: u64 = IMAGE_LEN as u64 / 512;

#[test]
fn a_read_fills_scattered_buffers() {
    let mut rig = BlockRig::default();
    let data = [4096, 8192].map(|len| rig.window.writable(len));
    let status = rig.add(VIRTIO_BLK_T_IN, 8, &data);
    assert_eq!(rig.finish(1), [Used { head: 0, len: 12_289 }]);
    assert_eq!(rig.window.read(status), [OK]);
    assert_eq!(data.map(|it| rig.window.read(it)).concat(), pattern(16_384)[4096..]);
}

#[test]
fn a_write_changes_only_its_sectors() {
    let mut rig = BlockRig::default();
    assert_eq!(rig.run(VIRTIO_BLK_T_OUT, 8, &[rig.window.readable(&[7; 4096])]), OK);
    let mut expected = pattern(IMAGE_LEN);
    expected[4096..8192].fill(7);
    assert!(rig.contents() == expected);
}

#[test]
fn large_misaligned_transfers_do_not_mix() {
    const LEN: u32 = 300 << 10;
    let mut rig = BlockRig::default();
    let odd = |buffer: Buffer| buffer.split_at(1)[1];
    let sources =
        [1, 2].map(|skip| odd(rig.window.readable(&pattern(LEN as usize + skip)[skip - 1..])));
    let targets = [(); 2].map(|()| odd(rig.window.writable(LEN + 1)));
    for (kind, buffers) in [(VIRTIO_BLK_T_OUT, sources), (VIRTIO_BLK_T_IN, targets)] {
        rig.add(kind, 0, &buffers[0].split_at(777));
        rig.add(kind, 1024, &buffers[1].split_at(200_001));
        rig.finish(2);
    }
    assert!(targets.map(|it| rig.window.read(it)) == sources.map(|it| rig.window.read(it)));
    assert!(rig.contents()[512 << 10..][..LEN as usize] == rig.window.read(sources[1]));
}

#[test]
fn the_header_and_the_status_may_share_descriptors_with_the_data() {
    let mut rig = BlockRig::default();
    let write = rig.window.readable(&[block_header(VIRTIO_BLK_T_OUT, 0), vec![9; 4096]].concat());
    rig.driver.add(&[write, rig.window.writable(1)]);
    rig.finish(1);
    let [kind, sector] = rig.window.readable(&block_header(VIRTIO_BLK_T_IN, 0)).split_at(3);
    let reply = rig.window.writable(4097);
    rig.driver.add(&[kind, sector, reply, rig.window.writable(0)]);
    rig.finish(1);
    assert_eq!(rig.window.read(reply), [vec![9; 4096], vec![OK]].concat());
}

#[test]
fn requests_complete_in_ring_order_even_beyond_the_queue_depth() {
    let mut rig = BlockRig::open(image_of(&pattern(IMAGE_LEN)), false, 1024);
    let data = rig.window.writable(4096);
    for index in 0..1024 {
        match index % 100 {
            0 => rig.add(VIRTIO_BLK_T_FLUSH, 0, &[]),
            odd if odd % 2 == 1 => rig.add(VIRTIO_BLK_T_GET_ID, 0, &[data]),
            _ => rig.add(VIRTIO_BLK_T_IN, 0, &[data]),
        };
    }
    assert!(rig.finish(1024).iter().map(|used| used.head).eq(0..1024));
}

#[test]
fn each_queue_gets_its_own_completions() {
    let mut rig = BlockRig::default();
    let mut second = Driver::new(&rig.window, 8);
    rig.block.start(1, ring(&second), 0).unwrap();
    second.add(&[block_request(&rig.window, VIRTIO_BLK_T_IN, 0, &[rig.window.writable(8192)]).0]);
    rig.add(VIRTIO_BLK_T_IN, 0, &[rig.window.writable(4096)]);
    assert_eq!(rig.finish(1)[0].len, 4097);
    rig.block.stop(1).unwrap();
    assert_eq!(second.take_all(), [Used { head: 0, len: 8193 }]);
}

#[test]
fn a_transfer_beyond_the_disk_or_of_part_of_a_sector_fails() {
    let mut rig = BlockRig::default();
    for (sector, len) in
        [(SECTORS, 4096), (SECTORS - 8, 8192), (!0, 4096), (1 << 55, 4096), (0, 511)]
    {
        let data = rig.window.readable(&vec![1; len]);
        assert_eq!(rig.run(VIRTIO_BLK_T_OUT, sector, &[data]), IO_ERROR);
    }
    assert!(rig.contents() == pattern(IMAGE_LEN));
}

#[test]
fn a_short_read_fails() {
    let mut rig = BlockRig::default();
    rig.file.as_file().set_len(4096).unwrap();
    assert_eq!(rig.run(VIRTIO_BLK_T_IN, 0, &[rig.window.writable(8192)]), IO_ERROR);
}

#[test]
fn an_unknown_request_is_unsupported() {
    assert_eq!(BlockRig::default().run(99, 0, &[]), UNSUPPORTED);
}

#[test]
fn a_flush_succeeds() {
    assert_eq!(BlockRig::default().run(VIRTIO_BLK_T_FLUSH, 0, &[]), OK);
}

#[test]
fn the_id_is_the_serial_number_padded_or_cut_to_its_buffer() {
    let file = image_of(&[0; 4096]);
    let image = Image::open(file.path(), false).unwrap().with_serial("data.img".parse().unwrap());
    let mut rig = BlockRig::serve(image, file, 8);
    for expected in [&b"data.img\0\0\0\0\0\0\0\0\0\0\0\0"[..], b"data"] {
        let id = rig.window.writable(expected.len().try_into().unwrap());
        assert_eq!(rig.run(VIRTIO_BLK_T_GET_ID, 0, &[id]), OK);
        assert_eq!(rig.window.read(id), expected);
    }
}

#[test]
fn a_serial_number_is_short_and_printable() {
    assert!("a".repeat(20).parse::<Serial>().is_ok());
    assert!([&"a".repeat(21), "a b", "é"].iter().all(|text| text.parse::<Serial>().is_err()));
}

#[test]
fn write_zeroes_clears_only_its_sectors() {
    for flags in [0, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP] {
        let mut rig = BlockRig::default();
        assert_eq!(rig.erase(VIRTIO_BLK_T_WRITE_ZEROES, 8, 16, flags), OK);
        let mut expected = pattern(IMAGE_LEN);
        expected[4096..12_288].fill(0);
        assert!(rig.contents() == expected);
    }
}

#[test]
fn erased_sectors_hold_no_data_and_keep_their_room() {
    const LEN: u32 = 40 << 20;
    for (kind, flags) in [
        (VIRTIO_BLK_T_DISCARD, 0),
        (VIRTIO_BLK_T_WRITE_ZEROES, 0),
        (VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP),
    ] {
        // Its hole is what a predecessor leaves that is killed during the request.
        let file = image_of(&pattern(IMAGE_LEN));
        file.as_file().write_all_at(&[1; 8192], u64::from(LEN) - 4096).unwrap();
        let mut rig = BlockRig::open(file, false, 8);
        assert_eq!(rig.erase(kind, 0, LEN / 512, flags), OK);
        assert_eq!(seek(&rig.file, SeekFrom::Data(0)), Ok(LEN.into()));
        assert!(rig.file.as_file().metadata().unwrap().blocks() * 512 > LEN.into());
    }
}

#[test]
fn an_erasure_comes_between_its_neighbours() {
    let mut rig = BlockRig::default();
    let one_sector = [1, 1].map(u64::to_le_bytes).concat();
    rig.add(VIRTIO_BLK_T_OUT, 0, &[rig.window.readable(&[7; 4096])]);
    rig.add(VIRTIO_BLK_T_DISCARD, 0, &[rig.window.readable(&one_sector)]);
    let block = rig.window.writable(4096);
    rig.add(VIRTIO_BLK_T_IN, 0, &[block]);
    rig.finish(3);
    assert!(rig.window.read(block) == [&[7; 512][..], &[0; 512], &[7; 3072]].concat());
}

#[test]
fn an_erasure_with_a_wrong_flag_or_range_is_refused() {
    let mut rig = BlockRig::default();
    assert_eq!(rig.erase(VIRTIO_BLK_T_DISCARD, 0, 8, 1), UNSUPPORTED);
    assert_eq!(rig.erase(VIRTIO_BLK_T_WRITE_ZEROES, 0, 8, 2), UNSUPPORTED);
    assert_eq!(rig.erase(VIRTIO_BLK_T_DISCARD, SECTORS - 8, 16, 0), IO_ERROR);
    assert!(rig.contents() == pattern(IMAGE_LEN));
}

#[test]
fn a_read_only_disk_refuses_every_change() {
    let mut rig = BlockRig::open(image_of(&pattern(IMAGE_LEN)), true, 8);
    assert_ne!(rig.block.features() & 1 << VIRTIO_BLK_F_RO, 0);
    assert_eq!(rig.run(VIRTIO_BLK_T_OUT, 0, &[rig.window.readable(&[1; 4096])]), IO_ERROR);
    assert_eq!(rig.erase(VIRTIO_BLK_T_DISCARD, 0, 8, 0), IO_ERROR);
    assert_eq!(rig.erase(VIRTIO_BLK_T_WRITE_ZEROES, 0, 8, 0), IO_ERROR);
    assert!(rig.contents() == pattern(IMAGE_LEN));
}

#[test]
fn only_readers_may_share_an_image() {
    for modes @ [first, second] in [[false, true], [true, false], [true, true]] {
        let file = image_of(&[0; 4096]);
        let _held = Image::open(file.path(), first).unwrap();
        assert_eq!(Image::open(file.path(), second).is_ok(), first && second, "{modes:?}");
    }
}

#[test]
fn stopping_a_queue_finishes_what_is_in_flight() {
    let mut rig = BlockRig::default();
    let data = rig.window.readable(&[1; 4096]);
    (0..64).for_each(|index| _ = rig.add(VIRTIO_BLK_T_OUT, 8 * index, &[data]));
    rig.block.work().unwrap();
    let ring = rig.block.stop(0).unwrap().unwrap();
    assert_eq!((ring.next_avail(), rig.driver.used_index()), (64, 64));
}
