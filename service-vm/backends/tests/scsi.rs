//! The virtio-scsi disk. Bytes are spelt out from the standards, not taken from the device.

use std::os::unix::fs::FileExt;
use std::process::Command;

use backends::{DeviceModel, Image, Scsi, SectorSize};
use fake_driver::rigs::{IMAGE_LEN, image_of, pattern, ring, wait_until};
use fake_driver::{Buffer, Driver, WRITE, Window};
use tempfile::NamedTempFile;
use vhost::VhostBackend;
use vhost::vhost_user::message::VhostUserConfigFlags;
use vhost::vhost_user::{Frontend, VhostUserFrontend};

const DISK: [u8; 8] = [1, 0, 0x40, 0, 0, 0, 0, 0];
const OVERRUN: u8 = 1;
const BAD_TARGET: u8 = 3;
const FAILURE: u8 = 9;
const REJECTED: u8 = 11;
const READ_8_SECTORS: [u8; 10] = [0x28, 0, 0, 0, 0, 0, 0, 0, 8, 0];
const WRITE_8_SECTORS: [u8; 10] = [0x2a, 0, 0, 0, 0, 0, 0, 0, 8, 0];
const SYNCHRONIZE: [u8; 1] = [0x35];

#[derive(Debug, PartialEq)]
enum Answer {
    Good {
        residual: u32,
    },
    /// The key and the additional code.
    Sense(u8, u8),
    Transport(u8),
}

const GOOD: Answer = Answer::Good { residual: 0 };

struct Rig {
    scsi: Scsi,
    window: Window,
    control: Driver,
    requests: Driver,
    file: NamedTempFile,
}

impl Rig {
    fn new() -> Self {
        Self::open(image_of(&pattern(IMAGE_LEN)), false, |image| image)
    }

    fn open(file: NamedTempFile, read_only: bool, adjust: fn(Image) -> Image) -> Self {
        let mut scsi = Scsi::new(adjust(Image::open(file.path(), read_only).unwrap())).unwrap();
        let window = Window::default();
        let [control, _events, requests] = [0, 1, 2].map(|queue| {
            let driver = Driver::new(&window, 1024);
            scsi.start(queue, ring(&driver), 0).unwrap();
            driver
        });
        Self { scsi, window, control, requests, file }
    }

    fn header(&self, lun: [u8; 8], cdb: &[u8]) -> Buffer {
        let mut header = [&lun[..], &[0; 11], cdb].concat();
        header.resize(51, 0);
        self.window.readable(&header)
    }

    fn marked(&self, len: u32) -> Buffer {
        let buffer = self.window.writable(len);
        self.window.write(buffer.address, &vec![0xff; len as usize]);
        buffer
    }

    /// Returns the buffer for the response.
    fn add(&mut self, lun: [u8; 8], cdb: &[u8], data: &[Buffer]) -> Buffer {
        let response = self.marked(108);
        let mut chain = [&[self.header(lun, cdb), response], data].concat();
        chain.sort_by_key(|buffer| buffer.flags);
        self.requests.add(&[self.window.table(&chain)]);
        response
    }

    /// Waits for a command, and returns its used length.
    fn finish(&mut self) -> u32 {
        let mut used = None;
        wait_until(|| {
            self.scsi.work().unwrap();
            used = self.requests.take();
            used.is_some()
        });
        used.unwrap().len
    }

    fn answer(&self, response: Buffer) -> Answer {
        let bytes = self.window.read(response);
        let residual = u32::from_le_bytes(bytes[4..8].try_into().unwrap());
        match bytes[..] {
            [0, 0, 0, 0, _, _, _, _, 0, 0, 0, 0, ..] => Answer::Good { residual },
            [18, 0, 0, 0, _, _, _, _, 0, 0, 2, 0, 0x70, 0, key, ..] => {
                Answer::Sense(key, bytes[24])
            }
            _ => Answer::Transport(bytes[11]),
        }
    }

