//! One device's transport state.

use sel4_virt_sys::{
    CONFIG_BYTES, CONTROL, ConfigWrite, FrontEnd, Health, Link, MAX_QUEUES, Offer, Ring, RingError,
    Session, Unreadable, Window, feature, status,
};
use zerocopy::FromZeros;

use crate::register::{self as reg, RegisterPage};

/// The status bits that must already be set, or be set in the same write, before each bit is.
const STATUS_NEEDS: [(u32, u32); 5] = [
    (status::ACKNOWLEDGE, 0),
    (status::DRIVER, 0),
    // U-Boot does not set ACKNOWLEDGE again after its reset.
    (status::FEATURES_OK, status::DRIVER),
    (status::DRIVER_OK, status::FEATURES_OK),
    (status::FAILED, 0),
];

#[derive(Clone, Copy, Debug)]
pub struct Wiring {
    pub id: u32,
    pub window: Window,
    /// The window lies beside the guest's RAM, so the driver must copy its data there.
    pub has_own_window: bool,
    /// After a call the backend asks the driver for no kicks, as it is owed one by us.
    pub polled: bool,
}

/// Why a device stopped working. Each is reported once, until the next reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the driver's features, {0:#x}, lack VERSION_1 or were not offered")]
    Features(u64),
    #[error("the driver does not use its window")]
    WindowUnused,
    #[error("queue {0} is unusable: {1}")]
    Ring(usize, RingError),
    #[error("its backend failed; the service VM's console says why")]
    Backend,
    #[error("the service VM did not answer in time")]
    Unanswered,
    #[error(transparent)]
    Link(Unreadable),
}

/// What the VMM has to do after a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub wake_bridge: bool,
    /// The writer must not run on while [`Front::is_waiting`].
    pub hold: bool,
    pub fault: Option<Fault>,
}

pub struct Front<'a> {
    device: Wiring,
    page: &'a RegisterPage,
    link: FrontEnd<'a>,
    session: Session,
    offer: Offer,
    device_features_sel: u32,
    driver_features_sel: u32,
    queue_sel: usize,
    interrupt_status: u32,
    config_generation: u32,
    /// One bit for each ring that the backend has been given.
    live_rings: u32,
    waiting: bool,
    /// From DRIVER_OK until the bridge has answered a reset, a backend may be using the window.
    is_lent: bool,
    faulted: bool,
    owes_kick: bool,
}

impl<'a> Front<'a> {
    pub fn new(device: Wiring, page: &'a RegisterPage, link: &'a Link) -> Self {
        page.set(reg::MAGIC_VALUE, u32::from_le_bytes(*b"virt"));
        page.set(reg::VERSION, 2);
        page.set(reg::DEVICE_ID, device.id);
        page.set(reg::VENDOR_ID, u32::from_le_bytes(*b"TRSL"));
        page.set(reg::INTERRUPT_STATUS, 0);
        // All ones: there is no such shared memory region.
        for offset in [reg::SHM_LEN_LOW, reg::SHM_LEN_HIGH, reg::SHM_BASE_LOW, reg::SHM_BASE_HIGH] {
            page.set(offset, !0);
        }
        // After a VMM's restart, a backend may still be at work on the session of the last.
        let earlier = link.bridge_end().read().unwrap_or_else(|_| Session::new_zeroed());
        // That one may also have died while it waited for a reset.
        let applied = link.front_end().read().map_or(0, |offer| offer.applied);
        let is_lent = applied != earlier.generation || earlier.status & status::DRIVER_OK != 0;
        let front = Self {
            device,
            page,
            link: link.front_end(),
            session: Session {
                generation: earlier.generation,
                resets: earlier.resets,
                status: if is_lent { status::DRIVER_OK } else { 0 },
                ..Session::new_zeroed()
            },
            offer: Offer::new_zeroed(),
            device_features_sel: 0,
            driver_features_sel: 0,
            queue_sel: 0,
            interrupt_status: 0,
            config_generation: 0,
            live_rings: 0,
            waiting: false,
            is_lent,
            faulted: false,
            owes_kick: false,
        };
        front.link.publish(&front.session);
        front
    }

