//! One queue's requests, which run side by side and complete in ring order.

use std::io;
use std::ops::Range;

use vm_memory::{Bytes, GuestAddress};

use super::extents::Epoch;
use super::request::{Direction, Request, Status};
use super::uring::Tag;
use super::{Disk, Image};
use crate::Ring;
use crate::buffers::Buffers;

/// The most requests that a queue runs at once. Others wait in the ring.
pub const DEPTH: u16 = 256;
const BOUNCE_LEN: usize = 128 << 10;

/// What is left of a read or write.
struct Transfer {
    direction: Direction,
    data: Range<usize>,
    disk: Range<u64>,
    /// The guest's buffers are misaligned, so the data goes piece by piece through ours.
    bounces: bool,
    /// How many bytes the guest gets in all.
    read_len: usize,
}

impl Transfer {
    /// The part that one operation moves.
    fn piece(&self) -> (usize, Range<u64>) {
        let len = if self.bounces { self.data.len().min(BOUNCE_LEN) } else { self.data.len() };
        (len, self.disk.start..self.disk.start + len as u64)
    }
}

/// A request has at most one operation in the kernel.
enum Stage {
    /// The bounce buffer belongs to the queue's oldest request.
    AwaitingBounce(Transfer),
    /// The epoch is that of a synchronous write.
    Transferring(Transfer, Option<Epoch>),
    Erasing {
        disk: Range<u64>,
        unmap: bool,
    },
    Syncing,
    /// With the number of data bytes that the guest got.
    Done(Status, usize),
}

const FAILED: Stage = Stage::Done(Status::IoError, 0);

struct Slot {
    head: u16,
    chain: Buffers,
    status: Option<GuestAddress>,
    stage: Stage,
}

pub struct RequestQueue {
    pub ring: Ring,
    number: u16,
    /// A circle, in which `running` slots from `oldest` on are in use.
    slots: Vec<Slot>,
    depth: u16,
    oldest: u16,
    running: u16,
    /// The slots ran out before the ring did, so no kick has been asked for.
    throttled: bool,
    bounce: Buffers,
}

impl RequestQueue {
    pub fn new(number: u16, ring: Ring) -> io::Result<Self> {
        let depth = ring.size().min(DEPTH);
        let slot = |_| Slot { head: 0, chain: ring.new_buffers(), status: None, stage: FAILED };
        let slots = (0..depth).map(slot).collect();
        let bounce = Buffers::private(BOUNCE_LEN)?;
        Ok(Self { ring, number, slots, depth, oldest: 0, running: 0, throttled: false, bounce })
    }

    pub fn can_accept_more(&self) -> bool {
        self.throttled && self.running < self.depth
    }

    /// Starts as many new requests as there are free slots.
    pub fn accept(&mut self, disk: &mut Disk) -> io::Result<()> {
        while self.running < self.depth {
            let index = (self.oldest + self.running) % self.depth;
            let slot = &mut self.slots[usize::from(index)];
            slot.chain.clear();
            let Some(chain) = self.ring.pop_or_ask_for_kick(&mut slot.chain) else { break };
            self.running += 1;
            slot.head = chain.head;
            slot.status = chain.last_byte;
            let lengths = chain.lengths.ok_or(Status::IoError);
            let stage = match lengths.and_then(|it| Request::parse(&slot.chain, it, &disk.image)) {
                Ok(request) => self.begin(index, request, disk)?,
                Err(status) => Stage::Done(status, 0),
            };
            self.slots[usize::from(index)].stage = stage;
        }
        self.throttled = self.running == self.depth;
        Ok(())
    }

    /// Takes the result of a request's operation, and starts its next one if it has any.
    pub fn advance(
        &mut self,
        index: u16,
        result: io::Result<usize>,
        disk: &mut Disk,
    ) -> io::Result<()> {
        let stage = std::mem::replace(&mut self.slots[usize::from(index)].stage, FAILED);
        self.slots[usize::from(index)].stage = match (stage, result) {
            (Stage::Transferring(transfer, epoch), Ok(len)) if len == transfer.piece().0 => {
                self.finish_piece(index, transfer, epoch, disk)?
            }
            (Stage::Erasing { disk: range, unmap }, result) => {
                self.finish_erasing(index, range, unmap, result, disk)?
            }
            (Stage::Syncing, Ok(_)) => Stage::Done(Status::Ok, 0),
            _ => FAILED,
        };
        Ok(())
    }

