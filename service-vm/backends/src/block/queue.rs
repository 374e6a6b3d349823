//! One queue's requests, which run side by side and complete in ring order.

use std::io;
use std::ops::Range;

use super::engine::Disk;
use super::protocol::{Direction, Failure, Operation, Protocol, Transfer};
use super::uring::{Route, Tag};
use crate::Ring;
use crate::buffers::Buffers;

/// The most requests that a queue runs at once. Others wait in the ring.
pub const DEPTH: u16 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteCache {
    /// A completed write outlives the service VM, and after a flush also a power cut.
    WriteBack,
    /// A completed write outlives a power cut.
    WriteThrough,
}

/// Work that would undo a direct write beside it, as the kernel writes whole blocks or extents.
enum Solo {
    Buffered(Transfer),
    /// A direct write, and the place at which to zero an extent first.
    FirstWrite(Transfer, u64),
    Erase {
        disk: Range<u64>,
        unmap: bool,
    },
}

/// A request has at most one operation in the kernel.
enum Stage {
    /// It holds the disk's barrier, and waits for all other I/O to end.
    AwaitingQuiet(Solo),
    Transferring(Transfer, Route),
    Syncing,
    Done(Result<(), Failure>),
}

const SUCCEEDED: Stage = Stage::Done(Ok(()));
const FAILED: Stage = Stage::Done(Err(Failure::Io));

struct Request<P> {
    head: u16,
    buffers: Buffers,
    protocol: Option<P>,
    stage: Stage,
}

pub struct RequestQueue<P> {
    pub ring: Ring,
    number: u16,
    cache: WriteCache,
    /// A circle, in which `running` requests from `oldest` on are in flight.
    requests: Vec<Request<P>>,
    depth: u16,
    oldest: u16,
    running: u16,
    /// Accepting ended before the ring was empty, so no kick has been asked for.
    throttled: bool,
}

impl<P: Protocol> RequestQueue<P> {
    pub fn new(number: u16, ring: Ring, cache: WriteCache) -> Self {
        let depth = ring.size().min(DEPTH);
        let unused =
            |_| Request { head: 0, buffers: ring.new_buffers(), protocol: None, stage: FAILED };
        let requests = (0..depth).map(unused).collect();
        Self { ring, number, cache, requests, depth, oldest: 0, running: 0, throttled: false }
    }

    pub fn can_accept_more(&self, disk: &Disk) -> bool {
        self.throttled && self.has_room(disk)
    }

    pub fn is_drained(&self) -> bool {
        self.running == 0 && !self.throttled
    }

    /// Starts as many new requests as there is room for.
    pub fn accept(&mut self, disk: &mut Disk) -> io::Result<()> {
        while self.has_room(disk) {
            let index = (self.oldest + self.running) % self.depth;
            let request = &mut self.requests[usize::from(index)];
            request.buffers.clear();
            let Some(chain) = self.ring.pop_or_ask_for_kick(&mut request.buffers) else { break };
            let Some((protocol, operation)) = P::parse(&chain, &mut request.buffers, &disk.image)
            else {
                self.ring.abandon_unanswerable();
                break;
            };
            self.running += 1;
            request.head = chain.head;
            request.protocol = Some(protocol);
            self.requests[usize::from(index)].stage = match operation {
                Some(operation) => self.begin(index, operation, disk)?,
                None => SUCCEEDED,
            };
        }
        self.throttled = !self.has_room(disk);
        Ok(())
    }

    /// Starts the request that holds the barrier. Nothing else may be in the kernel.
    pub fn start_alone(&mut self, index: u16, disk: &mut Disk) -> io::Result<()> {
        let Stage::AwaitingQuiet(solo) = self.take_stage(index) else {
            unreachable!("the barrier's holder waits until it is in the kernel");
        };
        self.requests[usize::from(index)].stage = match solo {
            Solo::Buffered(transfer) => {
                disk.counters.buffered_transfers += 1;
                self.start_transfer(index, transfer, Route::Buffered, disk)?
            }
            Solo::FirstWrite(transfer, place) => {
                disk.barrier = None;
                disk.counters.zeroing_attempts += 1;
                disk.image.zero_extent_at(place);
                self.start_transfer(index, transfer, Route::Direct, disk)?
            }
            Solo::Erase { disk: range, unmap } => {
                disk.barrier = None;
                Stage::Done(disk.image.erase(range, unmap))
            }
        };
        Ok(())
    }

