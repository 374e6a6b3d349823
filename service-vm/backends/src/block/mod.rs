//! virtio-blk over a raw image, with direct I/O straight into the window.

mod extents;
mod image;
mod queue;
mod request;
mod uring;

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, RawFd};

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ,
    VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_WRITE_ZEROES, virtio_blk_config,
};

pub use self::image::Image;
use self::queue::{DEPTH, RequestQueue};
use self::uring::{Tag, Uring};
use crate::device::feature_mask;
use crate::{DeviceModel, Progress, Ring};

const SECTOR: u32 = 512;
/// With the header and the status, a request fits a queue of 256 without an indirect table.
const SEG_MAX: u32 = 254;
/// 1 GiB, which bounds how long one discard or write-zeroes holds up its queue.
const MAX_ERASE_SECTORS: u32 = 1 << 21;
/// The usual file system block. Smaller discards free nothing.
const DISCARD_ALIGNMENT: u32 = 4096;

/// What all queues share.
struct Disk {
    image: Image,
    uring: Uring,
}

pub struct Block {
    disk: Disk,
    queue_count: u16,
    queues: Vec<Option<RequestQueue>>,
}

impl Block {
    pub fn new(image: Image, queue_count: u16) -> io::Result<Self> {
        let uring = Uring::new(&image.file, u32::from(queue_count) * u32::from(DEPTH))?;
        let queues = (0..queue_count).map(|_| None).collect();
        Ok(Self { disk: Disk { image, uring }, queue_count, queues })
    }

    pub fn image(&self) -> &Image {
        &self.disk.image
    }

    /// Moves requests on by what the kernel has finished.
    fn reap(&mut self) -> io::Result<()> {
        while let Some((Tag { queue, slot }, result)) = self.disk.uring.next_completion() {
            if let Some(queue) = &mut self.queues[usize::from(queue)] {
                queue.advance(slot, result, &mut self.disk)?;
            }
        }
        self.queues.iter_mut().flatten().try_for_each(|queue| queue.retire(&mut self.disk))
    }
}

impl DeviceModel for Block {
    fn queue_count(&self) -> usize {
        self.queues.len()
    }

    fn features(&self) -> u64 {
        let access: &[u32] = if self.disk.image.read_only {
            &[VIRTIO_BLK_F_RO]
        } else {
            &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES]
        };
        let always =
            [VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ];
        feature_mask(&always) | feature_mask(access)
    }

    fn config(&self) -> Vec<u8> {
        let image = &self.disk.image;
        let mut config = vec![0; size_of::<virtio_blk_config>()];
        macro_rules! set {
            ($field:ident, $value:expr) => {
                let bytes = $value.to_le_bytes();
                let offset = offset_of!(virtio_blk_config, $field);
                config[offset..offset + bytes.len()].copy_from_slice(&bytes);
            };
        }
        set!(capacity, image.len / u64::from(SECTOR));
        set!(seg_max, SEG_MAX);
        set!(blk_size, image.block_size);
        set!(num_queues, self.queue_count);
        set!(max_discard_sectors, MAX_ERASE_SECTORS);
        set!(max_discard_seg, 1u32);
        set!(discard_sector_alignment, DISCARD_ALIGNMENT / SECTOR);
        set!(max_write_zeroes_sectors, MAX_ERASE_SECTORS);
        set!(max_write_zeroes_seg, 1u32);
        set!(write_zeroes_may_unmap, 1u8);
        config
    }

    fn event_source(&self) -> RawFd {
        self.disk.uring.as_raw_fd()
    }

    fn start(&mut self, queue: usize, ring: Ring, _features: u64) -> io::Result<()> {
        let number = u16::try_from(queue).map_err(io::Error::other)?;
        self.queues[queue] = Some(RequestQueue::new(number, ring)?);
        Ok(())
    }

    fn stop(&mut self, queue: usize) -> io::Result<Option<Ring>> {
        // Every queue's I/O, as the kernel cancels what this thread submits if the thread ends.
        while self.disk.uring.is_busy() {
            self.disk.uring.wait()?;
            self.reap()?;
        }
        self.queues.iter_mut().flatten().for_each(|queue| queue.ring.publish());
        Ok(self.queues[queue].take().map(|queue| queue.ring))
    }

    fn work(&mut self) -> io::Result<Progress> {
        self.reap()?;
        for queue in self.queues.iter_mut().flatten() {
            queue.accept(&mut self.disk)?;
        }
        self.disk.uring.submit()?;
        // Some requests need no I/O, and some I/O finishes within the submission.
        self.reap()?;
        self.disk.uring.submit()?;

        let mut progress = Progress::Idle;
        for queue in self.queues.iter_mut().flatten() {
            queue.ring.publish();
            if queue.can_accept_more() {
                progress = Progress::More;
            }
        }
        Ok(progress)
    }
}
