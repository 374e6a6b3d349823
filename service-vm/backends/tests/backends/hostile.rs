//! What a guest can put in a ring that no driver should.

use backends::{DeviceModel, Progress};
use fake_driver::{Buffer, Driver, INDIRECT, WRITE, Window};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};

use fake_driver::rigs::*;

/// Chains of one descriptor that are wrong for any device.
fn malformed(window: &Window, flags: u16) -> Vec<Buffer> {
    let good = Buffer { flags, ..window.writable(512) };
    let [looping, dangling] = [0, 9].map(|next| {
        let table = window.table(&[good, good]);
        window.describe(table.address, 1, good, Some(next));
        table
    });
    vec![
        Buffer { address: Window::BASE - 1, ..good },
        Buffer { address: Window::END - 1, ..good },
        Buffer { address: !0 - 8, ..good },
        Buffer { len: !0, ..good },
        Buffer { len: 0, ..good },
        looping,
        dangling,
        window.table(&[window.table(&[good])]),
        window.table(&[Buffer { len: 12, ..good }; 1025]),
        window.table(&[Buffer { flags: WRITE, ..good }, Buffer { flags: 0, ..good }]),
        Buffer { len: 17, ..window.table(&[good]) },
        Buffer { address: Window::END, len: 16, flags: INDIRECT },
    ]
}

#[test]
fn a_malformed_packet_is_returned_unsent() {
    let mut rig = NetRig::new(16, MERGED);
    let chains = malformed(&rig.window, 0);
    chains.iter().for_each(|&chain| _ = rig.tx.add(&[chain]));
    rig.tx.add(&[rig.window.readable(&pattern(60))]);
    while rig.work() == Progress::More {}
    assert_eq!((rig.sent(), rig.tx.take_all().len()), (vec![pattern(60)], chains.len() + 1));
}

#[test]
fn a_malformed_receive_buffer_stops_reception_until_a_reset() {
    let mut rig = NetRig::new(4, MERGED);
    for chain in malformed(&rig.window, WRITE) {
        rig.rx = Driver::new(&rig.window, 4);
        rig.net.stop(0).unwrap();
        rig.net.start(0, ring(&rig.rx), MERGED).unwrap();
        rig.rx.add(&[chain]);
        rig.arrive(&pattern(60));
        assert_eq!((rig.rx.used_index(), queued(&rig.tap).len()), (0, 1), "{chain:?}");
    }
}

#[test]
fn a_malformed_request_does_not_hold_up_the_next() {
    let mut rig = BlockRig::default();
    let chains = [malformed(&rig.window, 0), malformed(&rig.window, WRITE)].concat();
    chains.iter().for_each(|&chain| _ = rig.driver.add(&[chain]));
    let status = rig.add(VIRTIO_BLK_T_IN, 0, &[rig.window.writable(4096)]);
    rig.finish(chains.len() + 1);
    assert_eq!(rig.window.read(status), [OK]);
}

#[test]
fn data_outside_the_window_gives_an_error_status() {
    let mut rig = BlockRig::default();
    let data = Buffer { address: Window::END - 4096, len: 8192, flags: 0 };
    assert_eq!(rig.run(VIRTIO_BLK_T_OUT, 0, &[data]), IO_ERROR);
}

#[test]
fn a_read_never_writes_to_a_read_only_buffer() {
    let mut rig = BlockRig::default();
    let data = rig.window.readable(&[5; 4096]);
    assert_eq!(rig.run(VIRTIO_BLK_T_IN, 0, &[data]), IO_ERROR);
    assert_eq!(rig.window.read(data), [5; 4096]);
}

#[test]
fn a_broken_ring_goes_idle() {
    let breaks: [fn(&mut Driver); 3] = [
        |driver| driver.set_available_index(9),
        |driver| driver.offer(8),
        |driver| {
            driver.offer(0);
            driver.descriptors = Window::END - 16;
        },
    ];
    for damage in breaks {
        let mut rig = NetRig::new(8, MERGED);
        rig.net.stop(1).unwrap();
        let mut driver = Driver::new(&rig.window, 8);
        damage(&mut driver);
        rig.net.start(1, ring(&driver), MERGED).unwrap();
        assert_eq!((rig.work(), driver.used_index()), (Progress::Idle, 0));
    }
}
