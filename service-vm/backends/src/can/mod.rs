//! A CAN controller (virtio 1.4, device 36) on a SocketCAN interface.

mod backlog;
mod bus;
mod frame;

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use vmm_sys_util::epoll::EventSet;
use zerocopy::little_endian::U16;

use self::backlog::Backlog;
use self::bus::Bus;
use self::frame::{FEATURE_CLASSIC, FEATURE_FD, FEATURE_REMOTE, Frame, MAX_VIRTIO_LEN};
use crate::events::{ANONYMOUS, Events, would_block};
use crate::message::{BATCH, MessageDevice, MessageQueue, publish};
use crate::{Confinement, Progress, log};

const TRANSMIT: usize = 0;
const RECEIVE: usize = 1;
const CONTROL: usize = 2;
const QUEUE_COUNT: usize = 3;
const CONFIG_LEN: usize = 2;

const START: u16 = 0x0201;
const STOP: u16 = 0x0202;
const OK: u8 = 0;
const NOT_OK: u8 = 1;

/// No event says when an interface's full queue has room again.
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

pub struct Can {
    queues: [MessageQueue; QUEUE_COUNT],
    events: Events,
    bus: Bus,
    accepted_features: u64,
    is_running: bool,
    backlog: Backlog,
}

impl Can {
    pub fn new(interface: &str) -> io::Result<Self> {
        let (bus, events) = (Bus::open(interface)?, Events::new()?);
        events.watch(&bus.socket, EventSet::IN, ANONYMOUS)?;
        Ok(Self {
            queues: Default::default(),
            events,
            bus,
            accepted_features: 0,
            is_running: false,
            backlog: Backlog::default(),
        })
    }

    fn control(&mut self) {
        while let Some(message) = self.queues[CONTROL].pop() {
            let result = match message.header().map(U16::get) {
                Some(START) => {
                    self.is_running = true;
                    OK
                }
                Some(STOP) => {
                    self.is_running = false;
                    self.backlog.clear();
                    OK
                }
                _ => NOT_OK,
            };
            self.queues[CONTROL].answer(message, &[result]);
        }
    }

    fn transmit(&mut self) -> io::Result<()> {
        let queue = &mut self.queues[TRANSMIT];
        while let Some(message) = queue.pop() {
            let frame = Frame::from_virtio(&message.request(0..MAX_VIRTIO_LEN))
                .filter(|frame| self.is_running && frame.is_allowed_by(self.accepted_features));
            match frame.map(|frame| self.bus.socket.write(&frame.to_socket())) {
                Some(Ok(_)) => queue.answer(message, &[OK]),
                Some(Err(error))
                    if would_block(&error) || error.raw_os_error() == Some(libc::ENOBUFS) =>
                {
                    queue.hold(message);
                    return self.events.wake_by(Instant::now() + RETRY_INTERVAL);
                }
                _ => queue.answer(message, &[NOT_OK]),
            }
        }
        Ok(())
    }

    fn read_bus(&mut self) -> io::Result<Progress> {
        let mut bytes = [0; libc::CANFD_MTU];
        for _ in 0..BATCH {
            match self.bus.socket.read(&mut bytes) {
                Ok(len) => {
                    if let Some(frame) = Frame::from_socket(&bytes[..len])
                        && self.is_running
                        && frame.is_allowed_by(self.accepted_features)
                    {
                        self.backlog.push(frame);
                    }
                }
                Err(error) if would_block(&error) => return Ok(Progress::Idle),
                // It is reported once, and the socket works again when the interface is up.
                Err(error) if error.kind() == io::ErrorKind::NetworkDown => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Progress::More)
    }

    fn deliver(&mut self) {
        let queue = &mut self.queues[RECEIVE];
        while let Some(frame) = self.backlog.oldest().map(Frame::to_virtio)
            && let Some(message) = queue.pop()
        {
            let fits = frame.len() <= message.reply_room;
            queue.answer(message, if fits { &frame } else { &[] });
            self.backlog.pop();
        }
    }
}

impl MessageDevice for Can {
    const QUEUE_COUNT: usize = QUEUE_COUNT;

    fn queue(&mut self, index: usize) -> &mut MessageQueue {
        &mut self.queues[index]
    }

    fn features(&self) -> u64 {
        FEATURE_CLASSIC | FEATURE_REMOTE | if self.bus.carries_fd { FEATURE_FD } else { 0 }
    }

    fn config(&self) -> Vec<u8> {
        vec![0; CONFIG_LEN]
    }

    fn confinement(&self) -> Confinement {
        Confinement::CommonCallsAnd(&[libc::SYS_timerfd_settime])
    }

    fn event_source(&self) -> RawFd {
        self.events.as_raw_fd()
    }

    fn accept_features(&mut self, features: u64) {
        self.accepted_features = features;
    }

    fn work(&mut self) -> io::Result<Progress> {
        self.events.take()?;
        let progress = self.read_bus()?;
        self.control();
        self.transmit()?;
        self.deliver();
        if let Some(news) = self.backlog.take_news() {
            log(format_args!("{news}"));
        }
        Ok(progress.or(publish(&mut self.queues)))
    }
}
