//! virtio-blk.

use anyhow::Result;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
};

use super::{Geometry, Protocol};
use crate::backend::{Backend, Config};

const SIZE_MAX_OFFSET: usize = 8;
const SEG_MAX_OFFSET: usize = 12;
const WRITEBACK_OFFSET: u32 = 32;
const HEADER_AND_STATUS_DESCRIPTORS: u32 = 2;

pub struct Block {
    pub request_bytes: Option<u32>,
}

impl Protocol for Block {
    fn features(&self, backend: u64) -> u64 {
        let caps = 1 << VIRTIO_BLK_F_SIZE_MAX | 1 << VIRTIO_BLK_F_SEG_MAX;
        // With CONFIG_WCE, Linux believes a daemon that reports no cache, and never flushes.
        backend & !(1 << VIRTIO_BLK_F_CONFIG_WCE) | self.request_bytes.map_or(0, |_| caps)
    }

    fn patch_config(&self, config: &mut Config, geometry: Geometry) {
        // Even through an indirect table, no chain may be longer than its queue (virtio 1.2, 2.7.5.3.1).
        let entries = u32::from(geometry.queue_entries);
        lower(config, SEG_MAX_OFFSET, entries.saturating_sub(HEADER_AND_STATUS_DESCRIPTORS).max(1));
        if let Some(request_bytes) = self.request_bytes {
            // Linux refuses a disk whose segments cannot hold a page.
            lower(config, SIZE_MAX_OFFSET, geometry.page_bytes);
            lower(config, SEG_MAX_OFFSET, request_bytes / geometry.page_bytes);
        }
    }

    /// The only writable field is the cache mode, which is not the guest's to choose.
    fn has_writable_config(&self) -> bool {
        false
    }

    /// A driver that declines FLUSH takes each completed write as durable (virtio 1.2, 5.2.6.2).
    fn accept(&self, features: u64, backend: &mut dyn Backend) -> Result<()> {
        let can_flush = features & 1 << VIRTIO_BLK_F_FLUSH != 0;
        let has_cache_switch = backend.features() & 1 << VIRTIO_BLK_F_CONFIG_WCE != 0;
        if !can_flush && has_cache_switch {
            backend.write_config(WRITEBACK_OFFSET, &[0])?;
        }
        Ok(())
    }
}

/// Lowers a limit in config space, where zero stands for none.
fn lower(config: &mut Config, offset: usize, cap: u32) {
    let word = &mut config.as_chunks_mut().0[offset / 4];
    let own = u32::from_le_bytes(*word);
    *word = if own == 0 { cap } else { own.min(cap) }.to_le_bytes();
}
