//! The block backend, with a hostile driver.

use backends::DeviceModel;
use fake_driver::rigs::{BlockRig, FLUSH, OK, image_of, pattern};
use fake_driver::{Buffer, Driver, WRITE, block_header};

use crate::input::Input;
use crate::ring::{SIZE, add_chain, damage, new_driver, page, resume, work_until_idle};

const IMAGE_LEN: u32 = 16 << 10;
const READ: u32 = 0;
/// Read, write, flush, get the ID, discard and write zeroes.
const KINDS: [u32; 6] = [READ, 1, 4, 8, 11, 13];
const SECTORS: [u64; 7] = [0, 1, 8, 24, 31, 32, u64::MAX / 512];

pub fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let (original, is_read_only) = (pattern(IMAGE_LEN as usize), input.one_in(4));
    let mut rig = BlockRig::open(image_of(&original), is_read_only, SIZE);
    while !input.is_empty() {
        match input.below::<u8>(16) {
            0..8 => add_request(input, &mut rig.driver),
            8..11 => damage(input, &mut rig.driver),
            11 => resume(&mut rig.block, 0, &rig.driver, FLUSH, input.one_in(2)),
            _ => work_until_idle(&mut rig.block),
        }
    }
    rig.block.stop(0).unwrap();
    rig.driver = new_driver(&rig.window);
    resume(&mut rig.block, 0, &rig.driver, FLUSH, false);

    let (contents, data) = (rig.contents(), rig.window.writable(IMAGE_LEN));
    assert_eq!(contents.len(), original.len());
    assert!(!is_read_only || contents == original, "a read-only image has changed");
    assert_eq!(rig.run(READ, 0, &[data]), OK);
    assert!(rig.window.read(data) == contents, "a read after a reset gives wrong data");
}

fn add_request(input: &mut Input, driver: &mut Driver) {
    let (address, kind) = (page(input), input.mostly(&KINDS));
    let header = block_header(kind, input.mostly(&SECTORS));
    let erasure = [input.mostly(&SECTORS), input.mostly(&[0, 1, 8, 32, 1 << 32 | 8])];
    driver.window.write(address, &[header, erasure.map(u64::to_le_bytes).concat()].concat());
    let header = Buffer { address, len: input.pick(&[16, 16, 16, 32]), flags: 0 };
    let status = Buffer { address: page(input) + 4000, len: 1, flags: WRITE };
    let flags = input.pick(&[0, WRITE]);
    add_chain(input, driver, &[header], flags, &[status]);
}
