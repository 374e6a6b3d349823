//! What the daemon needs from a device.

use std::io;
use std::os::fd::RawFd;

use crate::{Confinement, Ring};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing is left until a kick or an edge on the event source.
    Idle,
    /// The batch ended with work left, which no event will announce.
    More,
}

impl Progress {
    pub(crate) fn more_if(is_work_left: bool) -> Self {
        if is_work_left { Self::More } else { Self::Idle }
    }

    pub(crate) fn or(self, other: Self) -> Self {
        Self::more_if(self == Self::More || other == Self::More)
    }
}

/// An error from any method means that the service VM's side has failed. No guest can cause one.
pub trait DeviceModel: Send + 'static {
    /// [`Self::work`] may take long, so the front end's pings are answered meanwhile.
    const WAITS_FOR_IO: bool = false;

    fn queue_count(&self) -> usize;

    /// The feature bits of this device type. The daemon adds those of the ring.
    fn features(&self) -> u64;

    /// The config space, or nothing if the front end supplies it.
    fn config(&self) -> Vec<u8>;

    /// Takes the driver's write to config space, which for most devices is read-only.
    fn write_config(&mut self, _offset: usize, _bytes: &[u8]) {}

    fn confinement(&self) -> Confinement {
        Confinement::CommonCallsAnd(&[])
    }

    /// A descriptor that calls for [`Self::work`] each time it becomes readable.
    fn event_source(&self) -> RawFd;

    /// Takes over a stopped queue, with the features that the driver accepted.
    fn start(&mut self, queue: usize, ring: Ring, features: u64) -> io::Result<()>;

    /// Finishes what is in flight and gives the ring back, if the queue was started.
    fn stop(&mut self, queue: usize) -> io::Result<Option<Ring>>;

    /// Does one bounded batch on every started queue.
    fn work(&mut self) -> io::Result<Progress>;
}

/// A mask of the given feature bits.
pub(crate) fn feature_mask(bits: &[u32]) -> u64 {
    bits.iter().fold(0, |mask, bit| mask | 1 << bit)
}
