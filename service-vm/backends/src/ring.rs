//! The device's side of a split virtqueue. Everything that is read here comes from the guest.
//!
//! `virtio-queue` walks the chains. The used ring is written here, because that crate publishes
//! each entry alone and ignores the driver's no-interrupt flag.

use std::num::Wrapping;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Address, Bytes, GuestAddress, GuestMemoryMmap};

use crate::buffers::{Buffers, MAX_SEGMENTS};
use crate::contiguous::Contiguous;
use crate::log;

pub const MAX_QUEUE_SIZE: u16 = 1024;

const INDEX_OFFSET: u64 = 2;
const ENTRIES_OFFSET: u64 = 4;
const AVAIL_ENTRY_LEN: u64 = 2;
const USED_ENTRY_LEN: u64 = 8;

pub(crate) struct Chain {
    pub head: u16,
    /// Absent if the chain is malformed, and then its buffers mean nothing.
    pub lengths: Option<Lengths>,
    /// The chain's last byte, if the device may write it. Not checked against the window.
    pub last_byte: Option<GuestAddress>,
    /// The first buffer that the device may write. Not checked against the window.
    first_writable: Option<(GuestAddress, usize)>,
}

impl Chain {
    /// The chain's lengths. A malformed chain is first cut down to its first writable buffer, or
    /// to nothing, so that a device whose reply starts with its status can report the failure.
    pub fn salvage(&self, buffers: &mut Buffers) -> Lengths {
        self.lengths.unwrap_or_else(|| {
            buffers.clear();
            self.first_writable.and_then(|(address, len)| buffers.push(address, len));
            Lengths { readable: 0, writable: buffers.len() }
        })
    }
}

/// The readable bytes come first. The sum fits in 32 bits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lengths {
    pub readable: usize,
    pub writable: usize,
}

pub struct Ring {
    queue: Queue,
    memory: Contiguous,
    call: Box<dyn Fn() + Send>,
    /// Chains that were popped and are not yet complete.
    outstanding: u16,
    next_used: Wrapping<u16>,
    published: Wrapping<u16>,
    wants_kick: bool,
    is_polled: bool,
    broken: bool,
}

impl Ring {
    /// `call` interrupts the guest.
    pub fn new(
        queue: Queue,
        memory: Arc<GuestMemoryMmap>,
        call: impl Fn() + Send + 'static,
    ) -> Self {
        let next_used = Wrapping(queue.next_used());
        let mut ring = Self {
            queue,
            memory: Contiguous(memory),
            is_polled: false,
            call: Box::new(call),
            outstanding: 0,
            next_used,
            published: next_used,
            wants_kick: false,
            broken: false,
        };
        // Checked once, so that no later access to the ring itself can fail.
        if !ring.queue.is_valid(&ring.memory)
            || ring.queue.disable_notification(&ring.memory).is_err()
        {
            ring.abandon("it is outside the window");
        }
        ring
    }

    /// A ring of a link's session, from its first outstanding request.
    pub fn resume(
        ring: sel4_virt_sys::Ring,
        features: u64,
        memory: Arc<GuestMemoryMmap>,
        call: impl Fn() + Send + 'static,
    ) -> anyhow::Result<Self> {
        let used_index = GuestAddress(ring.used + INDEX_OFFSET);
        let next = u16::from_le(memory.load(used_index, Ordering::Acquire)?);
        let size = ring.size.try_into()?;
        let queue = Queue::try_from(QueueState {
            max_size: size,
            next_avail: next,
            next_used: next,
            event_idx_enabled: features & sel4_virt_sys::feature::EVENT_IDX != 0,
            size,
            ready: true,
            desc_table: ring.descriptors,
            avail_ring: ring.available,
            used_ring: ring.used,
        })?;
        Ok(Self::new(queue, memory, call))
    }

    /// The front end promises to follow every call with a kick.
    pub fn polled(self, is_polled: bool) -> Self {
        Self { is_polled, ..self }
    }

    /// The available index at which to resume: that of the first chain that is not complete.
    pub fn next_avail(&self) -> u16 {
        self.queue.next_avail().wrapping_sub(self.outstanding)
    }

    pub fn next_used(&self) -> u16 {
        self.next_used.0
    }

    pub(crate) fn size(&self) -> u16 {
        self.queue.size()
    }

    pub(crate) fn new_buffers(&self) -> Buffers {
        Buffers::new(self.memory.0.clone())
    }

    /// Whether the driver can add nothing until a chain completes.
    pub(crate) fn is_full(&self) -> bool {
        self.outstanding == self.size()
    }

    /// Takes no more chains until the driver resets the queue.
    pub(crate) fn abandon(&mut self, reason: &str) {
        if !std::mem::replace(&mut self.broken, true) {
            log(format_args!("ignoring a queue until the guest resets it: {reason}"));
        }
    }

    /// For a request that cannot be told of its failure. If it were completed, the driver would
    /// read whatever its status held before, and zero means success.
    pub(crate) fn abandon_unanswerable(&mut self) {
        self.abandon("a request has no place for its status");
    }

