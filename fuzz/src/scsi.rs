//! The SCSI backend, with a hostile driver.

use std::fs;

use backends::{Image, Scsi};
use fake_driver::rigs::{image_of, pattern, wait_until};
use fake_driver::{Buffer, Driver, WRITE, Window};

use crate::input::Input;
use crate::ring::{add_chain, damage, page, past_the_rings, reset, resume, work_until_idle};

const CONTROL: usize = 0;
const REQUESTS: usize = 2;
const SECTORS: u8 = 32;
const IMAGE_LEN: u32 = SECTORS as u32 * 512;
const DISK: [u8; 8] = [1, 0, 0x40, 0, 0, 0, 0, 0];
const HEADER_LEN: u32 = 51;
const RESPONSE_LEN: u32 = 108;
/// The command's status, and virtio's response code. Both are zero for success.
const OUTCOME: std::ops::Range<usize> = 10..12;
const READ_10: u8 = 0x28;
const WRITE_10: u8 = 0x2a;
/// All that the disk knows.
const OPCODES: [u8; 19] = [
    0x00, 0x03, 0x08, 0x0a, 0x12, 0x1a, 0x1b, 0x25, 0x28, 0x2a, 0x35, 0x5a, 0x88, 0x8a, 0x91, 0x9e,
    0xa0, 0xa8, 0xaa,
];
/// Small numbers, flags, and the codes of pages.
const FIELDS: [u8; 12] = [1, 2, 8, 0x10, 31, 32, 0x3f, 0x80, 0x83, 0xb0, 0xb1, 0xff];

pub fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let (original, is_read_only) = (pattern(IMAGE_LEN as usize), input.one_in(4));
    let (file, window) = (image_of(&original), Window::default());
    let mut scsi = Scsi::new(Image::open(file.path(), is_read_only).unwrap()).unwrap();
    let mut drivers = reset::<3>(&mut scsi, &window);
    while !input.is_empty() {
        let queue = input.pick(&[CONTROL, REQUESTS, REQUESTS]);
        match input.below::<u8>(12) {
            0..7 => add_command(input, &mut drivers[REQUESTS]),
            7 | 8 => add_control_request(input, &mut drivers[CONTROL]),
            9 | 10 => damage(input, &mut drivers[queue]),
            _ => resume(&mut scsi, queue, &drivers[queue], 0, input.one_in(2)),
        }
        // A ring is so small that later chains would overwrite most of those that wait.
        if !input.one_in(4) {
            work_until_idle(&mut scsi);
        }
    }
    let [_, _, mut requests] = reset(&mut scsi, &window);

    let contents = fs::read(&file).unwrap();
    assert_eq!(contents.len(), original.len());
    assert!(!is_read_only || contents == original, "a read-only image has changed");
    let read_all = window.readable(&header(DISK, &[READ_10, 0, 0, 0, 0, 0, 0, 0, SECTORS]));
    let [response, data] = [RESPONSE_LEN, IMAGE_LEN].map(|len| window.writable(len));
    window.write(response.address, &[0xff; RESPONSE_LEN as usize]);
    requests.add(&[read_all, response, data]);
    wait_until(|| {
        work_until_idle(&mut scsi);
        requests.take().is_some()
    });
    assert_eq!(window.read(response)[OUTCOME], [0, 0]);
    assert!(window.read(data) == contents, "a read after a reset gives wrong data");
}

fn header(lun: [u8; 8], cdb: &[u8]) -> Vec<u8> {
    let tag_and_attributes = [0; 11];
    let mut header = [&lun[..], &tag_and_attributes, cdb].concat();
    header.resize(HEADER_LEN as usize, 0);
    header
}

fn add_command(input: &mut Input, driver: &mut Driver) {
    let mut cdb = [0; 16];
    cdb[0] = input.mostly(&OPCODES);
    if input.one_in(2) {
        (cdb[0], cdb[5], cdb[8]) =
            (input.pick(&[READ_10, WRITE_10]), input.below(34), input.below(9));
    }
    // Mostly zeroes, or hardly any sector would lie on the disk.
    for _ in 0..input.pick(&[0, 0, 1, 2, 3]) {
        cdb[1 + input.below::<usize>(13)] = input.mostly(&FIELDS);
    }
    let address = past_the_rings(input);
    driver.window.write(address, &header(input.mostly(&[DISK]), &cdb));
    let header = Buffer { address, len: HEADER_LEN - u32::from(input.one_in(16)), flags: 0 };
    let len = if input.one_in(16) { input.below(128) } else { RESPONSE_LEN };
    let response = Buffer { address: page(input) + 3000, len, flags: WRITE };
    let data = Buffer { address: Window::END - 8192 + input.pick(&[0, 0, 1]), len: 4096, flags: 0 };
    match input.below::<u8>(8) {
        0..3 => _ = driver.add(&[header, response, Buffer { flags: WRITE, ..data }]),
        3..6 => _ = driver.add(&[header, data, response]),
        6 => add_chain(input, driver, &[header, response], WRITE, &[]),
        _ => add_chain(input, driver, &[header], 0, &[response]),
    }
}

fn add_control_request(input: &mut Input, driver: &mut Driver) {
    let (kind, lun) = (input.mostly(&[0u32, 0, 1, 2]), input.mostly(&[DISK]));
    // Only a task has a function, which comes before its unit.
    let function: &[u8] = if kind == 0 { &[input.below(10), 0, 0, 0] } else { &[] };
    let address = past_the_rings(input);
    driver.window.write(address, &[&kind.to_le_bytes(), function, &lun].concat());
    let request = Buffer { address, len: input.pick(&[24, 24, 16, 4]), flags: 0 };
    add_chain(input, driver, &[request], WRITE, &[]);
}
