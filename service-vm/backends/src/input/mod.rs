//! An input device (virtio 1.2, 5.8) that repeats one of the service VM's event devices.

mod description;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use self::description::{Description, EVENT_TYPES, MAX_ANSWER_LEN, describe};
use crate::events::would_block;
use crate::message::{BATCH, MessageDevice, MessageQueue, publish};
use crate::{Confinement, Progress};

const EVENTS: usize = 0;
const STATUS: usize = 1;
const QUEUE_COUNT: usize = 2;
const ANSWER_OFFSET: usize = 8;
const EV_SYN: u8 = 0;
/// Events that wait for the guest's buffers. Later ones stay with the kernel, until it drops them.
const MAX_BACKLOG: usize = 4096;

/// A type, a code and a value. The kernel's event is a time and then the same.
type Event = [u8; 8];
const KERNEL_EVENT_LEN: usize = size_of::<libc::input_event>();

pub struct Input {
    queues: [MessageQueue; QUEUE_COUNT],
    source: File,
    description: Description,
    /// `select` and `subsel`, as the driver last wrote them.
    selection: [u8; 2],
    backlog: VecDeque<Event>,
}

impl Input {
    pub fn new(device: &Path) -> io::Result<Self> {
        let source = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(device)?;
        Ok(Self {
            queues: Default::default(),
            description: describe(&source)?,
            source,
            selection: [0; 2],
            backlog: VecDeque::new(),
        })
    }

    /// Returns whether the source may have more.
    fn read_source(&mut self) -> io::Result<bool> {
        if self.backlog.len() + BATCH > MAX_BACKLOG {
            return Ok(true);
        }
        let mut bytes = [0; BATCH * KERNEL_EVENT_LEN];
        let len = match self.source.read(&mut bytes) {
            Err(error) if would_block(&error) => 0,
            result => result?,
        };
        // What is typed before the guest has a driver is not meant for it.
        if self.queues[EVENTS].is_started() {
            let events = bytes[..len].chunks(KERNEL_EVENT_LEN).filter_map(<[u8]>::last_chunk);
            let is_offered = |[kind, ..]: &Event| *kind == EV_SYN || EVENT_TYPES.contains(kind);
            self.backlog.extend(events.copied().filter(is_offered));
        }
        Ok(len == bytes.len())
    }
}

impl MessageDevice for Input {
    const QUEUE_COUNT: usize = QUEUE_COUNT;

    fn queue(&mut self, index: usize) -> &mut MessageQueue {
        &mut self.queues[index]
    }

    fn config(&self) -> Vec<u8> {
        let answer = self.description.get(&self.selection).map_or(&[][..], Vec::as_slice);
        let mut config = self.selection.to_vec();
        config.push(answer.len().try_into().unwrap_or(0));
        config.resize(ANSWER_OFFSET, 0);
        config.extend(answer);
        config.resize(ANSWER_OFFSET + MAX_ANSWER_LEN, 0);
        config
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8]) {
        for (field, &byte) in self.selection.iter_mut().skip(offset).zip(bytes) {
            *field = byte;
        }
    }

    fn confinement(&self) -> Confinement {
        Confinement::CommonCallsAnd(&[])
    }

    fn event_source(&self) -> RawFd {
        self.source.as_raw_fd()
    }

    fn work(&mut self) -> io::Result<Progress> {
        let has_more = self.read_source()?;
        let queue = &mut self.queues[EVENTS];
        while let Some(event) = self.backlog.front()
            && let Some(message) = queue.pop_with_room(event.len())
        {
            queue.answer(message, event);
            self.backlog.pop_front();
        }
        while let Some(message) = self.queues[STATUS].pop() {
            self.queues[STATUS].finish(message, 0);
        }
        Ok(publish(&mut self.queues).or(Progress::more_if(has_more && self.backlog.is_empty())))
    }
}
