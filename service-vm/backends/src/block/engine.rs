//! Runs the request queues of one disk.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use super::Image;
use super::protocol::Protocol;
use super::queue::{DEPTH, RequestQueue, WriteCache};
use super::uring::{Tag, Uring};
use crate::{Progress, Ring};

/// Totals since the device was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub completed_requests: u64,
    pub durable_writes: u64,
    pub flushes: u64,
    pub buffered_transfers: u64,
    pub zeroing_attempts: u64,
}

/// What all queues share.
pub struct Disk {
    pub image: Image,
    pub uring: Uring,
    /// A request that must run alone. While there is one, no queue takes requests.
    pub barrier: Option<Tag>,
    pub counters: Counters,
}

pub struct Engine<P> {
    disk: Disk,
    queues: Vec<Option<RequestQueue<P>>>,
    /// The queue after the one that raised the last barrier, so that no queue starves the others.
    first_to_accept: usize,
}

impl<P: Protocol> Engine<P> {
    pub fn new(image: Image, queue_count: u16) -> io::Result<Self> {
        let uring = Uring::new(&image, u32::from(queue_count) * u32::from(DEPTH))?;
        let disk = Disk { image, uring, barrier: None, counters: Counters::default() };
        Ok(Self { disk, queues: (0..queue_count).map(|_| None).collect(), first_to_accept: 0 })
    }

    pub fn image(&self) -> &Image {
        &self.disk.image
    }

    pub fn counters(&self) -> Counters {
        self.disk.counters
    }

    pub fn event_source(&self) -> RawFd {
        self.disk.uring.as_raw_fd()
    }

    /// Whether every request that the last [`Self::work`] could see in a ring is complete.
    pub fn is_drained(&self) -> bool {
        self.queues.iter().flatten().all(RequestQueue::is_drained)
    }

    pub fn start(&mut self, queue: usize, ring: Ring, cache: WriteCache) -> io::Result<()> {
        let number = u16::try_from(queue).map_err(io::Error::other)?;
        self.queues[queue] = Some(RequestQueue::new(number, ring, cache));
        Ok(())
    }

    pub fn stop(&mut self, queue: usize) -> io::Result<Option<Ring>> {
        // Every queue's I/O, as the kernel cancels what this thread submits if the thread ends.
        while self.disk.uring.is_busy() {
            self.disk.uring.wait()?;
            self.reap()?;
        }
        self.queues.iter_mut().flatten().for_each(|queue| queue.ring.publish());
        Ok(self.queues[queue].take().map(|queue| queue.ring))
    }

    pub fn work(&mut self) -> io::Result<Progress> {
        self.reap()?;
        let (last, first) = self.queues.split_at_mut(self.first_to_accept);
        for queue in first.iter_mut().chain(last).flatten() {
            queue.accept(&mut self.disk)?;
        }
        self.disk.uring.submit()?;
        // Some requests need no I/O, and some I/O finishes within the submission.
        self.reap()?;
        self.disk.uring.submit()?;

        let mut progress = Progress::Idle;
        for queue in self.queues.iter_mut().flatten() {
            queue.ring.publish();
            if queue.can_accept_more(&self.disk) {
                progress = Progress::More;
            }
        }
        Ok(progress)
    }

    /// Moves requests on by what the kernel has finished.
    fn reap(&mut self) -> io::Result<()> {
        while let Some((tag, result)) = self.disk.uring.next_completion() {
            if let Some(queue) = &mut self.queues[usize::from(tag.queue)] {
                queue.finish(tag.request, result, &mut self.disk);
            }
        }
        if let Some(tag) = self.disk.barrier
            && !self.disk.uring.is_busy()
            && let Some(queue) = &mut self.queues[usize::from(tag.queue)]
        {
            queue.start_alone(tag.request, &mut self.disk)?;
            self.first_to_accept = usize::from(tag.queue) + 1;
        }
        self.queues.iter_mut().flatten().for_each(|queue| queue.retire(&mut self.disk));
        Ok(())
    }
}
