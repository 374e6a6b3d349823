//! A managed guest's link to its manager, and the private copy of what that has loaded.

use core::sync::atomic::Ordering::Relaxed;

use sel4_virt_sys::{CONTROL, End, Link};
use vm_config::{MAX_CMDLINE_BYTES, Management};
use vm_control::signature::{Hashes, PARTS};
use vm_control::{Desk, Order, Refusal, Report};

use crate::Signals;
use crate::boot::Images;

pub struct Slot<'a> {
    config: &'a Management,
    link: End<'a, Report, Order>,
    desk: &'a Desk,
    /// No VM maps it, so what is checked is what runs.
    store: &'a mut [u8],
    lens: [usize; PARTS],
    hashes: Hashes,
    serial: u32,
}

impl<'a> Slot<'a> {
    pub fn new(
        config: &'a Management,
        link: &'a Link,
        desk: &'a Desk,
        store: &'a mut [u8],
    ) -> Self {
        let link: End<Report, Order> = link.vmm_end();
        // An order from before this VMM started is not for it.
        let serial = link.read().map_or(0, |order| order.serial);
        Self { config, link, desk, store, lens: [0; _], hashes: Hashes::default(), serial }
    }

    pub(crate) fn next_order(&mut self, peers: u32) -> Option<Order> {
        if peers >> self.config.peer & 1 == 0 || self.link.take() == 0 {
            return None;
        }
        self.link
            .read()
            .ok()
            .filter(|order| core::mem::replace(&mut self.serial, order.serial) != order.serial)
    }

    pub(crate) fn answer(&self, report: &Report, host: &mut impl Signals) {
        self.link.publish(report);
        self.link.raise(1 << CONTROL);
        host.wake_peer(self.config.peer);
    }

    pub(crate) fn unload(&mut self) {
        (self.lens, self.hashes) = Default::default();
    }

    pub(crate) fn load(&mut self, order: &Order) -> Result<(), Refusal> {
        let (part, len) = (order.part as usize, order.len as usize);
        if self.store.is_empty() {
            return Err(Refusal::LoadingForbidden);
        } else if part >= PARTS
            || len > Desk::STAGING_BYTES
            || self.lens[part + 1..].iter().any(|&len| len != 0)
        {
            return Err(Refusal::Malformed);
        }
        let piece = self.store[self.lens.iter().sum()..].get_mut(..len).ok_or(Refusal::NoRoom)?;
        let (words, rest) = piece.as_chunks_mut();
        let mut staged = self.desk.staging.iter().map(|word| word.load(Relaxed).to_ne_bytes());
        words.iter_mut().zip(&mut staged).for_each(|(word, bytes)| *word = bytes);
        rest.iter_mut().zip(staged.flatten()).for_each(|(to, byte)| *to = byte);
        self.lens[part] += len;
        if self.config.key.is_some() {
            self.hashes.update(part, piece);
        }
        Ok(())
    }

    pub(crate) fn images(&self) -> Images<'_> {
        let (kernel, rest) = self.store.split_at(self.lens[0]);
        Images { kernel, initrd: &rest[..self.lens[1]] }
    }

    /// The command line, if what has been loaded may run.
    pub(crate) fn admit(&self, signature: &[u8; 64]) -> Result<&str, Refusal> {
        if self.store.is_empty() {
            return Err(Refusal::LoadingForbidden);
        } else if self.config.key.is_some_and(|key| !self.hashes.are_signed(&key, signature)) {
            return Err(Refusal::BadSignature);
        }
        let cmdline = &self.store[self.lens[0] + self.lens[1]..][..self.lens[2]];
        let cmdline =
            Some(cmdline).filter(|text| text.len() <= MAX_CMDLINE_BYTES && !text.contains(&0));
        cmdline.and_then(|text| str::from_utf8(text).ok()).ok_or(Refusal::BadCommandLine)
    }
}
