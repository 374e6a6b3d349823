//! What an event device says about itself, as the answers that config space gives.

#![expect(unsafe_code, reason = "evdev's requests carry their length, which no wrapper takes")]

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

pub const MAX_ANSWER_LEN: usize = 128;

const SELECT_NAME: u8 = 0x01;
const SELECT_SERIAL: u8 = 0x02;
const SELECT_IDS: u8 = 0x03;
const SELECT_PROPERTIES: u8 = 0x10;
const SELECT_CODES: u8 = 0x11;
const SELECT_AXIS: u8 = 0x12;

const EVIOCGID: u8 = 0x02;
const EVIOCGNAME: u8 = 0x06;
const EVIOCGUNIQ: u8 = 0x08;
const EVIOCGPROP: u8 = 0x09;
const EVIOCGBIT: u8 = 0x20;
const EVIOCGABS: u8 = 0x40;
const AXIS_COUNT: u8 = 0x40;

const EV_KEY: u8 = 1;
const EV_REL: u8 = 2;
const EV_ABS: u8 = 3;
const EV_MSC: u8 = 4;
const EV_SW: u8 = 5;
/// Not LEDs, sounds or forces, as the source is only read. Not repeats, as the source sends them.
pub const EVENT_TYPES: [u8; 5] = [EV_KEY, EV_REL, EV_ABS, EV_MSC, EV_SW];

/// The answer for each `select` and `subsel`.
pub type Description = BTreeMap<[u8; 2], Vec<u8>>;

pub fn describe(device: &File) -> io::Result<Description> {
    // Without the zeros at its end, a bitmap with no bits is empty, which means "not supported".
    let trimmed = |request| {
        let mut bytes = query(device, request, MAX_ANSWER_LEN)?;
        bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        io::Result::Ok(bytes)
    };
    let mut answers = Description::from([
        ([SELECT_IDS, 0], query(device, EVIOCGID, size_of::<libc::input_id>())?),
        ([SELECT_PROPERTIES, 0], trimmed(EVIOCGPROP)?),
        // A device need not have these.
        ([SELECT_NAME, 0], trimmed(EVIOCGNAME).unwrap_or_default()),
        ([SELECT_SERIAL, 0], trimmed(EVIOCGUNIQ).unwrap_or_default()),
    ]);
    for kind in EVENT_TYPES {
        answers.insert([SELECT_CODES, kind], trimmed(EVIOCGBIT + kind)?);
    }
    let axes = trimmed(EVIOCGBIT + EV_ABS)?;
    for axis in 0..AXIS_COUNT {
        if axes.get(usize::from(axis / 8)).is_some_and(|byte| byte >> (axis % 8) & 1 == 1) {
            let mut range = query(device, EVIOCGABS + axis, size_of::<libc::input_absinfo>())?;
            // Virtio has the same fields, but for the first, which is the current value.
            answers.insert([SELECT_AXIS, axis], range.split_off(size_of::<i32>()));
        }
    }
    Ok(answers)
}

fn query(device: &File, number: u8, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0_u8; len];
    let request = nix::request_code_read!(b'E', number, len);
    // SAFETY: the kernel writes no more than the length in the request, which `bytes` has.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request, bytes.as_mut_ptr()) })?;
    Ok(bytes)
}