    /// For a new boot. The bridge learns of it with the driver's first reset, which comes before
    /// the driver reads the device's limits.
    pub fn set_page_bytes(&mut self, page_bytes: u64) {
        self.session.page_bytes = page_bytes;
    }

    /// The level of the device's interrupt line.
    pub fn interrupt(&self) -> bool {
        self.interrupt_status != 0
    }

    /// True until the bridge has applied a change that a driver will not poll for.
    pub fn is_waiting(&self) -> bool {
        self.waiting
    }

    /// True if the bridge's VM is to be woken when the guest goes idle, and not for each kick.
    pub fn is_bridge_dozing(&self) -> bool {
        self.link.is_peer_dozing()
    }

    /// A service VM on another core spares a busy guest some of its interrupts.
    pub fn set_guest_busy(&self, is_busy: bool) {
        self.link.set_busy(is_busy);
    }

    /// True if a backend may be using the window.
    pub fn is_lent(&self) -> bool {
        self.is_lent
    }

    /// True if the bridge has answered the latest session, and has a backend.
    pub fn is_served(&self) -> bool {
        self.offer.applied == self.session.generation && self.offer.health == Health::SERVING
    }

    pub fn is_started(&self) -> bool {
        self.session.status & status::DRIVER_OK != 0
    }

    /// Handles a guest's write of `size` bytes. `value` is called only if the value matters, as
    /// fetching it may cost a kernel call.
    pub fn write(&mut self, offset: usize, size: usize, value: impl FnOnce() -> u64) -> Outcome {
        if let Some(offset) = offset.checked_sub(reg::CONFIG) {
            return self.write_config(offset, size, value());
        }
        if size != 4 {
            return Outcome::default();
        }
        if offset == reg::QUEUE_NOTIFY && self.live_rings.is_power_of_two() {
            return self.kick(self.live_rings);
        }
        let value = half(value(), 0);
        match offset {
            reg::QUEUE_NOTIFY => return self.kick(1u32.checked_shl(value).unwrap_or(0)),
            reg::INTERRUPT_ACK => {
                self.set_interrupt_status(self.interrupt_status & !value);
                return Outcome::default();
            }
            reg::STATUS if value == 0 => return self.reset(),
            reg::STATUS => return self.write_status(value),
            reg::QUEUE_READY => return self.write_queue_ready(value != 0),
            reg::DEVICE_FEATURES_SEL => self.device_features_sel = value,
            reg::DRIVER_FEATURES_SEL => self.driver_features_sel = value,
            reg::DRIVER_FEATURES if self.session.status & status::FEATURES_OK == 0 => {
                set_half(&mut self.session.features, self.driver_features_sel, value);
            }
            reg::QUEUE_SEL => self.queue_sel = value as usize,
            _ => self.write_ring(offset, value),
        }
        self.show_registers();
        Outcome::default()
    }

    /// Takes what the bridge has signalled.
    pub fn poll(&mut self) -> Outcome {
        let signals = self.link.take();
        if signals & self.live_rings != 0 {
            self.set_interrupt_status(self.interrupt_status | reg::USED_BUFFER);
            self.owes_kick = self.device.polled;
        }
        if signals & (1 << CONTROL) == 0 {
            return Outcome::default();
        }
        match self.link.read() {
            Ok(offer) => self.accept(&offer),
            Err(Unreadable::NotYet) => Outcome::default(),
            Err(error) => self.fail(Fault::Link(error)),
        }
    }

    pub fn owes_kick(&self) -> bool {
        self.owes_kick
    }

    /// A polled backend looks at all of its queues, whichever is kicked.
    pub fn pay_kick(&mut self) -> Outcome {
        let is_owed = core::mem::take(&mut self.owes_kick);
        self.kick(self.live_rings.checked_ilog2().filter(|_| is_owed).map_or(0, |last| 1 << last))
    }

    /// Fails the device, as a wait has passed its deadline. The wait goes on while a backend may
    /// write to the guest's RAM. With a window of the device's own, the guest can go on without it.
    pub fn give_up(&mut self) -> Outcome {
        self.waiting &= self.is_lent && !self.device.has_own_window;
        let fault = self.fail(Fault::Unanswered).fault;
        // Once more, in case a service VM overwrote the link as it crashed.
        Outcome { fault, ..self.publish() }
    }

