use std::time::Duration;

use backends::relay::{Traffic, refuse};
use fake_driver::relay_rig::RelayRig;
use fake_driver::rigs::{OK, block_request, ring};
use fake_driver::{Buffer, Driver, Used, WRITE, Window};
use service_manifest::Limits;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID};

const MILLISECOND: Duration = Duration::from_millis(1);
const IO_ERROR: u8 = 1;

fn rig(
    size: u16,
    traffic: Traffic,
    bytes_per_second: u64,
    uses_tables: bool,
) -> (RelayRig, Window) {
    let limits = Limits { bytes_per_second: bytes_per_second.try_into().ok(), ..Limits::default() };
    let window = Window::default();
    (RelayRig::new(Driver::new(&window, size), traffic, limits, uses_tables), window)
}

#[test]
fn requests_complete_in_the_guests_order_whatever_the_backends() {
    let (mut rig, window) = rig(8, Traffic::Other, 0, false);
    let heads = [1, 2].map(|len| rig.driver.add(&[window.readable(b"ask"), window.writable(len)]));
    rig.wait(MILLISECOND);
    let [(first, _), (second, _)] = [(); 2].map(|()| rig.take().unwrap());
    rig.complete(second, 2);
    rig.wait(MILLISECOND);
    assert_eq!(rig.driver.take_all(), []);
    rig.complete(first, 1);
    rig.wait(MILLISECOND);
    assert_eq!(
        rig.driver.take_all(),
        [Used { head: heads[0], len: 1 }, Used { head: heads[1], len: 2 }]
    );
}

#[test]
fn long_requests_arrive_whole_and_in_order_as_the_private_tables_wrap() {
    for (size, segments, uses_tables) in [(16, 1000, true), (16, 7, false)] {
        let (mut rig, window) = rig(size, Traffic::Other, 0, uses_tables);
        let byte = |index| Buffer { address: Window::END - 1 - index, len: 1, flags: WRITE };
        let requests: Vec<Vec<_>> =
            (0..16).map(|n| (n..n + segments).map(byte).collect()).collect();
        requests.iter().for_each(|buffers| _ = rig.driver.add(&[window.table(buffers)]));
        for request in &requests {
            rig.wait(MILLISECOND);
            let (head, buffers) = rig.take().unwrap();
            assert_eq!(&buffers, request);
            rig.complete(head, 0);
        }
    }
}

#[test]
fn a_request_cannot_grow_once_it_has_been_paid_for() {
    let (mut rig, window) = rig(8, Traffic::Other, 1000, true);
    let small = window.writable(1);
    let head = rig.driver.add(&[small]);
    rig.wait(10 * MILLISECOND);
    window.describe(rig.driver.descriptors, head, window.writable(1 << 20), None);
    assert_eq!(rig.take().unwrap().1, [small]);
}

#[test]
fn a_buffer_in_the_private_rings_fails_its_request_and_never_reaches_the_backend() {
    let (mut rig, window) = rig(8, Traffic::DiskRequests, 0, true);
    let (status, rings) =
        (window.writable(1), Buffer { address: Window::END, len: 512, flags: WRITE });
    let head = rig.driver.add(&[window.readable(&[0; 16]), rings, status]);
    rig.wait(MILLISECOND);
    assert_eq!((rig.take(), rig.driver.take_all()), (None, vec![Used { head, len: 0 }]));
    assert_eq!(window.read(status), [IO_ERROR]);
}

#[test]
fn the_relay_tells_a_disks_serial_number_in_its_turn() {
    let (mut rig, window) = rig(8, Traffic::DiskRequests, 0, true);
    rig.serial = Some("data.img".parse().unwrap());
    rig.restart();
    let id = window.writable(20);
    let (get_id, status) = block_request(&window, VIRTIO_BLK_T_GET_ID, 0, &[id]);
    rig.driver.add(&[block_request(&window, VIRTIO_BLK_T_FLUSH, 0, &[]).0]);
    rig.driver.add(&[get_id]);
    rig.wait(MILLISECOND);
    let (flush, _) = rig.take().unwrap();
    assert_eq!((rig.take(), rig.driver.take_all()), (None, vec![]));
    rig.complete(flush, 1);
    rig.wait(MILLISECOND);
    assert_eq!(rig.driver.take_all(), [Used { head: 0, len: 1 }, Used { head: 1, len: 21 }]);
    assert_eq!((&window.read(id)[..9], window.read(status)), (&b"data.img\0"[..], vec![OK]));
}

