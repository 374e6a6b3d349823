//! The disk as a virtio-blk device (virtio 1.2, 5.2).

mod request;

use std::io;
use std::mem::offset_of;
use std::os::fd::RawFd;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ,
    VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_TOPOLOGY, VIRTIO_BLK_F_WRITE_ZEROES,
    virtio_blk_config,
};

use self::request::BlockRequest;
pub use self::request::answer_if_get_id;
use super::engine::Engine;
use super::erasure::MAX_ERASE_BYTES;
use super::queue::WriteCache;
use super::{CONFINEMENT, Counters, Image, SECTOR};
use crate::device::feature_mask;
use crate::{Confinement, DeviceModel, Progress, Ring};

/// With the header and the status, a request fits a queue of 256 without an indirect table.
const SEG_MAX: u32 = 254;
const MAX_ERASE_SECTORS: u32 = MAX_ERASE_BYTES / SECTOR;
/// The usual file system block. Smaller discards free nothing.
const DISCARD_ALIGNMENT: u32 = 4096;

pub struct Block {
    engine: Engine<BlockRequest>,
    queue_count: u16,
}

impl Block {
    pub fn new(image: Image, queue_count: u16) -> io::Result<Self> {
        Ok(Self { engine: Engine::new(image, queue_count)?, queue_count })
    }

    pub fn image(&self) -> &Image {
        self.engine.image()
    }

    pub fn counters(&self) -> Counters {
        self.engine.counters()
    }
}

impl DeviceModel for Block {
    fn queue_count(&self) -> usize {
        self.queue_count.into()
    }

    fn features(&self) -> u64 {
        let access: &[u32] = if self.image().read_only {
            &[VIRTIO_BLK_F_RO]
        } else if self.image().can_erase_any_sector() {
            &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES]
        } else {
            // A discard is only a hint, so it does no harm that some are refused.
            &[VIRTIO_BLK_F_DISCARD]
        };
        let always = [
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_TOPOLOGY,
            VIRTIO_BLK_F_FLUSH,
            VIRTIO_BLK_F_MQ,
        ];
        feature_mask(&always) | feature_mask(access)
    }

    fn config(&self) -> Vec<u8> {
        let image = self.image();
        let mut config = vec![0; size_of::<virtio_blk_config>()];
        macro_rules! set {
            ($field:ident, $value:expr) => {
                let bytes = $value.to_le_bytes();
                let offset = offset_of!(virtio_blk_config, $field);
                config[offset..offset + bytes.len()].copy_from_slice(&bytes);
            };
        }
        set!(capacity, image.len() / u64::from(SECTOR));
        set!(seg_max, SEG_MAX);
        set!(blk_size, image.sector_size);
        set!(physical_block_exp, image.physical_block_exponent());
        set!(min_io_size, 1u16 << image.physical_block_exponent());
        set!(num_queues, self.queue_count);
        set!(max_discard_sectors, MAX_ERASE_SECTORS);
        set!(max_discard_seg, 1u32);
        set!(discard_sector_alignment, DISCARD_ALIGNMENT / SECTOR);
        set!(max_write_zeroes_sectors, MAX_ERASE_SECTORS);
        set!(max_write_zeroes_seg, 1u32);
        set!(write_zeroes_may_unmap, 1u8);
        config
    }

    fn confinement(&self) -> Confinement {
        CONFINEMENT
    }

    fn event_source(&self) -> RawFd {
        self.engine.event_source()
    }

    fn start(&mut self, queue: usize, ring: Ring, features: u64) -> io::Result<()> {
        // A driver that cannot flush takes a completed write to be durable (5.2.6.2).
        let can_flush = features & feature_mask(&[VIRTIO_BLK_F_FLUSH]) != 0;
        let cache = if can_flush { WriteCache::WriteBack } else { WriteCache::WriteThrough };
        self.engine.start(queue, ring, cache)
    }

    fn stop(&mut self, queue: usize) -> io::Result<Option<Ring>> {
        self.engine.stop(queue)
    }

    fn work(&mut self) -> io::Result<Progress> {
        self.engine.work()
    }
}