    /// Takes the next chain and appends its bytes to `buffers`.
    pub(crate) fn pop(&mut self, buffers: &mut Buffers) -> Option<Chain> {
        if self.broken || self.is_full() {
            return None;
        }
        let Ok(mut available) = self.queue.iter(&self.memory) else {
            self.abandon("the available index is out of range");
            return None;
        };
        let chain = walk(available.next()?, buffers);
        self.outstanding += 1;
        if chain.head >= self.size() {
            self.abandon("a chain starts outside the descriptor table");
            return None;
        }
        if std::mem::take(&mut self.wants_kick) {
            let _ = self.queue.disable_notification(&self.memory);
        }
        Some(chain)
    }

    /// As [`Self::pop`], but if there is no chain then the driver will kick for the next.
    pub(crate) fn pop_or_ask_for_kick(&mut self, buffers: &mut Buffers) -> Option<Chain> {
        let chain = self.pop(buffers);
        if chain.is_some() || self.wants_kick || self.broken {
            return chain;
        }
        self.wants_kick = true;
        // A chain that was added before the driver saw our request comes with no kick.
        let raced = self.queue.enable_notification(&self.memory).ok()?;
        raced.then(|| self.pop(buffers))?
    }

    /// Completes the oldest outstanding chain. The driver sees nothing before [`Self::publish`].
    pub(crate) fn complete(&mut self, head: u16, written: usize) {
        let position = u64::from(self.next_used.0 % self.size());
        let entry = [head.into(), u32::try_from(written).unwrap_or(u32::MAX)].map(u32::to_le);
        let _ = self.memory.write_obj(entry, self.used(ENTRIES_OFFSET + position * USED_ENTRY_LEN));
        self.next_used += 1;
        self.outstanding -= 1;
    }

    /// Shows the driver all completions at once, and interrupts it if it asked for that.
    pub(crate) fn publish(&mut self) {
        if self.expose().is_some_and(|old| self.interrupt_since(old)) {
            self.await_promised_kick();
        }
    }

    /// After a call on a polled device, spares the driver its own kicks.
    pub(crate) fn await_promised_kick(&mut self) {
        if self.is_polled && std::mem::take(&mut self.wants_kick) {
            // With EVENT_IDX, an index that the driver has already passed.
            let event = self.used(ENTRIES_OFFSET + u64::from(self.size()) * USED_ENTRY_LEN);
            let passed = self.queue.next_avail().wrapping_sub(1).to_le();
            let _ = self.memory.store(passed, event, Ordering::Relaxed);
            let _ = self.queue.disable_notification(&self.memory);
        }
    }

    /// The first half of [`Self::publish`]. Returns the former used index, if it has moved.
    pub(crate) fn expose(&mut self) -> Option<Wrapping<u16>> {
        if self.published == self.next_used {
            return None;
        }
        // Release: the entries and their data come before the index that covers them.
        let index = self.next_used.0.to_le();
        let _ = self.memory.store(index, self.used(INDEX_OFFSET), Ordering::Release);
        Some(std::mem::replace(&mut self.published, self.next_used))
    }

    /// The second half of [`Self::publish`]. True if it called.
    pub(crate) fn interrupt_since(&self, old: Wrapping<u16>) -> bool {
        // Either the driver sees the new index, or we see that it went to sleep.
        fence(Ordering::SeqCst);
        let wanted = if self.queue.event_idx_enabled() {
            let event = self.load_avail(ENTRIES_OFFSET + u64::from(self.size()) * AVAIL_ENTRY_LEN);
            Wrapping(event) - old < self.published - old
        } else {
            u32::from(self.load_avail(0)) & VRING_AVAIL_F_NO_INTERRUPT == 0
        };
        if wanted {
            (self.call)();
        }
        wanted
    }

    fn used(&self, offset: u64) -> GuestAddress {
        GuestAddress(self.queue.used_ring() + offset)
    }

    fn load_avail(&self, offset: u64) -> u16 {
        let address = GuestAddress(self.queue.avail_ring() + offset);
        self.memory.load(address, Ordering::Relaxed).map_or(0, u16::from_le)
    }
}

/// Goes on past a bad buffer, so that the device can still find where to report the error.
fn walk(descriptors: DescriptorChain<&Contiguous>, buffers: &mut Buffers) -> Chain {
    let head = descriptors.head_index();
    let segment_limit = buffers.segment_count() + MAX_SEGMENTS;
    let mut lengths = Lengths::default();
    let (mut first_writable, mut last_byte) = (None, None);
    let (mut sound, mut ended) = (true, false);
    for descriptor in descriptors.take(MAX_SEGMENTS) {
        let len = descriptor.len() as usize;
        ended = !descriptor.has_next();
        if len == 0 {
            continue;
        }
        sound = sound && buffers.push(descriptor.addr(), len).is_some();
        if descriptor.is_write_only() {
            lengths.writable += len;
            first_writable.get_or_insert((descriptor.addr(), len));
            last_byte = descriptor.addr().checked_add(u64::from(descriptor.len()) - 1);
        } else {
            lengths.readable += len;
            sound &= lengths.writable == 0;
            last_byte = None;
        }
    }
    // The iterator hides loops and bad links by ending early.
    sound &= ended && buffers.segment_count() <= segment_limit;
    Chain {
        head,
        lengths: sound.then_some(lengths),
        last_byte: last_byte.filter(|_| ended),
        first_writable,
    }
}