    /// Completes finished requests, up to the first that is not.
    pub fn retire(&mut self, disk: &mut Disk) -> io::Result<()> {
        while self.running > 0 {
            let slot = &mut self.slots[usize::from(self.oldest)];
            match std::mem::replace(&mut slot.stage, FAILED) {
                Stage::Done(status, len) => {
                    let byte = slot
                        .status
                        .and_then(|at| crate::contiguous::find(slot.chain.memory(), at, 1));
                    let told = byte.is_some_and(|byte| byte.write_obj(status as u8, 0).is_ok());
                    self.ring.complete(slot.head, len + usize::from(told));
                    self.oldest = (self.oldest + 1) % self.depth;
                    self.running -= 1;
                }
                Stage::AwaitingBounce(transfer) => {
                    let stage = self.start_piece(self.oldest, transfer, disk)?;
                    self.slots[usize::from(self.oldest)].stage = stage;
                    break;
                }
                unfinished => {
                    slot.stage = unfinished;
                    break;
                }
            }
        }
        Ok(())
    }

    fn tag(&self, slot: u16) -> Tag {
        Tag { queue: self.number, slot }
    }

    fn chain(&self, index: u16) -> &Buffers {
        &self.slots[usize::from(index)].chain
    }

    fn begin(&self, index: u16, request: Request, disk: &mut Disk) -> io::Result<Stage> {
        Ok(match request {
            Request::Transfer { disk: range, .. } | Request::Erase { disk: range, .. }
                if range.is_empty() =>
            {
                Stage::Done(Status::Ok, 0)
            }
            Request::Transfer { direction, data, disk: range } => {
                let bounces = !is_aligned(self.chain(index), data.clone(), &disk.image);
                let read_len = if direction == Direction::Read { data.len() } else { 0 };
                let transfer = Transfer { direction, data, disk: range, bounces, read_len };
                if bounces {
                    Stage::AwaitingBounce(transfer)
                } else {
                    self.start_piece(index, transfer, disk)?
                }
            }
            Request::Flush if disk.image.read_only => Stage::Done(Status::Ok, 0),
            Request::Flush => {
                disk.uring.sync_data(self.tag(index))?;
                Stage::Syncing
            }
            Request::GetId { data } => {
                let serial = &disk.image.serial[..data.len().min(disk.image.serial.len())];
                self.chain(index).write(data.start, serial);
                Stage::Done(Status::Ok, serial.len())
            }
            Request::Erase { disk: range, unmap } => {
                disk.image.written.begin_erasure(&range);
                disk.uring.erase(self.tag(index), &range, unmap)?;
                Stage::Erasing { disk: range, unmap }
            }
        })
    }

    fn start_piece(&self, index: u16, transfer: Transfer, disk: &mut Disk) -> io::Result<Stage> {
        let (len, range) = transfer.piece();
        let writes = transfer.direction == Direction::Write;
        let data = if transfer.bounces {
            if writes {
                let start = transfer.data.start;
                self.bounce.copy_from(0, self.chain(index), start..start + len);
            }
            (&self.bounce, 0..len)
        } else {
            (self.chain(index), transfer.data.clone())
        };
        let sync = writes && disk.image.write_needs_sync(&range);
        disk.uring.transfer(self.tag(index), transfer.direction, data, range.start, sync)?;
        Ok(Stage::Transferring(transfer, disk.image.written.epoch().filter(|_| sync)))
    }

    fn finish_piece(
        &self,
        index: u16,
        mut transfer: Transfer,
        epoch: Option<Epoch>,
        disk: &mut Disk,
    ) -> io::Result<Stage> {
        let (len, range) = transfer.piece();
        if transfer.bounces && transfer.direction == Direction::Read {
            self.chain(index).copy_from(transfer.data.start, &self.bounce, 0..len);
        }
        transfer.data.start += len;
        transfer.disk.start = range.end;
        disk.image.written.record_write(range, epoch);
        if transfer.data.is_empty() {
            return Ok(Stage::Done(Status::Ok, transfer.read_len));
        }
        self.start_piece(index, transfer, disk)
    }

    fn finish_erasing(
        &self,
        index: u16,
        range: Range<u64>,
        unmap: bool,
        result: io::Result<usize>,
        disk: &mut Disk,
    ) -> io::Result<Stage> {
        let unsupported =
            result.as_ref().is_err_and(|e| e.raw_os_error() == Some(libc::EOPNOTSUPP));
        // A hole reads as zeroes too, and more file systems can make one.
        if unsupported && !unmap {
            disk.uring.erase(self.tag(index), &range, true)?;
            return Ok(Stage::Erasing { disk: range, unmap: true });
        }
        disk.image.written.end_erasure();
        Ok(match result {
            // The change is to metadata, which is only in memory so far.
            Ok(_) => {
                disk.uring.sync_data(self.tag(index))?;
                Stage::Syncing
            }
            Err(_) if unsupported => Stage::Done(Status::Unsupported, 0),
            Err(_) => FAILED,
        })
    }
}

fn is_aligned(chain: &Buffers, data: Range<usize>, image: &Image) -> bool {
    chain.segments(data).all(|segment| {
        segment.iov_base.addr().is_multiple_of(image.memory_alignment as usize)
            && segment.iov_len.is_multiple_of(image.block_size as usize)
    })
}
