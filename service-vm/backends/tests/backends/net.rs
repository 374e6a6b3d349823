use backends::{DeviceModel, Progress, answer_net_commands};
use fake_driver::{Buffer, Driver, Used, Window};

use fake_driver::rigs::{MERGED, NetRig, pattern, queued, ring};

/// A packet of [`pattern`] as the guest should see it.
fn delivered(len: usize, chains: u16) -> Vec<u8> {
    let mut packet = pattern(len);
    packet[10..12].copy_from_slice(&chains.to_le_bytes());
    packet
}

/// The bytes of all used receive buffers, which are one to a chain.
fn received(rig: &mut NetRig, buffers: &[Buffer]) -> Vec<u8> {
    let used = rig.rx.take_all().into_iter();
    used.flat_map(|Used { head, len }| {
        rig.window.read(Buffer { len, ..buffers[usize::from(head)] })
    })
    .collect()
}

#[test]
fn a_scattered_packet_leaves_whole() {
    let mut rig = NetRig::new(8, MERGED);
    let parts = rig.window.readable(&pattern(1514)).split_at(5);
    let heads = [rig.tx.add(&parts), rig.tx.add(&[rig.window.table(&parts)])];
    rig.work();
    assert_eq!(rig.sent(), [pattern(1514), pattern(1514)]);
    assert_eq!(rig.tx.take_all(), heads.map(|head| Used { head, len: 0 }));
}

#[test]
fn a_batch_costs_one_call() {
    for event_idx in [false, true] {
        let mut rig = NetRig::with_event_idx(8, MERGED, event_idx);
        (0..5).for_each(|_| _ = rig.tx.add(&[rig.window.readable(&pattern(60))]));
        rig.work();
        rig.work();
        assert_eq!((rig.tx.used_index(), rig.tx.calls(), rig.rx.calls()), (5, 1, 0));
    }
}

#[test]
fn a_driver_that_wants_no_call_gets_none() {
    for event_idx in [false, true] {
        let mut rig = NetRig::with_event_idx(8, MERGED, event_idx);
        rig.tx.want_call(false);
        rig.tx.add(&[rig.window.readable(&pattern(60))]);
        rig.work();
        assert_eq!((rig.tx.used_index(), rig.tx.calls()), (1, 0));
    }
}

#[test]
fn kicks_and_calls_go_on_past_the_wrap_of_the_indexes() {
    for event_idx in [false, true] {
        let mut rig = NetRig::with_event_idx(4, MERGED, event_idx);
        let packet = rig.window.readable(&pattern(60));
        rig.work();
        for count in 1..66_000 {
            rig.tx.want_call(true);
            rig.tx.add(&[packet]);
            assert!(rig.tx.must_kick());
            rig.work();
            assert_eq!((rig.tx.take_all().len(), rig.tx.calls()), (1, count));
        }
    }
}

#[test]
fn a_large_packet_merges_buffers() {
    let mut rig = NetRig::new(64, MERGED);
    let buffers = rig.post(64, 1536);
    rig.arrive(&pattern(65_561));
    assert_eq!(received(&mut rig, &buffers), delivered(65_561, 43));
}

#[test]
fn small_packets_take_one_buffer_each() {
    let mut rig = NetRig::new(64, MERGED);
    let buffers = rig.post(64, 1536);
    rig.arrive(&pattern(60));
    rig.arrive(&pattern(1536));
    assert_eq!(received(&mut rig, &buffers), [delivered(60, 1), delivered(1536, 1)].concat());
}

#[test]
fn a_packet_waits_unseen_until_there_is_room_for_all_of_it() {
    let mut rig = NetRig::new(16, MERGED);
    let mut buffers = rig.post(2, 1000);
    rig.arrive(&pattern(3500));
    for _ in 0..2 {
        assert_eq!((rig.work(), rig.rx.used_index()), (Progress::Idle, 0));
        buffers.extend(rig.post(1, 1000));
        assert!(rig.rx.must_kick());
    }
    rig.work();
    assert_eq!(received(&mut rig, &buffers), delivered(3500, 4));
}