    fn run(&mut self, cdb: &[u8], data: &[Buffer]) -> Answer {
        let response = self.add(DISK, cdb, data);
        self.finish();
        self.answer(response)
    }

    /// The data of a command that succeeds.
    fn ask(&mut self, cdb: &[u8]) -> Vec<u8> {
        let data = self.marked(256 << 10);
        let response = self.add(DISK, cdb, &[data]);
        let len = self.finish() - 108;
        assert_eq!(self.answer(response), Answer::Good { residual: data.len - len });
        self.window.read(Buffer { len, ..data })
    }

    /// Sends a control request, works until it is answered, and returns what the device wrote.
    fn manage(&mut self, request: &[u8], room: u32) -> Vec<u8> {
        let response = self.marked(room);
        self.control.add(&[self.window.readable(request), response]);
        let mut used = None;
        wait_until(|| {
            self.scsi.work().unwrap();
            used = self.control.take();
            used.is_some()
        });
        self.window.read(Buffer { len: used.unwrap().len, ..response })
    }
}

fn task(function: u8, lun: [u8; 8]) -> Vec<u8> {
    [[0, 0, 0, 0, function, 0, 0, 0], lun, [0; 8]].concat()
}

fn cdb_16(opcode: u8, sector: u64, count: u32) -> Vec<u8> {
    [&[opcode, 0][..], &sector.to_be_bytes(), &count.to_be_bytes()].concat()
}

fn capacity_16(rig: &mut Rig) -> (u64, u32, u8) {
    let data = rig.ask(&[0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 32]);
    assert_eq!(data.len(), 32);
    let last = u64::from_be_bytes(data[..8].try_into().unwrap());
    (last, u32::from_be_bytes(data[8..12].try_into().unwrap()), data[13])
}

#[test]
fn the_host_has_three_queues_and_one_disk() {
    let scsi = Rig::new().scsi;
    assert_eq!(scsi.queue_count(), 3);
    assert_eq!(scsi.config(), [1, 126, 512, 32, 16, 96, 32, 0, 0].map(u32::to_le_bytes).concat());
}

#[test]
fn a_scan_finds_one_ready_disk() {
    let mut rig = Rig::new();
    assert_eq!(
        rig.ask(&[0x12, 0, 0, 0, 255]),
        b"\0\0\x05\x02\x1f\0\0\x02Trestle Disk            1   "
    );
    assert_eq!(
        rig.ask(&[0xa0, 0, 0, 0, 0, 0, 0, 0, 16, 0]),
        [[0, 0, 0, 8], [0; 4], [0; 4], [0; 4]].concat()
    );
    assert_eq!([rig.run(&[0], &[]), rig.run(&[0x1b, 0, 0, 0, 1], &[])], [GOOD; 2]);
    assert_eq!(rig.ask(&[0x03, 0, 0, 0, 252])[..8], [0x70, 0, 0, 0, 0, 0, 0, 10]);
    assert_eq!(rig.ask(&[0x25]), [0, 0, 7, 255, 0, 0, 2, 0]);
}

#[test]
fn each_listed_page_gives_its_length_first_and_then_itself() {
    let mut rig = Rig::new();
    let list = rig.ask(&[0x12, 1, 0, 0, 36]);
    assert_eq!(list[4..], [0, 0x80, 0x83, 0xb0, 0xb1, 0xb2]);
    for &code in &list[4..] {
        let len = rig.ask(&[0x12, 1, code, 1, 0]).len() - 4;
        assert_eq!(rig.ask(&[0x12, 1, code, 0, 4]), [0, code, 0, len.try_into().unwrap()]);
    }
}

