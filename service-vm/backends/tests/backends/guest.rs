//! A guest for `trestle-backend`, which runs as it does in a service VM, under its seccomp filter.

use std::collections::HashMap;
use std::process::Command;

use fake_driver::rigs::wait_until;
use fake_driver::{Buffer, Driver, Window};
use vhost::vhost_user::Frontend;

use crate::daemon::{Events, Process};

const QUEUE_SIZE: u16 = 256;

pub fn backend(device: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_trestle-backend"));
    command.arg(device);
    command
}

pub struct Queue {
    pub driver: Driver,
    events: Events,
    reply_buffers: HashMap<u16, Option<Buffer>>,
}

impl Queue {
    /// Offers a chain with a descriptor for each part of the request, and one for any reply.
    pub fn offer(&mut self, request: &[&[u8]], reply_room: u32) {
        let window = &self.driver.window;
        let reply = (reply_room > 0).then(|| window.writable(reply_room));
        let chain: Vec<_> = request.iter().map(|part| window.readable(part)).chain(reply).collect();
        self.offer_chain(&chain);
    }

    pub fn offer_chain(&mut self, chain: &[Buffer]) {
        let reply = chain.last().copied().filter(|last| last.flags == fake_driver::WRITE);
        self.reply_buffers.insert(self.driver.add(chain), reply);
        if self.driver.must_kick() {
            self.events.kick.write(1).unwrap();
        }
    }

    pub fn try_reply(&mut self) -> Option<Vec<u8>> {
        let used = self.driver.take()?;
        let buffer = self.reply_buffers.remove(&used.head).unwrap();
        Some(
            buffer.map_or(Vec::new(), |it| self.driver.window.read(Buffer { len: used.len, ..it })),
        )
    }

    pub fn reply(&mut self) -> Vec<u8> {
        let mut reply = None;
        wait_until(|| {
            reply = self.try_reply();
            reply.is_some()
        });
        reply.unwrap()
    }

    pub fn ask(&mut self, request: &[&[u8]], reply_room: u32) -> Vec<u8> {
        self.offer(request, reply_room);
        self.reply()
    }
}

pub struct Guest<const QUEUES: usize> {
    pub backend: Process,
    pub queues: [Queue; QUEUES],
    _front_end: Frontend,
}

impl<const QUEUES: usize> Guest<QUEUES> {
    pub fn start(command: &mut Command) -> Self {
        let (backend, window) = (Process::spawn(command), Window::default());
        let mut front_end = backend.connect(&window);
        let queues = std::array::from_fn(|index| {
            let driver = Driver::new(&window, QUEUE_SIZE);
            let events = Events::start(&mut front_end, index, &driver);
            Queue { driver, events, reply_buffers: HashMap::new() }
        });
        Self { backend, queues, _front_end: front_end }
    }

    pub fn await_sleep(&self) {
        wait_until(|| self.backend.is_asleep());
    }

    pub fn power_off(mut self) {
        self.backend.terminate();
        assert!(self.backend.succeeds());
    }
}

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
