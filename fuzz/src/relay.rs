//! The relay, between a hostile driver and a backend that completes in any order.

use std::time::Duration;

use backends::relay::{Traffic, refuse};
use fake_driver::relay_rig::RelayRig;
use fake_driver::rigs::ring;
use fake_driver::{Driver, Used, WRITE, Window};
use service_manifest::Limits;

use crate::input::Input;
use crate::ring::{SIZE, add_chain, damage, new_driver};

const BYTES_PER_SECOND: u64 = 10_000;
/// The most of a request that is not counted.
const OVERHEAD: u64 = 17;

pub fn run(bytes: &[u8]) {
    use Traffic::*;
    let (input, window) = (&mut Input(bytes), Window::default());
    let traffic = input.pick(&[Other, DiskRequests, SentPackets, ReceivedPackets, MergedPackets]);
    let bytes_per_second = input.pick(&[0, BYTES_PER_SECOND]).try_into().ok();
    let limits = Limits { bytes_per_second, ..Limits::default() };
    let is_prepaid =
        bytes_per_second.is_some() && !matches!(traffic, ReceivedPackets | MergedPackets);
    let mut driver = Driver::new(&window, SIZE);
    driver.event_idx = input.one_in(2);
    let mut rig = RelayRig::new(driver, traffic, limits, input.one_in(2));
    let (began, mut held, mut served) = (rig.now, Vec::new(), 0);
    while !input.is_empty() {
        match input.below::<u8>(16) {
            0..4 => {
                let flags = input.pick(&[0, WRITE]);
                add_chain(input, &mut rig.driver, &[], flags, &[])
            }
            4..6 => damage(input, &mut rig.driver),
            6..10 => rig.wait(Duration::from_millis(input.pick(&[0, 1, 100, 10_000]))),
            10..12 => {
                let Some((head, buffers)) = rig.take() else { continue };
                let in_window = |address: u64| (Window::BASE..=Window::END).contains(&address);
                assert!(
                    buffers.iter().all(
                        |it| in_window(it.address) && in_window(it.address + u64::from(it.len))
                    )
                );
                assert!(buffers.is_sorted_by_key(|it| it.flags) && !held.contains(&head));
                served += buffers
                    .iter()
                    .map(|it| u64::from(it.len))
                    .sum::<u64>()
                    .saturating_sub(OVERHEAD);
                let allowed = (rig.now - began).as_millis() * u128::from(BYTES_PER_SECOND) / 1000;
                assert!(!is_prepaid || u128::from(served) <= allowed, "the limit is passed");
                held.push(head);
            }
            12..14 if !held.is_empty() => {
                let head = held.swap_remove(input.below::<usize>(255) % held.len());
                rig.complete(head, input.mostly(&[0, 1, 1526]));
            }
            14 => {
                held.clear();
                rig.restart();
            }
            _ => {
                _ = refuse(
                    &mut ring(&rig.driver),
                    input.pick(&[Traffic::DiskRequests, Traffic::ScsiCommands]),
                )
            }
        }
    }
    check_works_after_reset(rig, &window);
}

fn check_works_after_reset(mut rig: RelayRig, window: &Window) {
    rig.restart();
    (rig.driver, rig.limits, rig.traffic) = (new_driver(window), Limits::default(), Traffic::Other);
    rig.restart();
    let buffers = [window.readable(b"ask"), window.writable(5)];
    let head = rig.driver.add(&buffers);
    // Longer than any debt.
    rig.wait(Duration::from_secs(1 << 30));
    let (private_head, seen) = rig.take().unwrap();
    rig.complete(private_head, 5);
    rig.wait(Duration::ZERO);
    assert_eq!((seen, rig.driver.take_all()), (buffers.into(), vec![Used { head, len: 5 }]));
}