#[test]
fn the_pages_give_the_serial_number_and_say_that_the_disk_does_not_rotate() {
    let mut rig =
        Rig::open(image_of(&[0; 4096]), false, |it| it.with_serial("data.img".parse().unwrap()));
    assert_eq!(rig.ask(&[0x12, 1, 0x80, 0, 255])[4..], *b"data.img");
    assert_eq!(rig.ask(&[0x12, 1, 0x83, 0, 255])[4..], *b"\x02\x01\0\x10Trestle data.img");
    assert_eq!(rig.ask(&[0x12, 1, 0xb0, 0, 255])[8..12], 512u32.to_be_bytes());
    assert_eq!(rig.ask(&[0x12, 1, 0xb1, 0, 255])[4..6], [0, 1]);
}

#[test]
fn mode_sense_reports_a_write_cache_that_cannot_be_changed() {
    let mut rig = Rig::new();
    assert_eq!(rig.ask(&[0x1a, 0, 0x3f, 0, 4]), [23, 0, 0x10, 0]);
    assert_eq!(rig.ask(&[0x1a, 0, 8, 0, 24])[4..7], [8, 18, 4]);
    assert_eq!(rig.ask(&[0x1a, 0, 0x48, 0, 24])[4..7], [8, 18, 0]);
    let long = rig.ask(&[0x5a, 0, 8, 0, 0, 0, 0, 1, 0]);
    assert_eq!((long.len(), &long[..11]), (28, &[0, 26, 0, 0x10, 0, 0, 0, 0, 8, 18, 4][..]));
}

#[test]
fn a_read_only_disk_says_so_and_refuses_writes() {
    let mut rig = Rig::open(image_of(&pattern(IMAGE_LEN)), true, |image| image);
    assert_eq!(rig.ask(&[0x1a, 0, 0x3f, 0, 4])[2], 0x90);
    assert_eq!(
        rig.run(&WRITE_8_SECTORS, &[rig.window.readable(&[1; 4096])]),
        Answer::Sense(7, 0x27)
    );
    assert_eq!(rig.ask(&READ_8_SECTORS), pattern(4096));
}

#[test]
fn every_length_of_command_reads_and_writes_the_same_sectors() {
    let commands: [&[u8]; 4] = [
        &[0x08, 0, 1, 2, 3],
        &[0x28, 0, 0, 0, 1, 2, 0, 0, 3],
        &[0xa8, 0, 0, 0, 1, 2, 0, 0, 0, 3],
        &cdb_16(0x88, 258, 3),
    ];
    for read in commands {
        let (mut rig, write) = (Rig::new(), [&[read[0] + 2], &read[1..]].concat());
        let mut expected = pattern(IMAGE_LEN);
        assert_eq!(rig.ask(read), expected[258 * 512..261 * 512]);
        assert_eq!(rig.run(&write, &[rig.window.readable(&[7; 1536])]), GOOD);
        expected[258 * 512..261 * 512].fill(7);
        assert!(std::fs::read(&rig.file).unwrap() == expected);
    }
}

#[test]
fn a_count_of_zero_means_256_sectors_only_in_the_shortest_command() {
    let mut rig = Rig::new();
    assert_eq!([rig.ask(&[0x08]).len(), rig.ask(&[0x28]).len()], [256 * 512, 0]);
}

#[test]
fn forced_unit_access_and_synchronize_cache_reach_the_media() {
    let mut rig = Rig::new();
    let data = [rig.window.readable(&[1; 4096])];
    for (flags, durable_writes) in [(0, 0), (8, 1)] {
        assert_eq!(rig.run(&[0x2a, flags, 0, 0, 0, 0, 0, 0, 8], &data), GOOD);
        assert_eq!(rig.scsi.counters().durable_writes, durable_writes);
    }
    assert_eq!([rig.run(&SYNCHRONIZE, &[]), rig.run(&[0x91], &[])], [GOOD; 2]);
    assert_eq!(rig.scsi.counters().flushes, 2);
}

