//! What a guest can put in a ring that no driver should.

use backends::{Device, Progress};
use fake_driver::{Buffer, Driver, INDIRECT, WRITE, Window, block_header};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};

use crate::rigs::*;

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
    let mut rig = BlockRig::new();
    let chains = [malformed(&rig.window, 0), malformed(&rig.window, WRITE)].concat();
    chains.iter().for_each(|&chain| _ = rig.driver.add(&[chain]));
    let status = rig.add(VIRTIO_BLK_T_IN, 0, &[rig.window.writable(4096)]);
    rig.finish(chains.len() + 1);
    assert_eq!(rig.window.read(status), [OK]);
}

#[test]
fn data_outside_the_window_gives_an_error_status() {
    let mut rig = BlockRig::new();
    let data = Buffer { address: Window::END - 4096, len: 8192, flags: 0 };
    assert_eq!(rig.run(VIRTIO_BLK_T_OUT, 0, &[data]), IO_ERROR);
}

#[test]
fn a_read_never_writes_to_a_read_only_buffer() {
    let mut rig = BlockRig::new();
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

const SIZE: u16 = 8;

#[derive(Clone, Debug)]
enum Step {
    Describe(u16, Buffer, Option<u16>),
    Offer(u16),
    /// A well-formed block header, so that some chains get past the parser.
    Header(u64, u32, u64),
    Packet(usize),
    Work,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    // The first pages hold the rings, which the device is thus also made to overwrite.
    let page = || (0..12u64).prop_map(|page| Window::BASE + 4096 * page);
    let address = prop_oneof![12 => page(), 1 => Window::END - 600..Window::END, 1 => any::<u64>()];
    let len = prop_oneof![4 => Just(16), 4 => Just(512), 2 => Just(1), 3 => 0..5000u32, 1 => any::<u32>()];
    let flags = prop_oneof![6 => Just(0), 6 => Just(WRITE), 1 => any::<u16>()];
    let buffer =
        (address, len, flags).prop_map(|(address, len, flags)| Buffer { address, len, flags });
    let step = prop_oneof![
        8 => (0..SIZE, buffer, option::of(0..=SIZE)).prop_map(|(at, it, next)| Step::Describe(at, it, next)),
        3 => prop_oneof![30 => 0..SIZE, 1 => any::<u16>()].prop_map(Step::Offer),
        2 => (page(), 0..14u32, 0..20u64).prop_map(|(at, kind, sector)| Step::Header(at, kind, sector)),
        1 => (1..9000usize).prop_map(Step::Packet),
        2 => Just(Step::Work),
    ];
    vec(step, 0..200)
}

fn play(steps: &[Step], device: &mut impl Device, driver: &mut Driver, send: impl Fn(usize)) {
    for step in steps {
        match *step {
            Step::Describe(at, buffer, next) => {
                driver.window.describe(driver.descriptors, at, buffer, next)
            }
            Step::Offer(head) => driver.offer(head),
            Step::Header(at, kind, sector) => driver.window.write(at, &block_header(kind, sector)),
            Step::Packet(len) => send(len),
            Step::Work => assert!((0..1000).any(|_| device.work().unwrap() == Progress::Idle)),
        }
    }
    (0..device.queue_count()).for_each(|queue| _ = device.stop(queue).unwrap());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_ring_makes_the_net_device_fail_or_spin(steps in steps(), receives: bool, merges: bool) {
        let mut rig = NetRig::new(SIZE, if merges { MERGED } else { 0 });
        let driver = if receives { &mut rig.rx } else { &mut rig.tx };
        play(&steps, &mut rig.net, driver, |len| _ = rig.wire.send(&vec![1; len]));
    }

    #[test]
    fn no_ring_makes_the_block_device_fail_spin_or_grow_its_image(steps in steps()) {
        let mut rig = BlockRig::open(image_of(&[1; 8192]), false, SIZE);
        play(&steps, &mut rig.block, &mut rig.driver, drop);
        prop_assert_eq!(rig.contents().len(), 8192);
    }
}
