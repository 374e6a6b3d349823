use sel4_virt_sys::{CONTROL, Health, Link, Offer, RingError, Session, Window, feature, status};
use virtio_mmio_front::register::*;
use virtio_mmio_front::{Fault, Front, Outcome, Wiring};
use zerocopy::FromZeros;

const WINDOW: Window = Window { base: 0x4000_0000, size: 0x20_0000 };
const NEGOTIATED: u32 = status::ACKNOWLEDGE | status::DRIVER | status::FEATURES_OK;

/// A front, with the test as both its driver and its bridge.
struct Rig {
    front: Front<'static>,
    page: &'static RegisterPage,
    link: &'static Link,
    offer: Offer,
}

impl Rig {
    fn new(has_own_window: bool) -> Self {
        let page = &*Box::leak(Box::new(RegisterPage::new_zeroed()));
        let link = &*Box::leak(Box::new(Link::new_zeroed()));
        let mut offer = Offer { health: Health::SERVING, features: !0, ..Offer::new_zeroed() };
        offer.queue_max[..2].fill(256);
        let front =
            Front::new(Wiring { id: 2, window: WINDOW, has_own_window, polled: true }, page, link);
        let mut rig = Self { front, page, link, offer };
        rig.write(STATUS, 0u32);
        rig.answer();
        rig
    }

    fn running() -> Self {
        let mut rig = Self::new(false);
        rig.negotiate(feature::VERSION_1);
        rig.add_ring(0, 8, WINDOW.base);
        rig.add_ring(1, 8, WINDOW.base + 0x1000);
        rig.write(STATUS, NEGOTIATED | status::DRIVER_OK);
        rig.answer();
        rig
    }

    fn write(&mut self, offset: usize, value: impl Into<u64>) -> Outcome {
        self.front.write(offset, 4, || value.into())
    }

    fn session(&self) -> Session {
        self.link.bridge_end().read().unwrap()
    }

    fn answer(&mut self) -> Outcome {
        self.link.bridge_end().take();
        self.offer.applied = self.session().generation;
        self.link.bridge_end().publish(&self.offer);
        self.signal(1 << CONTROL)
    }

    fn signal(&mut self, signals: u32) -> Outcome {
        self.link.bridge_end().raise(signals);
        self.front.poll()
    }

    fn negotiate(&mut self, features: u64) -> Outcome {
        for word in [0u32, 1] {
            self.write(DRIVER_FEATURES_SEL, word);
            self.write(DRIVER_FEATURES, features >> (32 * word));
        }
        self.write(STATUS, NEGOTIATED)
    }

    fn add_ring(&mut self, queue: u32, size: u32, at: u64) -> Outcome {
        self.write(QUEUE_SEL, queue);
        self.write(QUEUE_NUM, size);
        for (low, offset) in [(QUEUE_DESC_LOW, 0), (QUEUE_DRIVER_LOW, 512), (QUEUE_DEVICE_LOW, 768)]
        {
            self.write(low, at.wrapping_add(offset));
            self.write(low + 4, at.wrapping_add(offset) >> 32);
        }
        self.write(QUEUE_READY, 1u32)
    }
}

#[test]
fn a_backend_offering_every_feature_leaks_no_transport_feature() {
    let mut rig = Rig::new(false);
    let words = [0u32, 1, 2].map(|word| {
        rig.write(DEVICE_FEATURES_SEL, word);
        rig.page.get(DEVICE_FEATURES)
    });
    assert_eq!(words, [0x30ff_ffff, 0xfffc_0001, 0]);
}

#[test]
fn features_that_were_not_offered_are_refused() {
    let mut rig = Rig::new(false);
    let packed_ring = feature::VERSION_1 | 1 << 34;
    assert_eq!(rig.negotiate(packed_ring).fault, Some(Fault::Features(packed_ring)));
    rig.write(STATUS, NEGOTIATED | status::DRIVER_OK);
    assert_eq!(rig.page.get(STATUS), status::ACKNOWLEDGE | status::DRIVER);
}

#[test]
fn the_last_feature_write_wins() {
    let mut rig = Rig::new(false);
    rig.write(DRIVER_FEATURES, !0u32);
    rig.negotiate(feature::VERSION_1 | 1);
    rig.write(STATUS, NEGOTIATED | status::DRIVER_OK);
    assert_eq!(rig.session().features, feature::VERSION_1 | 1);
}