/// Each descriptor is a first sector and a count.
fn unmap(rig: &mut Rig, descriptors: &[(u64, u32)]) -> Answer {
    let len = u8::try_from(16 * descriptors.len()).unwrap();
    let mut list = vec![0, len + 6, 0, len, 0, 0, 0, 0];
    for (first, count) in descriptors {
        list.extend([&first.to_be_bytes()[..], &count.to_be_bytes(), &[0; 4]].concat());
    }
    rig.run(&[0x42, 0, 0, 0, 0, 0, 0, 0, len + 8], &[rig.window.readable(&list)])
}

#[test]
fn only_a_writable_disk_offers_and_takes_unmap() {
    for (read_only, offers, answer) in [(false, 1, GOOD), (true, 0, Answer::Sense(7, 0x27))] {
        let mut rig = Rig::open(image_of(&pattern(IMAGE_LEN)), read_only, |image| image);
        assert_eq!(rig.ask(&[0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 32])[14], offers * 0xc0);
        assert_eq!(
            rig.ask(&[0x12, 1, 0xb0, 0, 255])[20..28],
            [0, offers * 8, 0, 0, 0, 0, 0, offers]
        );
        assert_eq!(rig.ask(&[0x12, 1, 0xb2, 0, 255])[5], offers * 0x84);
        assert_eq!(unmap(&mut rig, &[(3, 20)]), answer);
        let mut expected = pattern(IMAGE_LEN);
        expected[3 * 512..][..usize::from(offers) * 20 * 512].fill(0);
        assert!(std::fs::read(&rig.file).unwrap() == expected);
    }
}

#[test]
fn an_unmap_beyond_the_limits_changes_nothing() {
    let file = image_of(&pattern(IMAGE_LEN));
    file.as_file().set_len(1 << 30).unwrap();
    let mut rig = Rig::open(file, false, |image| image);
    assert_eq!([unmap(&mut rig, &[]), rig.run(&[0x42], &[])], [GOOD; 2]);
    assert_eq!(unmap(&mut rig, &[(0, 8), (8, 8)]), Answer::Sense(5, 0x26));
    assert_eq!(unmap(&mut rig, &[(0, (1 << 19) + 1)]), Answer::Sense(5, 0x26));
    assert_eq!(unmap(&mut rig, &[(1 << 21, 1)]), Answer::Sense(5, 0x21));
    assert_eq!(rig.ask(&READ_8_SECTORS), pattern(4096));
}

#[test]
fn a_disk_of_3_tib_is_served_to_its_end() {
    const SECTORS: u64 = 3 << 31;
    let file = image_of(&[]);
    file.as_file().set_len(SECTORS * 512).unwrap();
    let mut rig = Rig::open(file, false, |image| image);
    assert_eq!(rig.ask(&[0x25])[..4], [0xff; 4]);
    assert_eq!(capacity_16(&mut rig).0, SECTORS - 1);
    assert_eq!(rig.run(&cdb_16(0x8a, SECTORS - 1, 1), &[rig.window.readable(&[7; 512])]), GOOD);
    assert_eq!(rig.ask(&cdb_16(0x88, SECTORS - 2, 2)), [[0; 512], [7; 512]].concat());
    let mut last = [0; 512];
    rig.file.as_file().read_exact_at(&mut last, (SECTORS - 1) * 512).unwrap();
    assert_eq!(last, [7; 512]);
}

#[test]
fn the_capacity_gives_the_sector_and_the_physical_block() {
    let file = || image_of(&pattern(IMAGE_LEN));
    let mut rig = Rig::open(file(), false, |it| it.with_media_block_size(SectorSize::Bytes4096));
    assert_eq!(capacity_16(&mut rig), (2047, 512, 3));
    let mut rig = Rig::open(file(), false, |it| it.with_sector_size(SectorSize::Bytes4096));
    assert_eq!(capacity_16(&mut rig), (255, 4096, 0));
    assert_eq!(rig.ask(&cdb_16(0x88, 1, 1)), pattern(8192)[4096..]);
}

