//! A socket device (virtio 1.2, 5.10) whose streams end at Unix sockets in the service VM.

mod connection;
mod endpoint;
mod outflow;
mod packet;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Bound::{Excluded, Unbounded};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use vmm_sys_util::epoll::EventSet;
use zerocopy::IntoBytes;

use self::connection::Connection;
use self::endpoint::Endpoint;
use self::outflow::Outflow;
use self::packet::{HEADER_LEN, HOST_CID, Header, Ports, REQUEST, RESET, STREAM};
use crate::events::{ANONYMOUS, Events};
use crate::message::{Message, MessageDevice, MessageQueue, publish};
use crate::{Confinement, Progress};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
/// The third is for events, of which there are none without migration.
const QUEUE_COUNT: usize = 3;

const MAX_SOCKETS: usize = 256;
/// With this many owed, the guest's packets wait until it gives buffers for the answers.
const MAX_RESETS: usize = 256;
/// Connections to the guest come from ports that have this bit.
const EPHEMERAL_PORTS: u32 = 1 << 30;

/// Where the next packet for the guest comes from.
enum Sender {
    Resets,
    Connection(Ports),
}

pub struct Vsock {
    queues: [MessageQueue; QUEUE_COUNT],
    events: Events,
    guest_cid: u64,
    endpoint: Endpoint,
    connections: BTreeMap<Ports, Connection>,
    /// What is left to deliver from connections that the guest has closed.
    closing: Vec<Outflow>,
    resets: VecDeque<Header>,
    last_served: Ports,
    last_host_port: u32,
}

impl Vsock {
    pub fn new(guest_cid: u32, listen: &Path) -> io::Result<Self> {
        let events = Events::new()?;
        Ok(Self {
            queues: Default::default(),
            endpoint: Endpoint::listen(listen, &events)?,
            events,
            guest_cid: guest_cid.into(),
            connections: BTreeMap::new(),
            closing: Vec::new(),
            resets: VecDeque::new(),
            last_served: Ports::default(),
            last_host_port: 0,
        })
    }

    fn room(&self) -> usize {
        MAX_SOCKETS - self.connections.len() - self.closing.len() - self.endpoint.caller_count()
    }

    fn adopt(&self, socket: UnixStream, ports: Ports) -> io::Result<Outflow> {
        self.events.watch(&socket, EventSet::IN | EventSet::OUT, ports.token())?;
        Outflow::new(socket)
    }

    fn accept_callers(&mut self) -> io::Result<()> {
        for (socket, guest) in self.endpoint.accept(self.room(), &self.events)? {
            let ports = loop {
                self.last_host_port = (self.last_host_port + 1) % EPHEMERAL_PORTS;
                let ports = Ports { host: EPHEMERAL_PORTS | self.last_host_port, guest };
                if !self.connections.contains_key(&ports) {
                    break ports;
                }
            };
            let connection = Connection::to_guest(ports, self.adopt(socket, ports)?);
            self.connections.insert(ports, connection);
        }
        Ok(())
    }

    fn transmit(&mut self) -> io::Result<()> {
        while self.resets.len() < MAX_RESETS
            && let Some(packet) = self.queues[TRANSMIT].pop()
        {
            if let Some(header) = packet.header::<Header>()
                && header.source_cid == self.guest_cid
                && header.destination_cid == HOST_CID
            {
                self.route(&header, &packet)?;
            }
            self.queues[TRANSMIT].finish(packet, 0);
        }
        Ok(())
    }

    fn route(&mut self, header: &Header, packet: &Message) -> io::Result<()> {
        let ports = Ports { host: header.destination_port.get(), guest: header.source_port.get() };
        if header.socket_type == STREAM {
            let outcome = match self.connections.get_mut(&ports) {
                Some(connection) => connection.take_packet(header, packet),
                None => self.open(ports, header),
            };
            if outcome.is_some() {
                return Ok(());
            }
            self.close(ports)?;
        }
        if header.operation != RESET {
            self.resets
                .push_back(Header { socket_type: header.socket_type, ..ports.header(RESET) });
        }
        Ok(())
    }

