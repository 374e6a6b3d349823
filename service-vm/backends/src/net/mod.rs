//! virtio-net over a tap that takes and gives the virtio header.

mod control;
mod receive;
mod transmit;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_ECN, VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6, VIRTIO_NET_F_HOST_ECN, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_MRG_RXBUF, virtio_net_hdr_v1,
};

pub use self::control::answer_net_commands;
use self::receive::Receiver;
use self::transmit::Transmitter;
use crate::device::feature_mask;
use crate::{DeviceModel, Progress, Ring, log};

const RECEIVE_QUEUE: usize = 0;
const HEADER_LEN: usize = size_of::<virtio_net_hdr_v1>();
/// The header, Ethernet with two VLAN tags, and the largest IPv6 packet.
const MAX_PACKET: usize = HEADER_LEN + 22 + 40 + 65_535;

pub struct Net {
    tap: OwnedFd,
    receiver: Option<Receiver>,
    transmitter: Option<Transmitter>,
}

impl Net {
    /// Each read or write of `tap` must carry one packet, after a 12-byte virtio header.
    pub fn new(tap: OwnedFd) -> io::Result<Self> {
        fcntl_setfl(&tap, fcntl_getfl(&tap)? | OFlags::NONBLOCK)?;
        Ok(Self { tap, receiver: None, transmitter: None })
    }
}

impl DeviceModel for Net {
    fn queue_count(&self) -> usize {
        2
    }

    fn features(&self) -> u64 {
        feature_mask(&[
            VIRTIO_NET_F_CSUM,
            VIRTIO_NET_F_GUEST_CSUM,
            VIRTIO_NET_F_GUEST_TSO4,
            VIRTIO_NET_F_GUEST_TSO6,
            VIRTIO_NET_F_GUEST_ECN,
            VIRTIO_NET_F_HOST_TSO4,
            VIRTIO_NET_F_HOST_TSO6,
            VIRTIO_NET_F_HOST_ECN,
            VIRTIO_NET_F_MRG_RXBUF,
        ])
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn event_source(&self) -> RawFd {
        self.tap.as_raw_fd()
    }

    fn start(&mut self, queue: usize, ring: Ring, features: u64) -> io::Result<()> {
        if queue == RECEIVE_QUEUE {
            let merges = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
            self.receiver = Some(Receiver::new(ring, merges)?);
        } else {
            self.transmitter = Some(Transmitter::new(ring));
        }
        Ok(())
    }

    fn stop(&mut self, queue: usize) -> io::Result<Option<Ring>> {
        Ok(if queue == RECEIVE_QUEUE {
            self.receiver.take().map(|receiver| receiver.ring)
        } else {
            self.transmitter.take().map(|transmitter| transmitter.ring)
        })
    }

    fn work(&mut self) -> io::Result<Progress> {
        let tap = self.tap.as_fd();
        // Transmit first: a local peer's reply is in the tap by the time the write returns.
        let sent = self.transmitter.as_mut().map(|transmitter| transmitter.work(tap));
        let received = self.receiver.as_mut().map(|receiver| receiver.work(tap)).transpose();

        // A call may switch to the guest at once, so let it find both rings up to date.
        let rings = [
            self.receiver.as_mut().map(|receiver| &mut receiver.ring),
            self.transmitter.as_mut().map(|transmitter| &mut transmitter.ring),
        ];
        let moved = rings.map(|ring| ring.and_then(|ring| Some((ring.expose()?, ring))));
        let calls = moved.into_iter().flatten().filter(|(old, ring)| ring.interrupt_since(*old));
        if let (1.., Some(transmitter)) = (calls.count(), &mut self.transmitter) {
            transmitter.ring.await_promised_kick();
        }
        let more = [sent, received?].contains(&Some(Progress::More));
        Ok(if more { Progress::More } else { Progress::Idle })
    }
}

/// What one direction may move before the other has its turn.
struct Budget {
    packets: usize,
    bytes: usize,
}

impl Budget {
    fn new() -> Self {
        Self { packets: 256, bytes: 512 << 10 }
    }

    fn remains(&self) -> bool {
        self.packets > 0 && self.bytes > 0
    }

    fn spend(&mut self, len: usize) {
        self.packets -= 1;
        self.bytes = self.bytes.saturating_sub(len);
    }
}

/// Counts dropped packets, and logs ever more rarely so that nobody can flood the console.
#[derive(Default)]
struct Drops(u64);

impl Drops {
    fn record(&mut self, direction: &str, reason: impl std::fmt::Display) {
        self.0 += 1;
        if self.0 == 10u64.pow(self.0.ilog10()) {
            log(format_args!("dropped a packet {direction} ({} so far): {reason}", self.0));
        }
    }
}