#[test]
fn an_empty_image_is_refused() {
    assert!(Scsi::new(Image::open(image_of(&[]).path(), false).unwrap()).is_err());
}

#[test]
fn a_wrong_command_gets_the_sense_that_names_its_fault() {
    let mut rig = Rig::new();
    let cases: [(&[u8], u8); 11] = [
        (&[0xa3, 0x0c], 0x20),
        (&[0x41], 0x20),
        (&cdb_16(0x88, 2047, 2), 0x21),
        (&cdb_16(0x88, 1 << 55, 1), 0x21),
        (&cdb_16(0x91, !0, !0), 0x21),
        (&[0x12, 0, 0x80, 0, 255], 0x24),
        (&[0x12, 1, 0xb3, 0, 255], 0x24),
        (&[0x1a, 8, 0x0a, 5, 255], 0x24),
        (&[0x9e, 0x12], 0x24),
        (&[0x28, 0x20], 0x24),
        (&[0x1a, 0, 0xc8, 0, 255], 0x39),
    ];
    for (cdb, code) in cases {
        let response = rig.add(DISK, cdb, &[rig.window.writable(1024)]);
        assert_eq!((rig.finish(), rig.answer(response)), (108, Answer::Sense(5, code)), "{cdb:x?}");
        assert_eq!(rig.window.read(response)[4..8], 1024u32.to_le_bytes());
    }
}

#[test]
fn a_failed_read_is_a_medium_error() {
    let mut rig = Rig::new();
    rig.file.as_file().set_len(0).unwrap();
    assert_eq!(rig.run(&READ_8_SECTORS, &[rig.window.writable(4096)]), Answer::Sense(3, 0x11));
}

#[test]
fn no_other_target_or_unit_exists() {
    let mut rig = Rig::new();
    for byte in 0..8 {
        let mut lun = DISK;
        lun[byte] ^= 1;
        let response = rig.add(lun, &[0], &[]);
        rig.finish();
        assert_eq!(rig.answer(response), Answer::Transport(BAD_TARGET));
    }
}

#[test]
fn a_write_takes_no_more_data_than_its_command_says() {
    let mut rig = Rig::new();
    let answer = rig.run(&WRITE_8_SECTORS, &[rig.window.readable(&[7; 5000])]);
    assert_eq!(answer, Answer::Good { residual: 904 });
    assert!(std::fs::read(&rig.file).unwrap()[4096..] == pattern(IMAGE_LEN)[4096..]);
}

#[test]
fn buffers_that_do_not_suit_the_command_move_no_data() {
    let mut rig = Rig::new();
    let (source, target) = (rig.window.readable(&[7; 4096]), rig.marked(4096));
    let cases: [(&[u8], &[Buffer], u8); 6] = [
        (&READ_8_SECTORS, &[target.split_at(4095)[0]], OVERRUN),
        (&WRITE_8_SECTORS, &[source.split_at(4095)[0]], OVERRUN),
        (&READ_8_SECTORS, &[source], OVERRUN),
        (&WRITE_8_SECTORS, &[target], OVERRUN),
        (&[0x12, 0, 0, 0, 36], &[target.split_at(35)[0]], OVERRUN),
        (&WRITE_8_SECTORS, &[source, target], FAILURE),
    ];
    for (cdb, data, code) in cases {
        assert_eq!(rig.run(cdb, data), Answer::Transport(code));
    }
    assert!(rig.window.read(source) == [7; 4096] && rig.window.read(target) == [0xff; 4096]);
    assert!(std::fs::read(&rig.file).unwrap() == pattern(IMAGE_LEN));
}

#[test]
fn descriptor_boundaries_mean_nothing() {
    let mut rig = Rig::new();
    let ([lun, rest], reply) = (rig.header(DISK, &READ_8_SECTORS).split_at(3), rig.marked(4204));
    rig.requests.add(&[lun, rest, reply]);
    assert_eq!((rig.finish(), rig.answer(reply)), (4204, GOOD));
    assert_eq!(rig.window.read(reply)[108..], pattern(4096));
}

