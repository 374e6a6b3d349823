//! The bridge's mapping of a window. The guest can change any byte of it at any time.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use anyhow::{Context, Result};
use backends::relay::PrivateRing;
use nix::sys::memfd::{MFdFlags, memfd_create};
use sel4_virt_sys::{Ring, Window};
use vhost::VhostUserMemoryRegionInfo;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap};

pub struct Memory {
    pub window: Window,
    pub window_file: File,
    private_rings: Option<File>,
    pub guest: Arc<GuestMemoryMmap>,
    /// A backend's memory table: the window, and then any relays' rings.
    pub regions: Vec<VhostUserMemoryRegionInfo>,
}

impl Memory {
    pub fn map(file: &File, window: Window, relayed_queues: usize) -> Result<Self> {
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
        let mut private_rings = None;
        if relayed_queues != 0 {
            let rings = File::from(memfd_create("rings", MFdFlags::MFD_CLOEXEC)?);
            let size = relayed_queues as u64 * PrivateRing::BYTES;
            rings.set_len(size)?;
            mappings.push(map(rings.try_clone()?, window.base + window.size, size)?);
            private_rings = Some(rings);
        }
        let regions = mappings
            .iter()
            .map(VhostUserMemoryRegionInfo::from_guest_region)
            .collect::<Result<_, _>>()?;
        let guest = Arc::new(GuestMemoryMmap::from_regions(mappings)?);
        Ok(Self { window, window_file: file.try_clone()?, private_rings, guest, regions })
    }

    /// An empty ring outside the window, with its file and its offset in that.
    pub fn private_ring(&self, queue: usize, size: u32) -> Result<(&File, u64, Ring)> {
        let offset = queue as u64 * PrivateRing::BYTES;
        let ring = PrivateRing::layout(self.window.base + self.window.size + offset, size);
        for part in [ring.available, ring.used] {
            self.guest.write_obj(0u32, GuestAddress(part))?;
        }
        Ok((self.private_rings.as_ref().context("the device is not relayed")?, offset, ring))
    }

    /// Translates an address in a ring that has been checked.
    pub fn user_address(&self, guest_address: u64) -> u64 {
        let region =
            &self.regions[usize::from(guest_address >= self.window.base + self.window.size)];
        region.userspace_addr + (guest_address - region.guest_phys_addr)
    }

    pub fn used_index(&self, ring: &Ring) -> Result<u16> {
        self.index(ring.used_index())
    }

    /// True if every request that the driver has made has been completed.
    pub fn is_idle(&self, ring: &Ring) -> bool {
        matches!((self.used_index(ring), self.index(ring.available_index())), (Ok(a), Ok(b)) if a == b)
    }

    fn index(&self, address: u64) -> Result<u16> {
        Ok(u16::from_le(self.guest.load(GuestAddress(address), Acquire)?))
    }
}
