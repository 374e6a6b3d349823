//! The events of a service VM: its guests' kicks and its real devices' interrupts, and in the
//! other direction its calls.
//!
//! A service VM *polls*: it finds events in shared memory whenever it is idle, and waits for more
//! in a hypercall, which saves the two exits of each injected interrupt. When it has called a guest
//! on its own core it also *dozes*: its devices stay masked and that guest's kicks do not wake it,
//! so that the guest can finish its batch. With a core to itself it *spins* before it waits, and
//! *watches* its guests' queues meanwhile, so that they do not kick.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use sel4_virt_sys::{CONTROL, EventPage, Health, Link, Offer};
use vm_config::Served;
use zerocopy::FromZeros;

use crate::{Kernel, set_bits};

/// A VM that was too busy to poll is interrupted for this many ticks before it may try again.
const INTERRUPTED_TICKS: u32 = 16;

pub struct Events<'a> {
    page: &'a EventPage,
    links: Vec<(&'a Link, &'a Served)>,
    /// Our own copies, as the VM can write the whole page.
    raised: u32,
    masked: u32,
    is_polling: bool,
    ticks_since_wait: u32,
    doze_until: Option<u64>,
}

impl<'a> Events<'a> {
    pub fn new(page: &'a EventPage, links: Vec<(&'a Link, &'a Served)>) -> Self {
        Self {
            page,
            links,
            raised: 0,
            masked: 0,
            is_polling: false,
            ticks_since_wait: 0,
            doze_until: None,
        }
    }

    pub(crate) fn reset(&mut self) {
        (self.raised, self.masked) = (0, 0);
        let EventPage { raised, taken, finished, .. } = self.page;
        [raised, taken, finished].iter().for_each(|word| word.store(0, Relaxed));
        for (link, _) in &self.links {
            link.bridge_end().set_dozing(false);
            link.bridge_end().set_watching(false);
        }
        self.doze_until = None;
        self.stop_polling();
    }

    pub(crate) fn raise(&mut self, interrupts: u32) {
        self.raised ^= interrupts & !self.masked;
        self.masked |= interrupts;
        self.page.raised.store(self.raised, Release);
    }

    pub(crate) fn is_polling(&self) -> bool {
        self.is_polling
    }

    fn set_polling(&mut self, is_polling: bool) {
        self.is_polling = is_polling;
        self.page.polling.store(is_polling.into(), Relaxed);
    }

    /// Until the VM next waits. True if it needs an interrupt now.
    pub(crate) fn stop_polling(&mut self) -> bool {
        let was_polling = self.is_polling;
        self.ticks_since_wait = 0;
        self.set_polling(false);
        was_polling && self.may_have_missed()
    }

    /// The VM's timer has fired. True if it needs an interrupt, as it has been too busy to look.
    pub(crate) fn tick(&mut self) -> bool {
        if self.page.has_idled.load(Relaxed) != 0 {
            self.page.has_idled.store(0, Relaxed);
            self.ticks_since_wait = 0;
        }
        if self.is_polling || self.ticks_since_wait != 0 {
            self.ticks_since_wait += 1;
        }
        if self.ticks_since_wait > INTERRUPTED_TICKS {
            // Interrupts and doorbells can by themselves keep a VM from ever being idle.
            self.ticks_since_wait = 1;
        }
        let was_polling = self.is_polling;
        self.set_polling(self.ticks_since_wait == 1);
        was_polling && !self.is_polling && self.may_have_missed()
    }

    /// The VM is idle. True if it may sleep.
    pub(crate) fn wait(&mut self, kernel: &impl Kernel) -> bool {
        self.ticks_since_wait = 0;
        self.set_polling(true);
        if self.are_pending() {
            return false;
        }
        let called = self.called_peers();
        for (link, _) in
            self.links.iter().filter(|(_, it)| it.shares_core && called >> it.peer & 1 != 0)
        {
            link.bridge_end().set_dozing(true);
            self.doze_until.get_or_insert_with(|| crate::end_of_batch(kernel));
        }
        true
    }

    pub(crate) fn wake_at(&self) -> u64 {
        self.page.wake_at.load(Relaxed)
    }

    pub(crate) fn doze_until(&self) -> u64 {
        self.doze_until.unwrap_or(u64::MAX)
    }

    pub(crate) fn stop_dozing(&mut self, kernel: &mut impl Kernel) {
        if self.doze_until.take().is_some() {
            self.links.iter().for_each(|(link, _)| link.bridge_end().set_dozing(false));
            self.unmask_finished(kernel);
        }
    }

    /// True if the VM has yet to take an interrupt or a kick.
    pub(crate) fn are_pending(&self) -> bool {
        self.page.taken.load(Relaxed) != self.raised
            || self.links.iter().any(|(link, _)| link.front_end().has_untaken())
    }

    /// A VM that was watching when it became busy gets no kicks until it is told to stop.
    fn may_have_missed(&self) -> bool {
        self.are_pending() || self.links.iter().any(|(link, _)| link.front_end().is_peer_watching())
    }

    /// Passes on what the VM has left for us.
    pub(crate) fn flush(&mut self, kernel: &mut impl Kernel) {
        if self.doze_until.is_none() {
            self.unmask_finished(kernel);
        }
        set_bits(self.called_peers()).for_each(|peer| kernel.wake_peer_last(peer));
    }

    /// In place of a bridge that has gone for good, answers each device that has stopped running.
    pub(crate) fn confirm_resets(&self, kernel: &mut impl Kernel) {
        for (link, served) in self.links.iter().filter(|(_, served)| served.is_device) {
            let bridge = link.bridge_end();
            bridge.take();
            let Some(session) = bridge.read().ok().filter(|it| !it.is_running()) else { continue };
            let applied = session.generation;
            bridge.publish(&Offer { applied, health: Health::FAILED, ..Offer::new_zeroed() });
            bridge.raise(1 << CONTROL);
            kernel.wake_peer(served.peer);
        }
    }

    fn unmask_finished(&mut self, kernel: &mut impl Kernel) {
        let finished = self.masked & !(self.raised ^ self.page.finished.load(Acquire));
        self.masked &= !finished;
        set_bits(finished).for_each(|index| kernel.unmask_passthrough(index));
    }

    fn called_peers(&self) -> u32 {
        let called = self.links.iter().filter(|(link, _)| link.bridge_end().has_untaken());
        called.fold(0, |peers, (_, served)| peers | 1 << served.peer)
    }
}
