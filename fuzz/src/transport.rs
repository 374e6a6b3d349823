//! One device's transport, between a hostile driver and a peer that scribbles over the link.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use fake_guest::{RAM, driver_writes};
use sel4_virt_sys::{CONTROL, Health, Link, Offer, Window, feature, status};
use virtio_mmio_front::register::*;
use virtio_mmio_front::{Front, Outcome, Wiring};
use zerocopy::FromZeros;

use crate::input::Input;

const WINDOW: Window = Window { base: RAM.base.0, size: 2 << 20 };
/// The words that come before the state in each half of a link, and the first of that state.
const BUSIEST_WORDS: u8 = 18;

pub fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let (page, link) = (RegisterPage::new_zeroed(), Link::new_zeroed());
    let device =
        Wiring { id: 2, window: WINDOW, has_own_window: input.one_in(2), polled: input.one_in(2) };
    let front = Front::new(device, &page, &link);
    let mut rig = Rig { device, front, page: &page, link: &link, has_faulted: false };
    while !input.is_empty() {
        rig.step(input);
        rig.check_registers();
    }
    // Whatever came before, a reset and a sound bridge bring the device back.
    rig.start();
    assert_eq!(page.get(STATUS) & (status::DRIVER_OK | status::NEEDS_RESET), status::DRIVER_OK);
    link.bridge_end().set_dozing(false);
    link.bridge_end().set_watching(false);
    assert!(rig.write(QUEUE_NOTIFY, 4, 0).wake_bridge);
    assert_eq!(link.bridge_end().take(), 1);
}

/// Overwrites a word in either half.
pub(crate) fn scribble(input: &mut Input, link: &Link) {
    let words = words(link);
    let index = if input.one_in(4) {
        usize::from(input.any::<u16>()) % words.len()
    } else {
        input.pick(&[0, words.len() / 2]) + input.below::<usize>(BUSIEST_WORDS)
    };
    words[index].store(input.mostly(&[0, 1, 2, 1 << CONTROL, !0]), Relaxed);
}

#[expect(unsafe_code, reason = "a peer sees the link as a plain page")]
fn words(link: &Link) -> &[AtomicU32; size_of::<Link>() / 4] {
    // SAFETY: a link is nothing but `AtomicU32`s, with no padding.
    unsafe { &*std::ptr::from_ref(link).cast() }
}

/// An offer that is mostly the answer to the session as it stands.
pub(crate) fn offer(input: &mut Input, link: &Link) {
    let generation = link.bridge_end().read().map_or(0, |session| session.generation);
    let mut offer = Offer {
        applied: input.mostly(&[generation]),
        health: Health(input.mostly(&[1, 1, 1, 2])),
        features: input.mostly(&[!0, feature::VERSION_1]),
        queue_max: [input.mostly(&[8, 256]); _],
        ..Offer::new_zeroed()
    };
    offer.config[usize::from(input.any::<u8>())] = input.below(2);
    link.bridge_end().publish(&offer);
    link.bridge_end().raise(1 << CONTROL);
}

struct Rig<'a> {
    device: Wiring,
    front: Front<'a>,
    page: &'a RegisterPage,
    link: &'a Link,
    has_faulted: bool,
}

impl Rig<'_> {
    fn step(&mut self, input: &mut Input) {
        let outcome = match input.below::<u8>(32) {
            0..16 => {
                let offset = match input.one_in(8) {
                    true => usize::from(input.any::<u16>() % 4096),
                    false => 4 * input.below::<usize>(68),
                };
                let likely =
                    [0, 1, 1, 2, 3, 8, 11, 15, WINDOW.base, WINDOW.base + WINDOW.size - 16];
                let (size, value) = (input.pick(&[4, 4, 4, 4, 4, 1, 2, 8]), input.mostly(&likely));
                self.write(offset, size, value);
                return;
            }
            16..21 => return scribble(input, self.link),
            21 | 22 => return offer(input, self.link),
            23 | 24 => {
                self.link.bridge_end().raise(input.any());
                return;
            }
            25..28 => self.front.poll(),
            28 => self.front.pay_kick(),
            29 => self.front.give_up(),
            30 => return self.start(),
            _ => {
                (self.front, self.has_faulted) =
                    (Front::new(self.device, self.page, self.link), false);
                return;
            }
        };
        self.check_outcome(outcome);
    }

    fn write(&mut self, offset: usize, size: usize, value: u64) -> Outcome {
        let outcome = self.front.write(offset, size, || value);
        self.has_faulted &= (offset, size, value << 32) != (STATUS, 4, 0);
        self.check_outcome(outcome);
        // A write that holds has just replaced whatever the peer had scribbled.
        if outcome.hold {
            let session = self.link.bridge_end().read().unwrap();
            let mut rings = session.rings.iter().filter(|ring| ring.is_live());
            assert!(rings.all(|ring| ring.check(u16::MAX, WINDOW).is_ok()), "{session:?}");
        }
        outcome
    }

    /// What a sound driver and a sound bridge do.
    fn start(&mut self) {
        self.write(STATUS, 4, 0);
        self.answer();
        let use_window = if self.device.has_own_window { feature::ACCESS_PLATFORM } else { 0 };
        for (offset, value) in driver_writes(feature::VERSION_1 | use_window) {
            self.write(offset, 4, value);
        }
        self.answer();
    }

    fn answer(&mut self) {
        self.link.bridge_end().take();
        offer(&mut Input(&[]), self.link);
        assert_eq!((self.front.poll().fault, self.front.is_waiting()), (None, false));
    }

    fn check_outcome(&mut self, outcome: Outcome) {
        assert!(!outcome.hold || self.front.is_waiting());
        if outcome.fault.is_some() {
            assert!(!std::mem::replace(&mut self.has_faulted, true), "two faults with no reset");
        }
    }

    fn check_registers(&self) {
        assert_eq!(self.front.interrupt(), self.page.get(INTERRUPT_STATUS) != 0);
        assert_eq!([VERSION, DEVICE_ID].map(|offset| self.page.get(offset)), [2, self.device.id]);
    }
}
