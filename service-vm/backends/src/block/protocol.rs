//! What the engine needs from a device type, and the checked work that it gets.

use std::ops::Range;

use super::Image;
use crate::buffers::Buffers;
use crate::ring::Chain;

/// The format of a device type's requests. A value is what one request needs for its answer.
pub trait Protocol: Sized {
    /// Checks a chain from the guest. A request that is refused or needs no I/O has no operation.
    /// `None` means that the chain has no place for an answer, and must not be completed.
    fn parse(
        chain: &Chain,
        buffers: &mut Buffers,
        image: &Image,
    ) -> Option<(Self, Option<Operation>)>;

    /// Writes the answer, and returns how many bytes the guest got in all.
    fn report(self, buffers: &Buffers, outcome: Result<(), Failure>) -> usize;
}

/// Each range of the disk comes from [`Image::range`].
pub enum Operation {
    Transfer(Transfer),
    Flush,
    Erase { disk: Range<u64>, unmap: bool },
}

pub struct Transfer {
    pub direction: Direction,
    /// Bytes of the chain.
    pub data: Range<usize>,
    /// As many bytes of the image.
    pub disk: Range<u64>,
    /// A write that must be on the media when it completes.
    pub durable: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy)]
pub enum Failure {
    Io,
    Unsupported,
}