    /// True while [`Self::give_up`] is due at a deadline.
    pub fn expects_answer(&self) -> bool {
        self.waiting || self.is_lent && !self.is_started()
    }

    /// Leaves nothing of this driver for the next. It waits only if the backend has heard from it.
    pub fn stop(&mut self) -> Outcome {
        let hold = self.is_lent || self.session.config_write.serial != 0;
        let outcome = self.reset();
        self.waiting = hold;
        Outcome { hold, ..outcome }
    }

    fn reset(&mut self) -> Outcome {
        self.session = Session {
            generation: self.session.generation,
            resets: self.session.resets.wrapping_add(1),
            page_bytes: self.session.page_bytes,
            ..Session::new_zeroed()
        };
        (self.device_features_sel, self.driver_features_sel, self.queue_sel) = (0, 0, 0);
        self.faulted = false;
        self.set_interrupt_status(0);
        self.publish_and_hold()
    }

    fn kick(&self, queues: u32) -> Outcome {
        let queues = queues & self.live_rings;
        let wake_bridge =
            self.link.raise(queues) && !self.is_bridge_dozing() && !self.link.is_peer_watching();
        Outcome { wake_bridge, ..Outcome::default() }
    }

    fn offered_features(&self) -> u64 {
        // ACCESS_PLATFORM is what makes Linux use the window.
        let use_window = if self.device.has_own_window { feature::ACCESS_PLATFORM } else { 0 };
        self.offer.features & feature::CARRIED | use_window
    }

    fn write_status(&mut self, written: u32) -> Outcome {
        let before = self.session.status;
        let mut fault = None;
        for (bit, needs) in STATUS_NEEDS {
            if written & !before & bit == 0 || self.session.status & needs != needs {
                continue;
            }
            if bit == status::FEATURES_OK
                && let Err(refusal) = self.check_features()
            {
                fault = self.first_fault(refusal);
                continue;
            }
            self.session.status |= bit;
        }
        if !before & self.session.status & status::DRIVER_OK != 0 {
            return self.publish();
        }
        self.show_registers();
        Outcome { fault, ..Outcome::default() }
    }

    fn check_features(&self) -> Result<(), Fault> {
        let accepted = self.session.features;
        if self.is_lent {
            Err(Fault::Unanswered)
        } else if accepted & !self.offered_features() != 0 || accepted & feature::VERSION_1 == 0 {
            Err(Fault::Features(accepted))
        } else if self.device.has_own_window && accepted & feature::ACCESS_PLATFORM == 0 {
            Err(Fault::WindowUnused)
        } else {
            Ok(())
        }
    }

    fn write_ring(&mut self, offset: usize, value: u32) {
        let ring = self.session.rings.get_mut(self.queue_sel);
        let Some(ring) = ring.filter(|ring| ring.ready == 0) else { return };
        match offset {
            reg::QUEUE_NUM => ring.size = value,
            reg::QUEUE_DESC_LOW => set_half(&mut ring.descriptors, 0, value),
            reg::QUEUE_DESC_HIGH => set_half(&mut ring.descriptors, 1, value),
            reg::QUEUE_DRIVER_LOW => set_half(&mut ring.available, 0, value),
            reg::QUEUE_DRIVER_HIGH => set_half(&mut ring.available, 1, value),
            reg::QUEUE_DEVICE_LOW => set_half(&mut ring.used, 0, value),
            reg::QUEUE_DEVICE_HIGH => set_half(&mut ring.used, 1, value),
            _ => {}
        }
    }

    fn write_queue_ready(&mut self, ready: bool) -> Outcome {
        let queue = self.queue_sel;
        let Some(&before) = self.session.rings.get(queue) else { return Outcome::default() };
        let ring = Ring { ready: ready.into(), ..before };
        if ring.is_live()
            && let Err(error) = ring.check(self.offer.queue_max[queue], self.device.window)
        {
            return self.fail(match error {
                RingError::Outside(_) if self.device.has_own_window => Fault::WindowUnused,
                _ => Fault::Ring(queue, error),
            });
        }
        self.session.rings[queue] = ring;
        if !self.session.is_running() || ring.is_live() == before.is_live() {
            self.show_registers();
            Outcome::default()
        } else if ready {
            self.publish()
        } else {
            self.publish_and_hold()
        }
    }

