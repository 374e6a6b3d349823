//! The virtio-mmio front and the link behind it, with both ends on one thread.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use sel4_virt_sys::{CONTROL, Health, Link, Offer, Session, Window, feature, status};
use virtio_mmio_front::{Front, Outcome, RegisterPage, Wiring, register};
use zerocopy::FromZeros;

const WINDOW: Window = Window { base: 0x4000_0000, size: 2 << 20 };

fn write(front: &mut Front, offset: usize, value: impl Into<u64>) -> Outcome {
    front.write(black_box(offset), 4, || black_box(value.into()))
}

fn answer(front: &mut Front, link: &Link) {
    let bridge = link.bridge_end();
    bridge.take();
    bridge.publish(&Offer {
        applied: bridge.read().unwrap().generation,
        health: Health::SERVING,
        features: feature::VERSION_1,
        queue_max: [256; _],
        ..Offer::new_zeroed()
    });
    bridge.raise(1 << CONTROL);
    front.poll();
}

/// From a reset to a running device with two queues.
fn initialise(front: &mut Front, link: &Link) {
    let negotiated = status::ACKNOWLEDGE | status::DRIVER | status::FEATURES_OK;
    write(front, register::STATUS, 0u32);
    answer(front, link);
    write(front, register::DRIVER_FEATURES_SEL, 1u32);
    write(front, register::DRIVER_FEATURES, feature::VERSION_1 >> 32);
    write(front, register::STATUS, negotiated);
    for queue in 0..2u64 {
        let base = WINDOW.base + queue * 0x4000;
        write(front, register::QUEUE_SEL, queue);
        write(front, register::QUEUE_NUM, 256u32);
        write(front, register::QUEUE_DESC_LOW, base);
        write(front, register::QUEUE_DRIVER_LOW, base + 0x1000);
        write(front, register::QUEUE_DEVICE_LOW, base + 0x2000);
        write(front, register::QUEUE_READY, 1u32);
    }
    write(front, register::STATUS, negotiated | status::DRIVER_OK);
    answer(front, link);
}

fn transport(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("transport");
    let mut bench = |name: &str, step: fn(&mut Front, &Link)| {
        let (page, link) = (RegisterPage::new_zeroed(), Link::new_zeroed());
        let mut front = Front::new(
            Wiring { id: 1, window: WINDOW, has_own_window: false, polled: false },
            &page,
            &link,
        );
        initialise(&mut front, &link);
        group.bench_function(name, |bencher| bencher.iter(|| step(&mut front, &link)));
    };
    bench("kick", |front, link| {
        assert!(write(front, register::QUEUE_NOTIFY, 1u32).wake_bridge);
        link.bridge_end().take();
    });
    bench("coalesced-kick", |front, _| _ = black_box(write(front, register::QUEUE_NOTIFY, 1u32)));
    bench("call-and-acknowledge", |front, link| {
        link.bridge_end().raise(1);
        front.poll();
        assert!(front.interrupt());
        write(front, register::INTERRUPT_ACK, register::USED_BUFFER);
    });
    bench("initialise", initialise);
}

fn link(criterion: &mut Criterion) {
    let link = Link::new_zeroed();
    let (front, bridge) = black_box((link.front_end(), link.bridge_end()));
    let mut group = criterion.benchmark_group("link");
    group.bench_function("raise-and-take", |bencher| {
        bencher.iter(|| (front.raise(black_box(1)), bridge.take()));
    });
    let session = Session::new_zeroed();
    group.bench_function("publish-and-read", |bencher| {
        bencher.iter(|| {
            front.publish(black_box(&session));
            bridge.read().unwrap()
        });
    });
}

criterion_group!(benches, transport, link);
criterion_main!(benches);