#[test]
fn a_packet_over_more_segments_than_one_read_takes_arrives_whole() {
    let mut rig = NetRig::new(1024, MERGED);
    let buffers = rig.post(1024, 16);
    rig.arrive(&pattern(16_380));
    assert_eq!(received(&mut rig, &buffers), delivered(16_380, 1024));
}

#[test]
fn a_packet_that_can_never_fit_is_dropped_and_not_cut_short() {
    for (features, len) in [(MERGED, 4001), (0, 1001)] {
        let mut rig = NetRig::new(4, features);
        let buffers = rig.post(4, 1000);
        rig.arrive(&pattern(len));
        rig.arrive(&pattern(60));
        assert_eq!(received(&mut rig, &buffers), delivered(60, 1));
    }
}

#[test]
fn without_merging_a_packet_fills_one_chain() {
    let mut rig = NetRig::new(8, 0);
    let buffer = rig.window.writable(3000);
    let head = rig.rx.add(&buffer.split_at(11));
    rig.arrive(&pattern(3000));
    assert_eq!(rig.rx.take_all(), [Used { head, len: 3000 }]);
    assert_eq!(rig.window.read(buffer), delivered(3000, 1));
}

#[test]
fn with_no_buffers_packets_stay_in_the_tap() {
    let mut rig = NetRig::new(8, MERGED);
    rig.arrive(&pattern(60));
    assert_eq!(rig.work(), Progress::Idle);
    assert_eq!(queued(&rig.tap), [pattern(60)]);
}

#[test]
fn receive_kicks_are_wanted_only_when_starved() {
    for event_idx in [false, true] {
        let mut rig = NetRig::with_event_idx(8, MERGED, event_idx);
        rig.post(2, 1536);
        rig.arrive(&pattern(60));
        rig.post(1, 1536);
        assert!(!rig.rx.must_kick());
        rig.arrive(&pattern(2000));
        rig.post(1, 1536);
        assert!(rig.rx.must_kick());
    }
}

#[test]
fn a_flood_from_the_guest_does_not_starve_reception() {
    let mut rig = NetRig::new(1024, MERGED);
    let packet = rig.window.readable(&pattern(60));
    (0..1024).for_each(|_| _ = rig.tx.add(&[packet]));
    rig.post(1, 1536);
    rig.wire.send(&pattern(60)).unwrap();
    assert_eq!((rig.work(), rig.rx.used_index()), (Progress::More, 1));
    while rig.work() == Progress::More {}
    assert_eq!(rig.tx.used_index(), 1024);
}

#[test]
fn buffers_that_were_walked_but_not_filled_serve_the_next_start() {
    let mut rig = NetRig::new(8, MERGED);
    let buffers = rig.post(8, 1536);
    rig.arrive(&pattern(60));
    assert_eq!(rig.net.stop(0).unwrap().unwrap().next_avail(), 1);
    rig.net.start(0, ring(&rig.rx), MERGED).unwrap();
    rig.arrive(&pattern(70));
    assert_eq!(received(&mut rig, &buffers), [delivered(60, 1), delivered(70, 1)].concat());
}

#[test]
fn the_control_queue_takes_a_count_of_pairs_and_refuses_all_else() {
    let window = Window::default();
    let mut driver = Driver::new(&window, 8);
    let mut ring = ring(&driver);
    let commands: [(&[u8], _); 6] = [
        (&[4, 0, 2, 0], (Some(2), 0)),
        (&[4, 0, 0, 1], (Some(256), 1)),
        (&[4, 1, 2, 0], (None, 1)),
        (&[1, 0, 2, 0], (None, 1)),
        (&[4, 0, 2], (None, 1)),
        (&[4, 0, 2, 0, 0], (None, 1)),
    ];
    for (command, expected) in commands {
        let (status, mut asked) = (window.writable(1), None);
        let head = driver.add(&[window.readable(command), status]);
        let progress = answer_net_commands(&mut ring, |count| *asked.insert(count) <= 4);
        assert_eq!((progress, driver.take()), (Progress::Idle, Some(Used { head, len: 1 })));
        assert_eq!((asked, window.read(status)[0]), expected, "{command:?}");
    }
}
