//! A queue as a series of messages, for devices that take one at a time and may have to wait.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, RawFd};

use zerocopy::FromBytes;

use crate::buffers::{Buffers, Position};
use crate::{Confinement, DeviceModel, Progress, Ring};

/// How many messages a queue gives out between two calls of [`publish`].
pub const BATCH: usize = 256;

/// A well-formed chain: a request from the guest, then room for a reply. Either may be empty.
pub struct Message {
    head: u16,
    buffers: Buffers,
    pub request_len: usize,
    pub reply_room: usize,
    /// How many bytes the device has dealt with so far.
    pub progress: usize,
}

impl Message {
    /// The start of the request, if it is long enough.
    pub fn header<T: FromBytes>(&self) -> Option<T> {
        T::read_from_bytes(&self.request(0..size_of::<T>())).ok()
    }

    /// As much of `range` as the request has.
    pub fn request(&self, range: Range<usize>) -> Vec<u8> {
        self.buffers.to_vec(range.start..range.end.min(self.request_len))
    }

    /// Writes as much of the reply as fits at `offset`, and returns how much that is.
    pub fn reply_at(&self, offset: usize, bytes: &[u8]) -> usize {
        self.buffers.write(self.request_len + offset, bytes);
        bytes.len().min(self.reply_room.saturating_sub(offset))
    }

    /// Writes a part of the request to a stream, without a copy.
    pub fn send_request(&self, stream: impl AsFd, range: Range<usize>) -> io::Result<usize> {
        self.buffers.write_to(stream.as_fd(), range.start..range.end.min(self.request_len))
    }

    /// Reads a part of the reply from a stream, without a copy.
    pub fn receive_reply(&self, stream: impl AsFd, range: Range<usize>) -> io::Result<usize> {
        let range = self.request_len + range.start..self.request_len + range.end;
        self.buffers.read_from(stream.as_fd(), range)
    }

    /// Writes a part of the request to a file, without a copy.
    pub fn store_request(
        &self,
        file: impl AsFd,
        range: Range<usize>,
        position: Position,
    ) -> io::Result<usize> {
        self.buffers.store(file.as_fd(), range.start..range.end.min(self.request_len), position)
    }

    /// Reads a part of the reply from a file, without a copy.
    pub fn load_reply(
        &self,
        file: impl AsFd,
        range: Range<usize>,
        offset: u64,
    ) -> io::Result<usize> {
        let range = self.request_len + range.start..self.request_len + range.end;
        self.buffers.load(file.as_fd(), range, offset)
    }
}

/// While it is stopped, it has no messages.
#[derive(Default)]
pub struct MessageQueue {
    ring: Option<Ring>,
    held: Option<Message>,
    popped: usize,
}

impl MessageQueue {
    fn start(&mut self, ring: Ring) {
        *self = Self { ring: Some(ring), ..Self::default() };
    }

    /// A message that is held stays in the ring, for whoever resumes it.
    fn stop(&mut self) -> Option<Ring> {
        let mut ring = std::mem::take(self).ring?;
        ring.publish();
        Some(ring)
    }

    pub fn is_started(&self) -> bool {
        self.ring.is_some()
    }

    /// The next message, unless the batch is over. Malformed chains are completed empty.
    pub fn pop(&mut self) -> Option<Message> {
        let ring = self.ring.as_mut()?;
        while self.popped < BATCH {
            if self.held.is_some() {
                self.popped += 1;
                return self.held.take();
            }
            let mut buffers = ring.new_buffers();
            let chain = ring.pop_or_ask_for_kick(&mut buffers)?;
            self.popped += 1;
            let Some(lengths) = chain.lengths else {
                ring.complete(chain.head, 0);
                continue;
            };
            let (request_len, reply_room) = (lengths.readable, lengths.writable);
            return Some(Message {
                head: chain.head,
                buffers,
                request_len,
                reply_room,
                progress: 0,
            });
        }
        None
    }

    /// As [`Self::pop`], but messages with less room for a reply are completed empty.
    pub fn pop_with_room(&mut self, room: usize) -> Option<Message> {
        loop {
            match self.pop()? {
                message if message.reply_room < room => self.finish(message, 0),
                message => return Some(message),
            }
        }
    }

    /// Makes the message that was popped last the next one again.
    pub fn hold(&mut self, message: Message) {
        self.held = Some(message);
    }

    pub fn finish(&mut self, message: Message, reply_len: usize) {
        if let Some(ring) = &mut self.ring {
            ring.complete(message.head, reply_len);
        }
    }

    pub fn answer(&mut self, message: Message, reply: &[u8]) {
        let len = message.reply_at(0, reply);
        self.finish(message, len);
    }

    /// Shows the driver what is finished, and begins a new batch.
    pub fn publish(&mut self) -> Progress {
        self.ring.iter_mut().for_each(Ring::publish);
        Progress::more_if(std::mem::take(&mut self.popped) == BATCH)
    }
}

/// Ends the batch on each queue, in order.
pub fn publish<'a>(queues: impl IntoIterator<Item = &'a mut MessageQueue>) -> Progress {
    queues.into_iter().fold(Progress::Idle, |progress, queue| progress.or(queue.publish()))
}

/// A device whose queues are all [`MessageQueue`]s, which are started and stopped for it.
///
/// A method without a comment is that of [`DeviceModel`].
pub trait MessageDevice: Send + 'static {
    const QUEUE_COUNT: usize;
    const WAITS_FOR_IO: bool = false;

    /// The queue with an index below [`Self::QUEUE_COUNT`].
    fn queue(&mut self, index: usize) -> &mut MessageQueue;

    /// Takes the features that the driver accepted, before a queue starts.
    fn accept_features(&mut self, _features: u64) {}

    /// The last chance to finish messages of a queue that is about to stop.
    fn before_stop(&mut self, _queue: usize) -> io::Result<()> {
        Ok(())
    }

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8>;

    fn write_config(&mut self, _offset: usize, _bytes: &[u8]) {}

    fn confinement(&self) -> Confinement;

    fn event_source(&self) -> RawFd;

    fn work(&mut self) -> io::Result<Progress>;
}

impl<D: MessageDevice> DeviceModel for D {
    const WAITS_FOR_IO: bool = <D as MessageDevice>::WAITS_FOR_IO;

    fn queue_count(&self) -> usize {
        D::QUEUE_COUNT
    }

    fn features(&self) -> u64 {
        MessageDevice::features(self)
    }

    fn config(&self) -> Vec<u8> {
        MessageDevice::config(self)
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8]) {
        MessageDevice::write_config(self, offset, bytes);
    }

    fn confinement(&self) -> Confinement {
        MessageDevice::confinement(self)
    }

    fn event_source(&self) -> RawFd {
        MessageDevice::event_source(self)
    }

    fn start(&mut self, queue: usize, ring: Ring, features: u64) -> io::Result<()> {
        self.accept_features(features);
        self.queue(queue).start(ring);
        Ok(())
    }

    fn stop(&mut self, queue: usize) -> io::Result<Option<Ring>> {
        self.before_stop(queue)?;
        Ok(self.queue(queue).stop())
    }

    fn work(&mut self) -> io::Result<Progress> {
        MessageDevice::work(self)
    }
}