#[test]
fn a_malformed_chain_fails_and_writes_nothing_to_the_disk_and_does_not_hold_up_the_next() {
    let mut rig = Rig::new();
    let (header, data) = (rig.header(DISK, &WRITE_8_SECTORS), rig.window.readable(&[7; 4096]));
    let response = rig.marked(108);
    let looping = rig.window.table(&[header, data, response]);
    rig.window.describe(looping.address, 2, response, Some(2));
    let outside = Buffer { address: Window::END - 1, ..data };
    let cases: [(&[Buffer], u32); 7] = [
        (&[looping], 108),
        (&[header, response, data], 108),
        (&[header, outside, response], 108),
        (&[header, response, Buffer { flags: WRITE, ..outside }], 108),
        (&[header, data, response.split_at(12)[0]], 12),
        (&[header.split_at(50)[0], response], 108),
        (&[response], 108),
    ];
    for (chain, len) in cases {
        // Linux clears the response, which then reads as success.
        rig.window.write(response.address, &[0; 108]);
        rig.requests.add(chain);
        assert_eq!(rig.finish(), len, "{chain:?}");
        assert_eq!(rig.answer(response), Answer::Transport(FAILURE));
    }
    assert_eq!(rig.ask(&READ_8_SECTORS), pattern(4096));
}

#[test]
fn a_command_with_no_place_for_its_failure_is_never_completed() {
    let mut rig = Rig::new();
    let (header, data) = (rig.header(DISK, &WRITE_8_SECTORS), rig.window.readable(&[7; 4096]));
    let response = rig.marked(108);
    let looping = rig.window.table(&[header, data, response]);
    rig.window.describe(looping.address, 1, data, Some(1));
    let chains: [&[Buffer]; 4] = [
        &[looping],
        &[header, data],
        &[header, data, response.split_at(11)[0]],
        &[header, data, Buffer { address: Window::END - 1, ..response }],
    ];
    for chain in chains {
        let earlier = rig.add(DISK, &SYNCHRONIZE, &[]);
        rig.requests.add(chain);
        rig.add(DISK, &[0], &[]);
        assert_eq!((rig.finish(), rig.answer(earlier)), (108, GOOD));
        let stopped = rig.scsi.stop(2).unwrap().unwrap();
        assert_eq!((stopped.next_avail(), rig.requests.used_index()), (1, 1), "{chain:?}");
        rig.requests = Driver::new(&rig.window, 8);
        rig.scsi.start(2, ring(&rig.requests), 0).unwrap();
    }
    assert_eq!(rig.ask(&READ_8_SECTORS), pattern(4096));
}

#[test]
fn a_control_request_in_a_malformed_chain_fails_or_is_never_completed() {
    let mut rig = Rig::new();
    let outside = Buffer { address: Window::END, len: 24, flags: 0 };
    let response = rig.window.writable(1);
    rig.control.add(&[outside, response]);
    rig.control.add(&[outside]);
    (0..3).for_each(|_| _ = rig.scsi.work().unwrap());
    assert_eq!((rig.control.used_index(), rig.window.read(response)), (1, vec![FAILURE]));
}

#[test]
fn a_successor_resumes_from_the_used_index_in_ring_order() {
    let mut rig = Rig::new();
    (0..600).for_each(|index| {
        _ = rig.add(DISK, if index % 50 == 0 { &SYNCHRONIZE } else { &[0] }, &[])
    });
    rig.scsi.work().unwrap();
    drop(rig.scsi);
    assert!(rig.requests.used_index() < 600);
    let mut successor = Scsi::new(Image::open(rig.file.path(), false).unwrap()).unwrap();
    successor.start(2, ring(&rig.requests), 0).unwrap();
    wait_until(|| successor.work().is_ok() && rig.requests.used_index() == 600);
    assert!(rig.requests.take_all().iter().map(|used| used.head).eq(0..600));
}

