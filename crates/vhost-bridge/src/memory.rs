//! The bridge's mapping of a window. The guest can change any byte of it at any time.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use anyhow::{Context, Result};
use sel4_virt_sys::{Ring, Window};
use vhost::VhostUserMemoryRegionInfo;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap};

/// Where the index lies in an available or a used ring.
const INDEX_OFFSET: u64 = 2;

pub struct Memory {
    pub window: Window,
    pub guest: Arc<GuestMemoryMmap>,
    /// The only entry of a backend's memory table.
    pub region: VhostUserMemoryRegionInfo,
}

impl Memory {
    pub fn map(file: &File, window: Window) -> Result<Self> {
        let file = Some(FileOffset::new(file.try_clone()?, 0));
        let mapping =
            GuestRegionMmap::from_range(GuestAddress(window.base), window.size.try_into()?, file)
                .context("cannot map the window")?;
        let region = VhostUserMemoryRegionInfo::from_guest_region(&mapping)?;
        Ok(Self { window, guest: Arc::new(GuestMemoryMmap::from_regions(vec![mapping])?), region })
    }

    /// Translates an address in a ring that has been checked.
    pub fn user_address(&self, guest_address: u64) -> u64 {
        self.region.userspace_addr + (guest_address - self.window.base)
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
