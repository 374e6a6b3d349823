//! A relay between a driver and the caller, who is its backend and its clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backends::Serial;
use backends::relay::{PrivateRing, Relay, Traffic};
use service_manifest::Limits;
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use crate::rigs::ring;
use crate::{Buffer, Driver, WRITE, Window};

pub struct RelayRig {
    pub driver: Driver,
    pub now: Instant,
    pub traffic: Traffic,
    pub limits: Limits,
    pub serial: Option<Serial>,
    pub uses_tables: bool,
    pub backend: Queue,
    private: Arc<GuestMemoryMmap>,
    relay: Option<Relay>,
}

impl RelayRig {
    pub fn new(driver: Driver, traffic: Traffic, limits: Limits, uses_tables: bool) -> Self {
        let (backend, private, now) = (Queue::default(), Arc::default(), Instant::now());
        let mut rig = Self {
            driver,
            now,
            traffic,
            limits,
            serial: None,
            uses_tables,
            backend,
            private,
            relay: None,
        };
        rig.restart();
        rig
    }

    /// What the bridge does when the guest stops its queue and starts it again.
    pub fn restart(&mut self) {
        let debt = self.relay.take().map(|relay| relay.finish(self.now)).unwrap_or_default();
        let (size, range) =
            (self.driver.size, (GuestAddress(Window::END), PrivateRing::BYTES.try_into().unwrap()));
        let layout = PrivateRing::layout(Window::END, size.into());
        self.private = Arc::new(GuestMemoryMmap::from_ranges(&[range]).unwrap());
        let state = QueueState {
            max_size: size,
            size,
            ready: true,
            desc_table: layout.descriptors,
            avail_ring: layout.available,
            used_ring: layout.used,
            ..Default::default()
        };
        self.backend = state.try_into().unwrap();
        let private = PrivateRing::new(self.private.clone(), layout, self.uses_tables);
        let metering = (self.traffic, self.limits);
        let relay = Relay::new(ring(&self.driver), private, || {}, metering, self.now + debt);
        self.relay = Some(relay.with_serial(self.serial));
    }

    /// Lets time pass, and the relay work until it is idle or held back.
    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        let relay = self.relay.as_mut().unwrap();
        let is_done = |_| relay.work(self.now).unwrap() != Some(Duration::ZERO);
        assert!((0..100_000).any(is_done), "the relay spins");
    }

    /// The backend's next request, with its head.
    pub fn take(&mut self) -> Option<(u16, Vec<Buffer>)> {
        let chain = self.backend.iter(&*self.private).unwrap().next()?;
        let head = chain.head_index();
        let descriptors: Vec<_> = chain.collect();
        assert!(descriptors.last().is_some_and(|last| !last.has_next()), "the chain is broken");
        let buffers = descriptors.iter().map(|it| Buffer {
            address: it.addr().0,
            len: it.len(),
            flags: it.flags() & WRITE,
        });
        Some((head, buffers.collect()))
    }

    pub fn complete(&mut self, head: u16, len: u32) {
        self.backend.add_used(&*self.private, head, len).unwrap();
    }
}
