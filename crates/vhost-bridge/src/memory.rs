//! The bridge's mapping of a window. The guest can change any byte of it at any time.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use sel4_virt_sys::{MAX_QUEUES, Ring, Window, feature};
use vhost::VhostUserMemoryRegionInfo;
use virtio_queue::{Queue, QueueState};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap};

/// Where the index lies in an available or a used ring.
const INDEX_OFFSET: u64 = 2;
/// Holds the largest available ring in its first quarter, and the largest used ring in the rest.
const RING_BYTES: u64 = 512 << 10;

pub struct Memory {
    pub window: Window,
    pub guest: Arc<GuestMemoryMmap>,
    /// A backend's memory table: the window, and then any relays' rings.
    pub regions: Vec<VhostUserMemoryRegionInfo>,
}

impl Memory {
    pub fn map(file: &File, window: Window, is_relayed: bool) -> Result<Self> {
        let map = |file, base, size: u64| -> Result<_> {
            Ok(GuestRegionMmap::from_range(
                GuestAddress(base),
                size.try_into()?,
                Some(FileOffset::new(file, 0)),
            )?)
        };
        let mut mappings = vec![
            map(file.try_clone()?, window.base, window.size).context("cannot map the window")?,
        ];
        if is_relayed {
            let (rings, size) = (
                File::from(memfd_create("rings", MFdFlags::MFD_CLOEXEC)?),
                MAX_QUEUES as u64 * RING_BYTES,
            );
            rings.set_len(size)?;
            mappings.push(map(rings, window.base + window.size, size)?);
        }
        let regions = mappings
            .iter()
            .map(VhostUserMemoryRegionInfo::from_guest_region)
            .collect::<Result<_, _>>()?;
        Ok(Self { window, guest: Arc::new(GuestMemoryMmap::from_regions(mappings)?), regions })
    }

    /// An empty ring outside the window, over the descriptors of the guest's.
    pub fn private_ring(&self, queue: usize, guest: &Ring) -> Result<Ring> {
        let available = self.window.base + self.window.size + queue as u64 * RING_BYTES;
        let ring = Ring { available, used: available + RING_BYTES / 4, ..*guest };
        [ring.available, ring.used]
            .into_iter()
            .try_for_each(|part| self.guest.write_obj(0u32, GuestAddress(part)))?;
        Ok(ring)
    }

    /// The device's side of a ring that has been checked, from its first outstanding request.
    pub fn queue(&self, ring: &Ring, features: u64) -> Result<Queue> {
        let (size, next) = (ring.size.try_into()?, self.used_index(ring)?);
        Ok(Queue::try_from(QueueState {
            max_size: size,
            next_avail: next,
            next_used: next,
            event_idx_enabled: features & feature::EVENT_IDX != 0,
            size,
            ready: true,
            desc_table: ring.descriptors,
            avail_ring: ring.available,
            used_ring: ring.used,
        })?)
    }

    /// Translates an address in a ring that has been checked.
    pub fn user_address(&self, guest_address: u64) -> u64 {
        let region =
            &self.regions[usize::from(guest_address >= self.window.base + self.window.size)];
        region.userspace_addr + (guest_address - region.guest_phys_addr)
    }

    pub fn used_index(&self, ring: &Ring) -> Result<u16> {
        self.index(ring.used)
    }

    /// True if every request that the driver has made has been completed.
    pub fn is_idle(&self, ring: &Ring) -> bool {
        matches!((self.index(ring.used), self.index(ring.available)), (Ok(a), Ok(b)) if a == b)
    }

    fn index(&self, part: u64) -> Result<u16> {
        let address = GuestAddress(part.saturating_add(INDEX_OFFSET));
        Ok(u16::from_le(self.guest.load(address, Acquire)?))
    }
}
