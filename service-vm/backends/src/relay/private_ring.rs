//! The ring that a relay's backend is given, with the relay as its driver. It lies outside the
//! window, so a guest cannot change a request once that has been checked and paid for.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;

use anyhow::Result;
use sel4_virt_sys::Ring;
use virtio_bindings::virtio_ring::{
    VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_USED_F_NO_NOTIFY,
};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::contiguous::Contiguous;

/// Each part has this much room, which is enough for the largest queue's.
const PART_BYTES: u64 = 512 << 10;
const DESCRIPTOR_BYTES: u32 = 16;
const INDEX_OFFSET: u64 = 2;
const ENTRIES_OFFSET: u64 = 4;
/// For the indirect tables of all outstanding requests.
const TABLE_ENTRIES: u64 = 8192;

/// A buffer that lies in the window.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub address: u64,
    pub len: u32,
    pub is_writable: bool,
}

/// How many descriptors, and entries of indirect tables, had been handed out at some time.
/// Requests end in order, so both are used in rotation.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    descriptors: u64,
    entries: u64,
}

pub struct PrivateRing {
    memory: Contiguous,
    ring: Ring,
    uses_tables: bool,
    taken: Mark,
    added: u16,
    published: u16,
    collected: u16,
}

impl PrivateRing {
    /// How much memory one needs.
    pub const BYTES: u64 = 4 * PART_BYTES;

    /// The parts of one that starts at `base`. The indirect tables follow them.
    pub fn layout(base: u64, size: u32) -> Ring {
        let [descriptors, available, used] = [0, 1, 2].map(|part| base + part * PART_BYTES);
        Ring { size, ready: 1, descriptors, available, used }
    }

    /// `ring` is a [layout](Self::layout) whose indexes are zero.
    pub fn new(memory: Arc<GuestMemoryMmap>, ring: Ring, uses_tables: bool) -> Self {
        let (memory, taken) = (Contiguous(memory), Mark::default());
        Self { memory, ring, uses_tables, taken, added: 0, published: 0, collected: 0 }
    }

    pub(super) fn mark(&self) -> Mark {
        self.taken
    }

    pub(super) fn can_ever_hold(&self, segments: usize) -> bool {
        self.uses_tables || segments <= self.ring.size as usize
    }

    /// Returns the request's head, or none if there is no room while all since `oldest` is in use.
    pub(super) fn add(&mut self, segments: &[Segment], oldest: Mark) -> Result<Option<u16>> {
        let (count, size) = (segments.len() as u64, u64::from(self.ring.size));
        let needs_table = self.uses_tables && count > 1;
        let mut table = self.taken.entries;
        if needs_table && table % TABLE_ENTRIES + count > TABLE_ENTRIES {
            table = table.next_multiple_of(TABLE_ENTRIES);
        }
        let (descriptors, entries) = if needs_table { (1, count) } else { (count, 0) };
        let end =
            Mark { descriptors: self.taken.descriptors + descriptors, entries: table + entries };
        if end.descriptors - oldest.descriptors > size
            || end.entries - oldest.entries > TABLE_ENTRIES
        {
            return Ok(None);
        }
        let head = self.taken.descriptors % size;
        if needs_table {
            let table = entry(self.ring.used + PART_BYTES, table % TABLE_ENTRIES);
            self.write_chain(segments, table.0, 0, count)?;
            let (len, flags) = (u32::try_from(count)? * DESCRIPTOR_BYTES, VRING_DESC_F_INDIRECT);
            let pointer = Descriptor::new(table.0, len, flags.try_into()?, 0);
            self.memory.write_obj(pointer, entry(self.ring.descriptors, head))?;
        } else {
            self.write_chain(segments, self.ring.descriptors, head, size)?;
        }
        let head = u16::try_from(head)?;
        self.memory
            .write_obj(head.to_le(), self.entry_address(self.ring.available, self.added, 2))?;
        (self.taken, self.added) = (end, self.added.wrapping_add(1));
        Ok(Some(head))
    }

    /// From the index `first` on, in a table that wraps around after `size` entries.
    fn write_chain(&self, segments: &[Segment], table: u64, first: u64, size: u64) -> Result<()> {
        let last = first + segments.len() as u64 - 1;
        for (index, segment) in (first..).zip(segments) {
            let direction = if segment.is_writable { VRING_DESC_F_WRITE } else { 0 };
            let flags = direction | if index == last { 0 } else { VRING_DESC_F_NEXT };
            let next = u16::try_from((index + 1) % size)?;
            let descriptor = Descriptor::new(segment.address, segment.len, flags.try_into()?, next);
            self.memory.write_obj(descriptor, entry(table, index % size))?;
        }
        Ok(())
    }

    /// Shows the backend what has been added. True if it needs a kick.
    pub(super) fn publish(&mut self) -> Result<bool> {
        if std::mem::replace(&mut self.published, self.added) == self.added {
            return Ok(false);
        }
        let index = GuestAddress(self.ring.available + INDEX_OFFSET);
        self.memory.store(self.added.to_le(), index, Release)?;
        // The backend either sees the new index, or has asked for a kick.
        fence(SeqCst);
        let flags = u16::from_le(self.memory.load(GuestAddress(self.ring.used), Acquire)?);
        Ok(u32::from(flags) & VRING_USED_F_NO_NOTIFY == 0)
    }

    /// The head of a request that the backend has finished, and how much it wrote.
    pub(super) fn collect(&mut self) -> Result<Option<[u32; 2]>> {
        let end = self.memory.load(GuestAddress(self.ring.used + INDEX_OFFSET), Acquire)?;
        if self.collected == u16::from_le(end) {
            return Ok(None);
        }
        let used: [u32; 2] =
            self.memory.read_obj(self.entry_address(self.ring.used, self.collected, 8))?;
        self.collected = self.collected.wrapping_add(1);
        Ok(Some(used.map(u32::from_le)))
    }

    fn entry_address(&self, part: u64, index: u16, bytes: u64) -> GuestAddress {
        GuestAddress(part + ENTRIES_OFFSET + u64::from(index) % u64::from(self.ring.size) * bytes)
    }
}

fn entry(table: u64, index: u64) -> GuestAddress {
    GuestAddress(table + index * u64::from(DESCRIPTOR_BYTES))
}