#[test]
fn a_guest_that_ignores_its_window_is_reported() {
    let mut rig = Rig::new(true);
    assert_eq!(rig.negotiate(feature::VERSION_1).fault, Some(Fault::WindowUnused));
    let mut rig = Rig::new(true);
    rig.negotiate(feature::VERSION_1 | feature::ACCESS_PLATFORM);
    assert_eq!(rig.add_ring(0, 8, 0x1000).fault, Some(Fault::WindowUnused));
}

#[test]
fn a_ring_outside_memory_needs_a_reset_and_is_reported_once() {
    let mut rig = Rig::new(false);
    rig.negotiate(feature::VERSION_1);
    let wild = u64::MAX - 15;
    assert_eq!(rig.add_ring(0, 8, wild).fault, Some(Fault::Ring(0, RingError::Outside(wild))));
    assert_ne!(rig.page.get(STATUS) & status::NEEDS_RESET, 0);
    assert_eq!(rig.add_ring(1, 8, wild).fault, None);
}

#[test]
fn an_empty_queue_marked_ready_is_skipped() {
    let mut rig = Rig::running();
    assert_eq!(rig.add_ring(2, 0, 0), Outcome::default());
    assert!(!rig.write(QUEUE_NOTIFY, 2u32).wake_bridge);
    assert!(rig.session().is_running());
}

#[test]
fn kicks_coalesce_until_the_bridge_takes_them() {
    let mut rig = Rig::running();
    assert!(rig.write(QUEUE_NOTIFY, 1u32).wake_bridge);
    assert!(!rig.write(QUEUE_NOTIFY, 1u32).wake_bridge);
    assert_eq!(rig.link.bridge_end().take(), 0b10);
}

#[test]
fn an_acknowledgement_clears_only_the_written_bits() {
    let mut rig = Rig::running();
    let seen = rig.page.get(INTERRUPT_STATUS);
    rig.signal(1);
    rig.write(INTERRUPT_ACK, seen);
    assert!(rig.front.interrupt());
    rig.write(INTERRUPT_ACK, USED_BUFFER);
    assert!(!rig.front.interrupt());
}

#[test]
fn a_reset_lowers_the_line_and_waits_for_the_backend_to_stop() {
    let mut rig = Rig::running();
    rig.signal(1);
    assert!(rig.write(STATUS, 0u32).hold);
    rig.signal(1 | 1 << CONTROL);
    assert!(rig.front.is_waiting() && !rig.front.interrupt());
    rig.answer();
    assert!(!rig.front.is_waiting());
}

#[test]
fn stopping_a_queue_and_writing_config_hold_the_driver() {
    let mut rig = Rig::running();
    assert!(rig.write(QUEUE_READY, 0u32).hold);
    rig.answer();
    assert!(rig.front.write(CONFIG + 3, 1, || 0xab).hold);
    let write = rig.session().config_write;
    assert_eq!((write.offset, write.len, write.bytes[0]), (3, 1, 0xab));
    assert_eq!(rig.front.write(CONFIG + 255, 2, || 0), Outcome::default());
}

#[test]
fn a_config_change_bumps_the_generation_and_interrupts() {
    let mut rig = Rig::running();
    let generation = rig.page.get(CONFIG_GENERATION);
    rig.offer.config[4] = 9;
    rig.answer();
    assert_ne!(rig.page.get(CONFIG_GENERATION), generation);
    assert_eq!((rig.page.get(CONFIG + 4), rig.page.get(INTERRUPT_STATUS)), (9, CONFIG_CHANGE));
}

#[test]
fn a_failed_or_silent_backend_needs_a_reset() {
    let mut rig = Rig::running();
    rig.offer.health = Health::FAILED;
    assert_eq!(rig.answer().fault, Some(Fault::Backend));
    rig.write(STATUS, 0u32);
    assert_eq!(rig.front.give_up().fault, Some(Fault::Unanswered));
    assert_eq!(rig.page.get(STATUS), status::NEEDS_RESET);
}

#[test]
fn there_are_no_shared_memory_regions() {
    let rig = Rig::new(false);
    assert_eq!([rig.page.get(SHM_LEN_LOW), rig.page.get(SHM_LEN_HIGH)], [!0, !0]);
}

#[test]
fn a_new_front_shows_no_interrupt_of_the_last() {
    let mut rig = Rig::running();
    rig.signal(1);
    let device = Wiring { id: 2, window: WINDOW, has_own_window: false, polled: true };
    Front::new(device, rig.page, rig.link);
    assert_eq!(rig.page.get(INTERRUPT_STATUS), 0);
}