    fn open(&mut self, ports: Ports, header: &Header) -> Option<()> {
        if header.operation != REQUEST || self.room() == 0 || ports.token() == ANONYMOUS {
            return None;
        }
        let outflow = self.adopt(self.endpoint.connect(ports.host).ok()?, ports).ok()?;
        self.connections.insert(ports, Connection::from_guest(ports, outflow, header));
        Some(())
    }

    fn close(&mut self, ports: Ports) -> io::Result<()> {
        if let Some(Connection { mut outflow, .. }) = self.connections.remove(&ports) {
            outflow.hand_over();
            if !outflow.is_empty() {
                self.events.watch(&outflow.socket, EventSet::OUT, ANONYMOUS)?;
                self.closing.push(outflow);
            }
        }
        Ok(())
    }

    /// Resets go first. Connections take turns, so that a busy one cannot starve the others.
    fn next_sender(&self) -> Option<Sender> {
        if !self.resets.is_empty() {
            return Some(Sender::Resets);
        }
        let later = self.connections.range((Excluded(self.last_served), Unbounded));
        let mut in_turn = later.chain(self.connections.range(..=self.last_served));
        in_turn.find_map(|(&ports, connection)| {
            connection.next_operation().map(|_| Sender::Connection(ports))
        })
    }

    fn next_packet(&mut self, sender: Sender, buffer: &Message) -> Option<Header> {
        match sender {
            Sender::Resets => self.resets.pop_front(),
            Sender::Connection(ports) => {
                self.last_served = ports;
                self.connections.get_mut(&ports)?.next_packet(buffer)
            }
        }
    }

    fn receive(&mut self) {
        while let Some(sender) = self.next_sender()
            && let Some(buffer) = self.queues[RECEIVE].pop_with_room(HEADER_LEN + 1)
        {
            match self.next_packet(sender, &buffer) {
                Some(mut header) => {
                    header.destination_cid = self.guest_cid.into();
                    buffer.reply_at(0, header.as_bytes());
                    self.queues[RECEIVE].finish(buffer, HEADER_LEN + header.len.get() as usize);
                }
                None => self.queues[RECEIVE].hold(buffer),
            }
        }
    }
}

impl MessageDevice for Vsock {
    const QUEUE_COUNT: usize = QUEUE_COUNT;

    fn queue(&mut self, index: usize) -> &mut MessageQueue {
        &mut self.queues[index]
    }

    fn config(&self) -> Vec<u8> {
        self.guest_cid.to_le_bytes().into()
    }

    fn confinement(&self) -> Confinement {
        Confinement::CommonCallsAnd(&[
            libc::SYS_socket,
            libc::SYS_connect,
            libc::SYS_accept4,
            libc::SYS_setsockopt,
            libc::SYS_sendto,
            libc::SYS_recvfrom,
            libc::SYS_shutdown,
        ])
    }

    fn event_source(&self) -> RawFd {
        self.events.as_raw_fd()
    }

    fn before_stop(&mut self, queue: usize) -> io::Result<()> {
        if queue == TRANSMIT {
            // The guest may have powered off straight after its last write.
            self.transmit()?;
            self.connections.values_mut().for_each(|connection| connection.outflow.hand_over());
        }
        Ok(())
    }

    fn work(&mut self) -> io::Result<Progress> {
        for event in self.events.take()? {
            if let Some(connection) = self.connections.get_mut(&Ports::from_token(event.data())) {
                connection.notice(event.event_set());
            }
        }
        self.closing.iter_mut().for_each(Outflow::flush);
        self.closing.retain(|outflow| !outflow.is_empty());
        self.transmit()?;

        self.accept_callers()?;
        let was_held_up = self.resets.len() == MAX_RESETS;
        self.receive();
        let can_go_on = was_held_up && self.resets.len() < MAX_RESETS
            || self.endpoint.may_have_more && self.room() > 0;
        Ok(publish(&mut self.queues).or(Progress::more_if(can_go_on)))
    }
}