#[test]
fn the_backend_tells_the_serial_number_of_a_device_that_is_no_volumes_block_device() {
    for (traffic, serial) in [(Traffic::DiskRequests, None), (Traffic::Other, "a".parse().ok())] {
        let (mut rig, window) = rig(8, traffic, 0, true);
        rig.serial = serial;
        rig.restart();
        rig.driver.add(&[block_request(&window, VIRTIO_BLK_T_GET_ID, 0, &[window.writable(20)]).0]);
        rig.wait(MILLISECOND);
        assert!(rig.take().is_some(), "{traffic:?}");
    }
}

#[test]
fn stopping_and_starting_a_queue_gains_a_guest_nothing() {
    const RATE: u32 = 100_000;
    const PACKET: u32 = 10_012;
    for traffic in [Traffic::SentPackets, Traffic::ReceivedPackets] {
        for restart_interval in [1, 7, 150, 10_000] {
            let ((mut rig, window), mut moved) = (rig(8, traffic, RATE.into(), false), 0);
            let buffer = window.writable(PACKET);
            (0..8).for_each(|_| _ = rig.driver.add(&[buffer]));
            for millisecond in 1..=10_000 {
                rig.wait(MILLISECOND);
                while let Some((head, _)) = rig.take() {
                    rig.complete(head, PACKET);
                    moved += PACKET - 12;
                }
                if millisecond % restart_interval == 0 {
                    rig.restart();
                }
                rig.driver.take_all().iter().for_each(|_| _ = rig.driver.add(&[buffer]));
            }
            // Beyond the rate, only the buffers that are in the backend's hands.
            assert!(moved <= 10 * RATE + 9 * PACKET, "{traffic:?}, {restart_interval}: {moved}");
            assert!(
                restart_interval < 10_000 || moved >= 10 * RATE - PACKET,
                "{traffic:?}: {moved}"
            );
        }
    }
}

#[test]
fn a_request_that_was_never_served_leaves_no_debt() {
    let (mut rig, window) = rig(8, Traffic::Other, 1000, false);
    rig.driver.add(&[window.writable(1 << 20)]);
    rig.wait(MILLISECOND);
    rig.driver = Driver::new(&window, 8);
    rig.restart();
    rig.driver.add(&[window.writable(1)]);
    rig.wait(2 * MILLISECOND);
    assert!(rig.take().is_some());
}

#[test]
fn a_disk_without_a_backend_fails_each_request() {
    let window = Window::default();
    let (mut driver, status) = (Driver::new(&window, 8), window.writable(1));
    let head = driver.add(&[window.readable(&[0; 16]), status]);
    assert!(!refuse(&mut ring(&driver), Traffic::DiskRequests));
    assert_eq!(
        (driver.take_all(), window.read(status)),
        (vec![Used { head, len: 1 }], vec![IO_ERROR])
    );
}

#[test]
fn a_malformed_scsi_command_fails_or_is_never_completed() {
    const TARGET_FAILURE: u8 = 7;
    for has_backend in [true, false] {
        let (mut rig, window) = rig(8, Traffic::ScsiCommands, 0, true);
        let outside = Buffer { address: Window::END, len: 51, flags: 0 };
        let response = window.writable(108);
        let head = rig.driver.add(&[outside, response]);
        rig.driver.add(&[outside]);
        if has_backend {
            rig.wait(MILLISECOND);
        } else {
            refuse(&mut ring(&rig.driver), Traffic::ScsiCommands);
        }
        let heads: Vec<_> = rig.driver.take_all().iter().map(|used| used.head).collect();
        assert_eq!((heads, window.read(response)[11]), (vec![head], TARGET_FAILURE));
    }
}