    fn write_config(&mut self, offset: usize, size: usize, value: u64) -> Outcome {
        let fits = size <= 8 && offset.checked_add(size).is_some_and(|end| end <= CONFIG_BYTES);
        let (true, Ok(offset), Ok(len)) = (fits, offset.try_into(), size.try_into()) else {
            return Outcome::default();
        };
        let serial = self.session.config_write.serial.wrapping_add(1);
        self.session.config_write = ConfigWrite { serial, offset, len, bytes: value.to_le_bytes() };
        self.publish_and_hold()
    }

    fn accept(&mut self, offer: &Offer) -> Outcome {
        if offer.config != self.offer.config {
            for (index, word) in offer.config.as_chunks().0.iter().enumerate() {
                self.page.set(reg::CONFIG + 4 * index, u32::from_le_bytes(*word));
            }
            self.config_generation = self.config_generation.wrapping_add(1);
            self.page.set(reg::CONFIG_GENERATION, self.config_generation);
            if self.session.is_running() {
                self.set_interrupt_status(self.interrupt_status | reg::CONFIG_CHANGE);
            }
        }
        self.offer = *offer;
        self.show_registers();
        if offer.applied != self.session.generation {
            return Outcome::default();
        }
        self.waiting = false;
        self.is_lent = self.is_started();
        if offer.health == Health::SERVING { Outcome::default() } else { self.fail(Fault::Backend) }
    }

    fn fail(&mut self, fault: Fault) -> Outcome {
        let fault = self.first_fault(fault);
        if self.session.status & status::NEEDS_RESET != 0 {
            return Outcome { fault, ..Outcome::default() };
        }
        self.session.status |= status::NEEDS_RESET;
        if self.is_started() {
            self.set_interrupt_status(self.interrupt_status | reg::CONFIG_CHANGE);
        }
        Outcome { fault, ..self.publish() }
    }

    fn first_fault(&mut self, fault: Fault) -> Option<Fault> {
        (!core::mem::replace(&mut self.faulted, true)).then_some(fault)
    }

    fn publish(&mut self) -> Outcome {
        // Also after a fault, as the bridge then answers requests with errors.
        let running = self.is_started();
        self.is_lent |= running;
        self.live_rings = (0..MAX_QUEUES)
            .filter(|&queue| running && self.session.rings[queue].is_live())
            .fold(0, |bits, queue| bits | 1 << queue);
        self.session.generation = self.session.generation.wrapping_add(1);
        self.link.publish(&self.session);
        self.show_registers();
        Outcome { wake_bridge: self.link.raise(1 << CONTROL), ..Outcome::default() }
    }

    fn publish_and_hold(&mut self) -> Outcome {
        self.waiting = true;
        Outcome { hold: true, ..self.publish() }
    }

    fn set_interrupt_status(&mut self, bits: u32) {
        self.interrupt_status = bits;
        self.page.set(reg::INTERRUPT_STATUS, bits);
    }

    fn show_registers(&self) {
        let max = self.offer.queue_max.get(self.queue_sel).copied().unwrap_or(0);
        let ready = self.session.rings.get(self.queue_sel).map_or(0, |ring| ring.ready);
        let features = half(self.offered_features(), self.device_features_sel);
        self.page.set(reg::DEVICE_FEATURES, features);
        self.page.set(reg::QUEUE_NUM_MAX, max.into());
        self.page.set(reg::QUEUE_READY, ready);
        self.page.set(reg::STATUS, self.session.status);
    }
}

#[expect(clippy::cast_possible_truncation, reason = "taking 32 bits is the point")]
fn half(word: u64, index: u32) -> u32 {
    if index < 2 { (word >> (32 * index)) as u32 } else { 0 }
}

fn set_half(word: &mut u64, index: u32, value: u32) {
    if index < 2 {
        let shift = 32 * index;
        *word = *word & !(0xffff_ffff << shift) | u64::from(value) << shift;
    }
}