    /// Takes the result of a request's operation.
    pub fn finish(&mut self, index: u16, result: io::Result<usize>, disk: &mut Disk) {
        self.requests[usize::from(index)].stage = match self.take_stage(index) {
            Stage::Transferring(transfer, route) => {
                if route == Route::Buffered {
                    disk.barrier = None;
                }
                let is_whole = result.is_ok_and(|len| len == transfer.data.len());
                if is_whole && transfer.durable {
                    disk.image.written.insert(transfer.disk);
                }
                if is_whole { SUCCEEDED } else { FAILED }
            }
            Stage::Syncing if result.is_ok() => SUCCEEDED,
            _ => FAILED,
        };
    }

    /// Completes finished requests, up to the first that is not.
    pub fn retire(&mut self, disk: &mut Disk) {
        while let request = &mut self.requests[usize::from(self.oldest)]
            && let Stage::Done(outcome) = request.stage
            && let Some(protocol) = request.protocol.take()
        {
            self.ring.complete(request.head, protocol.report(&request.buffers, outcome));
            self.oldest = (self.oldest + 1) % self.depth;
            self.running -= 1;
            disk.counters.completed_requests += 1;
        }
    }

    fn has_room(&self, disk: &Disk) -> bool {
        self.running < self.depth && disk.barrier.is_none()
    }

    fn tag(&self, request: u16) -> Tag {
        Tag { queue: self.number, request }
    }

    fn buffers(&self, index: u16) -> &Buffers {
        &self.requests[usize::from(index)].buffers
    }

    fn take_stage(&mut self, index: u16) -> Stage {
        std::mem::replace(&mut self.requests[usize::from(index)].stage, FAILED)
    }

    fn begin(&self, index: u16, operation: Operation, disk: &mut Disk) -> io::Result<Stage> {
        Ok(match operation {
            Operation::Transfer(Transfer { disk: range, .. })
            | Operation::Erase { disk: range, .. }
                if range.is_empty() =>
            {
                SUCCEEDED
            }
            Operation::Transfer(transfer) => {
                let segments = self.buffers(index).segments(transfer.data.clone());
                if !disk.image.takes_direct_io(transfer.disk.start, segments) {
                    self.await_quiet(index, Solo::Buffered(transfer), disk)
                } else if transfer.direction == Direction::Write
                    && let Some(place) = disk.image.place_to_zero(&transfer.disk)
                {
                    self.await_quiet(index, Solo::FirstWrite(transfer, place), disk)
                } else {
                    self.start_transfer(index, transfer, Route::Direct, disk)?
                }
            }
            Operation::Flush if disk.image.read_only => SUCCEEDED,
            Operation::Flush => {
                disk.counters.flushes += 1;
                disk.uring.sync_data(self.tag(index))?;
                Stage::Syncing
            }
            Operation::Erase { disk: range, unmap } => {
                self.await_quiet(index, Solo::Erase { disk: range, unmap }, disk)
            }
        })
    }

    fn await_quiet(&self, index: u16, solo: Solo, disk: &mut Disk) -> Stage {
        disk.barrier = Some(self.tag(index));
        Stage::AwaitingQuiet(solo)
    }

    fn start_transfer(
        &self,
        index: u16,
        mut transfer: Transfer,
        route: Route,
        disk: &mut Disk,
    ) -> io::Result<Stage> {
        transfer.durable = transfer.direction == Direction::Write
            && (transfer.durable
                || self.cache == WriteCache::WriteThrough
                // The page cache ends with the service VM.
                || route == Route::Buffered
                || disk.image.write_needs_sync(&transfer.disk));
        disk.counters.durable_writes += u64::from(transfer.durable);
        disk.uring.transfer(self.tag(index), &transfer, self.buffers(index), route)?;
        Ok(Stage::Transferring(transfer, route))
    }
}
