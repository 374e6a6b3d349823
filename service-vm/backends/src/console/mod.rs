//! A console with one port (virtio 1.2, 5.3), whose other end is one TCP client at a time.

mod spool;

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;

use rustix::net::{SocketFlags, accept_with, sockopt};
use vmm_sys_util::epoll::EventSet;

use self::spool::Spool;
use crate::events::{ANONYMOUS, Events, would_block};
use crate::message::{MessageDevice, MessageQueue, publish};
use crate::{Confinement, Progress};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const QUEUE_COUNT: usize = 2;
const CONFIG_LEN: usize = 12;
const CHUNK_LEN: usize = 32 << 10;
/// With this many, new clients wait in the listener's queue until the guest has taken some input.
const MAX_FORMER_CLIENTS: usize = 8;
const CLIENT_TOKEN: u64 = 0;

pub struct Console {
    queues: [MessageQueue; QUEUE_COUNT],
    events: Events,
    listener: TcpListener,
    spool: Spool,
    client: Option<TcpStream>,
    /// The client has sent EOF. It may still be reading, but it gives way to the next.
    is_client_done: bool,
    /// Clients that have gone, oldest first, whose input the guest has yet to take.
    former_clients: VecDeque<TcpStream>,
}

impl Console {
    pub fn new(port: u16, spool: &Path) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        listener.set_nonblocking(true)?;
        // Clients inherit this.
        sockopt::set_tcp_nodelay(&listener, true)?;
        let events = Events::new()?;
        events.watch(&listener, EventSet::IN, ANONYMOUS)?;
        Ok(Self {
            queues: Default::default(),
            events,
            listener,
            spool: Spool::open(spool)?,
            client: None,
            is_client_done: false,
            former_clients: VecDeque::new(),
        })
    }

    fn has_room(&self) -> bool {
        self.former_clients.len() < MAX_FORMER_CLIENTS
    }

    fn accept(&mut self) -> io::Result<()> {
        if (self.client.is_none() || self.is_client_done)
            && self.has_room()
            && let Ok(client) = accept_with(&self.listener, SocketFlags::NONBLOCK)
        {
            self.dismiss_client()?;
            let wanted = EventSet::IN | EventSet::OUT | EventSet::READ_HANG_UP;
            self.events.watch(&client, wanted, CLIENT_TOKEN)?;
            (self.client, self.is_client_done) = (Some(client.into()), false);
        }
        Ok(())
    }

    fn dismiss_client(&mut self) -> io::Result<()> {
        let Some(client) = self.client.take() else { return Ok(()) };
        // One that left no input must not take up room, as the guest may never read.
        if matches!(client.peek(&mut [0]), Ok(1..)) {
            // This fails if the client has reset the connection already.
            let _ = client.shutdown(Shutdown::Write);
            self.events.watch(&client, EventSet::IN, ANONYMOUS)?;
            self.former_clients.push_back(client);
        }
        Ok(())
    }

    fn pass_input(&mut self) {
        let queue = &mut self.queues[RECEIVE];
        while let Some(client) = self.former_clients.front().or(self.client.as_ref())
            && let Some(message) = queue.pop_with_room(1)
        {
            if let Ok(len @ 1..) = message.receive_reply(client, 0..CHUNK_LEN) {
                queue.finish(message, len);
                continue;
            }
            queue.hold(message);
            if self.former_clients.pop_front().is_none() {
                break;
            }
        }
    }

    /// Returns whether the guest now waits for the client to read.
    fn spool_output(&mut self) -> io::Result<bool> {
        let queue = &mut self.queues[TRANSMIT];
        while let Some(mut message) = queue.pop() {
            let chunk = message.request(message.progress..message.progress + CHUNK_LEN);
            if self.client.is_some() && !self.spool.has_room_for(chunk.len()) {
                queue.hold(message);
                return Ok(true);
            }
            self.spool.append(&chunk)?;
            message.progress += chunk.len();
            if message.progress == message.request_len {
                queue.finish(message, 0);
            } else {
                queue.hold(message);
            }
        }
        Ok(false)
    }

    /// Returns whether the client took anything.
    fn send_output(&mut self) -> io::Result<bool> {
        let mut has_sent = false;
        while let Some(client) = &mut self.client {
            let chunk = self.spool.oldest(CHUNK_LEN)?;
            if chunk.is_empty() {
                break;
            }
            match client.write(&chunk) {
                // A write to a closed client succeeds, but on loopback the reset is back at once.
                Ok(len) if matches!(client.take_error(), Ok(None)) => {
                    self.spool.consume(len)?;
                    has_sent = true;
                }
                Err(error) if would_block(&error) => break,
                _ => self.dismiss_client()?,
            }
        }
        Ok(has_sent)
    }
}

impl MessageDevice for Console {
    const QUEUE_COUNT: usize = QUEUE_COUNT;

    fn queue(&mut self, index: usize) -> &mut MessageQueue {
        &mut self.queues[index]
    }

    fn config(&self) -> Vec<u8> {
        vec![0; CONFIG_LEN]
    }

    fn confinement(&self) -> Confinement {
        Confinement::CommonCallsAnd(&[
            libc::SYS_accept4,
            libc::SYS_sendto,
            libc::SYS_recvfrom,
            libc::SYS_getsockopt,
            libc::SYS_shutdown,
            libc::SYS_pread64,
            libc::SYS_pwrite64,
        ])
    }

    fn event_source(&self) -> RawFd {
        self.events.as_raw_fd()
    }

    fn work(&mut self) -> io::Result<Progress> {
        self.is_client_done |= self.events.take()?.iter().any(|event| {
            event.data() == CLIENT_TOKEN && event.event_set().contains(EventSet::READ_HANG_UP)
        });
        self.accept()?;
        let was_full = !self.has_room();
        self.pass_input();
        // No event announces a client that is waiting already.
        let has_made_room = was_full && self.has_room();
        let is_guest_waiting = self.spool_output()?;
        // Linux spins until its output is taken, so it is told before the client is.
        let progress = publish(&mut self.queues);
        let had_client = self.client.is_some();
        let has_sent = self.send_output()?;
        let has_lost_client = had_client && self.client.is_none();
        let can_go_on = has_made_room || has_lost_client || is_guest_waiting && has_sent;
        Ok(progress.or(Progress::more_if(can_go_on)))
    }
}
