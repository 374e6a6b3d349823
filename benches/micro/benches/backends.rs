//! The backends' ring handling. Each figure includes the fake driver's side of the ring, and for
//! the network also the datagram sockets that stand in for the tap.

use std::os::unix::net::UnixDatagram;

use backends::{Block, DeviceModel, Image, Net, Ring};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use fake_driver::{Driver, Window, block_header};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN};
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

const QUEUE_SIZE: u16 = 256;
/// With the virtio header: the smallest frame, a full one, and a segmentation-offloaded one.
const PACKET_LENS: [usize; 3] = [72, 1526, 65_548];
const RECEIVE_BUFFER_LEN: u32 = 1536;

fn attach(device: &mut impl DeviceModel, queue: usize, features: u64) -> Driver {
    let driver = Driver::new(&Window::default(), QUEUE_SIZE);
    let ring = Ring::new(driver.queue(), driver.window.memory.clone(), driver.call());
    device.start(queue, ring, features).unwrap();
    driver
}

fn net_with(queue: usize) -> (Net, Driver, UnixDatagram) {
    let (tap, wire) = UnixDatagram::pair().unwrap();
    let mut net = Net::new(tap.into()).unwrap();
    let driver = attach(&mut net, queue, 1 << VIRTIO_NET_F_MRG_RXBUF);
    (net, driver, wire)
}

fn net(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("net");
    for len in PACKET_LENS {
        let packet = vec![0; len];
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(BenchmarkId::new("transmit", len), |bencher| {
            let (mut net, mut driver, wire) = net_with(1);
            let buffer = driver.window.readable(&packet);
            bencher.iter(|| {
                driver.add(&[buffer]);
                net.work().unwrap();
                driver.take().unwrap();
                wire.recv(&mut [0]).unwrap()
            });
        });
        group.bench_function(BenchmarkId::new("receive", len), |bencher| {
            let (mut net, mut driver, wire) = net_with(0);
            for _ in 0..QUEUE_SIZE {
                driver.add(&[driver.window.writable(RECEIVE_BUFFER_LEN)]);
            }
            bencher.iter(|| {
                wire.send(&packet).unwrap();
                net.work().unwrap();
                let mut received = 0;
                while let Some(used) = driver.take() {
                    received += used.len as usize;
                    driver.offer(used.head);
                }
                assert_eq!(received, len);
            });
        });
    }
}

/// Neither request reaches the medium: get-id makes no system call, and the reads are of a hole.
fn block(criterion: &mut Criterion) {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    file.as_file().set_len(1 << 20).unwrap();
    let mut block = Block::new(Image::open(file.path(), true).unwrap(), 1).unwrap();
    let mut driver = attach(&mut block, 0, 0);
    let window = driver.window.clone();
    let mut group = criterion.benchmark_group("block");
    for (name, kind) in [("get-id", VIRTIO_BLK_T_GET_ID), ("read-4k", VIRTIO_BLK_T_IN)] {
        let (header, status) = (window.readable(&block_header(kind, 0)), window.writable(1));
        let request = window.table(&[header, window.writable(4096), status]);
        for batch in [1, 32] {
            group.throughput(Throughput::Elements(batch));
            group.bench_function(BenchmarkId::new(name, batch), |bencher| {
                bencher.iter(|| {
                    (0..batch).for_each(|_| _ = driver.add(&[request]));
                    for _ in 0..batch {
                        while driver.take().is_none() {
                            block.work().unwrap();
                        }
                    }
                });
            });
            assert_eq!(window.read(status), [0], "the requests failed");
        }
    }
}

criterion_group!(benches, net, block);
criterion_main!(benches);