#[test]
fn an_abort_is_answered_after_every_earlier_command_even_those_still_in_the_ring() {
    let mut rig = Rig::new();
    (0..600).for_each(|index| {
        _ = rig.add(DISK, if index % 50 == 0 { &SYNCHRONIZE } else { &[0] }, &[])
    });
    assert_eq!(rig.manage(&task(0, DISK), 1), [0]);
    assert_eq!(rig.requests.used_index(), 600);
}

#[test]
fn later_commands_cannot_put_off_an_abort_for_ever() {
    let mut rig = Rig::new();
    let command = rig.window.table(&[rig.header(DISK, &[0]), rig.marked(108)]);
    rig.control.add(&[rig.window.readable(&task(0, DISK)), rig.marked(1)]);
    for _ in 0..4 {
        assert_eq!(rig.control.used_index(), 0);
        (0..256).for_each(|_| _ = rig.requests.add(&[command]));
        rig.scsi.work().unwrap();
    }
    assert_eq!(rig.control.used_index(), 1);
}

#[test]
fn each_control_request_gets_the_response_of_its_kind() {
    let mut rig = Rig::new();
    assert_eq!(rig.manage(&task(5, DISK), 1), [0]);
    assert_eq!(rig.manage(&task(8, DISK), 1), [REJECTED]);
    assert_eq!(rig.manage(&task(5, [1; 8]), 1), [BAD_TARGET]);
    let query = [&[1, 0, 0, 0][..], &DISK, &[0xff; 4]].concat();
    assert_eq!(rig.manage(&query, 5), [0; 5]);
    for (malformed, room) in [(&query[..], 4), (&task(0, DISK)[..23], 1), (&[9; 24], 1)] {
        assert_eq!(rig.manage(malformed, room), vec![FAILURE; room as usize]);
    }
}

#[test]
fn the_program_offers_scsi_on_its_socket_and_ignores_config_writes() {
    let (file, folder) = (image_of(&[0; 4096]), tempfile::tempdir().unwrap());
    let socket = folder.path().join("socket");
    let mut command = Command::new(env!("CARGO_BIN_EXE_trestle-block"));
    command.args(["--scsi", "--sector-size", "4096", "--polled", "--image"]).arg(file.path());
    let mut child = command.arg("--socket").arg(&socket).spawn().unwrap();
    wait_until(|| socket.exists());

    let mut front = Frontend::connect(&socket, 3).unwrap();
    front.get_features().unwrap();
    let protocol = front.get_protocol_features().unwrap();
    front.set_protocol_features(protocol).unwrap();
    assert_eq!(front.get_queue_num().unwrap(), 3);
    let flags = VhostUserConfigFlags::empty();
    front.set_config(20, flags, &[1, 0, 0, 0]).unwrap();
    assert_eq!(front.get_config(20, 4, flags, &[0; 4]).unwrap().1, [96, 0, 0, 0]);
    drop(front);
    assert!(child.wait().unwrap().success());
}

#[test]
fn every_opcode_with_extreme_fields_is_answered_within_its_buffer() {
    let mut rig = Rig::open(image_of(&pattern(IMAGE_LEN)), true, |image| image);
    let (header, response) = (rig.header(DISK, &[]), rig.marked(108));
    let [data, beyond] = rig.marked(1024).split_at(512);
    for opcode in 0..=255 {
        for fill in [0, 1, 0x10, 0x3f, 0x80, 0xff] {
            rig.window.write(header.address + 19, &[&[opcode][..], &[fill; 31]].concat());
            rig.requests.add(&[header, response, data]);
            assert!((108..=620).contains(&rig.finish()), "{opcode:x} {fill:x}");
        }
    }
    assert_eq!(rig.window.read(beyond), [0xff; 512]);
}
