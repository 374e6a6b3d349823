//! A driver that puts anything in its ring.

use backends::{DeviceModel, Progress};
use fake_driver::rigs::ring;
use fake_driver::{Buffer, Driver, INDIRECT, WRITE, Window};

use crate::input::Input;

pub const SIZE: u16 = 8;
const PAGE: u64 = 4096;

/// The first pages hold the rings, which the device is thus also made to overwrite.
pub fn page(input: &mut Input) -> u64 {
    Window::BASE + PAGE * input.below::<u64>(12)
}

/// For a header that should leave the rings whole. Three queues have nine of the pages.
pub fn past_the_rings(input: &mut Input) -> u64 {
    page(input) + PAGE / 2
}

fn buffer(input: &mut Input, flags: u16) -> Buffer {
    let address = match input.below::<u8>(16) {
        0..12 => page(input),
        12 | 13 => page(input) + input.below::<u64>(255),
        14 => Window::END - 4 * input.below::<u64>(255),
        _ => input.any(),
    };
    let len = match input.below::<u8>(16) {
        0..12 => input.pick(&[0, 1, 12, 16, 32, 512, 513, 4096]),
        12..15 => input.any::<u16>().into(),
        _ => input.any(),
    };
    Buffer { address, len, flags }
}

/// A chain whose links are sound, of buffers that need not be.
pub fn add_chain(
    input: &mut Input,
    driver: &mut Driver,
    head: &[Buffer],
    flags: u16,
    tail: &[Buffer],
) {
    let middle: Vec<_> = (0..input.below::<u8>(4)).map(|_| buffer(input, flags)).collect();
    driver.add(&[head, &middle, tail].concat());
}

pub fn damage(input: &mut Input, driver: &mut Driver) {
    match input.below::<u8>(16) {
        0..10 => {
            let table = if input.one_in(3) { page(input) } else { driver.descriptors };
            let flags = input.mostly(&[0, 0, WRITE, WRITE, INDIRECT]);
            let next = input.one_in(2).then(|| input.below(9));
            driver.window.describe(table, input.below(8), buffer(input, flags), next);
        }
        10..14 => driver.offer(input.mostly(&[0, 1, 2, 3, 4, 5, 6, 7])),
        14 => driver.want_call(input.one_in(2)),
        _ => driver.set_available_index(input.any()),
    }
}

/// A driver that has reset its queue. The pages that it gets may have been written already.
pub fn new_driver(window: &Window) -> Driver {
    let driver = Driver::new(window, SIZE);
    [driver.available, driver.used].iter().for_each(|&part| window.write(part, &[0; 128]));
    driver
}

/// What a successor does after a crash.
pub fn resume(
    device: &mut impl DeviceModel,
    queue: usize,
    driver: &Driver,
    features: u64,
    is_polled: bool,
) {
    device.stop(queue).unwrap();
    device.start(queue, ring(driver).polled(is_polled), features).unwrap();
}

/// Gives each queue a new driver, which accepts no features.
pub fn reset<const QUEUES: usize>(
    device: &mut impl DeviceModel,
    window: &Window,
) -> [Driver; QUEUES] {
    // All stop first, as what is in flight may still write where the new rings will be.
    (0..QUEUES).for_each(|queue| _ = device.stop(queue).unwrap());
    std::array::from_fn(|queue| {
        let driver = new_driver(window);
        device.start(queue, ring(&driver), 0).unwrap();
        driver
    })
}

/// No guest can make a device fail, or keep it busy for ever.
pub fn work_until_idle(device: &mut impl DeviceModel) {
    assert!((0..1000).any(|_| device.work().unwrap() == Progress::Idle), "the device spins");
}
