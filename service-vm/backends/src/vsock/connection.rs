//! One stream between a port in the guest and a Unix socket: its credit, and how it closes.

use std::io::Write;
use std::net::Shutdown;
use std::num::Wrapping;

use vmm_sys_util::epoll::EventSet;

use super::outflow::{BUFFER_LEN, Outflow};
use super::packet::{
    CREDIT_REQUEST, CREDIT_UPDATE, DATA, HEADER_LEN, Header, NO_RECEIVE, NO_SEND, Ports, REQUEST,
    RESPONSE, SHUTDOWN,
};
use crate::events::would_block;
use crate::message::Message;

/// Linux drops a packet with more.
const MAX_DATA_LEN: u32 = 64 << 10;
const CLOSED: u32 = NO_RECEIVE | NO_SEND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    OwesRequest,
    AwaitsResponse,
    OwesResponse,
    Open,
}

pub struct Connection {
    ports: Ports,
    phase: Phase,
    pub outflow: Outflow,
    /// The count of forwarded bytes that the guest last heard.
    announced: Wrapping<u32>,
    owes_credit: bool,
    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    guest_buffer_len: u32,
    may_be_readable: bool,
    has_read_all: bool,
    has_hung_up: bool,
    has_sent_eof: bool,
    /// The shutdown flags that each side has sent.
    guest_shutdown: u32,
    host_shutdown: u32,
}

impl Connection {
    pub fn to_guest(ports: Ports, outflow: Outflow) -> Self {
        Self {
            ports,
            phase: Phase::OwesRequest,
            outflow,
            announced: Wrapping(0),
            owes_credit: false,
            sent: Wrapping(0),
            guest_forwarded: Wrapping(0),
            guest_buffer_len: 0,
            may_be_readable: true,
            has_read_all: false,
            has_hung_up: false,
            has_sent_eof: false,
            guest_shutdown: 0,
            host_shutdown: 0,
        }
    }

    pub fn from_guest(ports: Ports, outflow: Outflow, request: &Header) -> Self {
        let guest_buffer_len = request.buffer_len.get();
        Self { phase: Phase::OwesResponse, guest_buffer_len, ..Self::to_guest(ports, outflow) }
    }

    pub fn notice(&mut self, events: EventSet) {
        self.may_be_readable |= events.contains(EventSet::IN);
        self.has_hung_up |= events.contains(EventSet::HANG_UP);
        self.flush();
    }

    fn flush(&mut self) {
        self.outflow.flush();
        if self.guest_shutdown & NO_SEND != 0 && self.outflow.is_empty() && !self.has_sent_eof {
            // Only once, as each shutdown raises an event on our own socket.
            self.has_sent_eof = true;
            let _ = self.outflow.socket.shutdown(Shutdown::Write);
        }
    }

    /// Takes a packet from the guest. `None` means that the connection is over.
    pub fn take_packet(&mut self, header: &Header, packet: &Message) -> Option<()> {
        self.guest_buffer_len = header.buffer_len.get();
        self.guest_forwarded = Wrapping(header.forwarded.get());
        match (self.phase, header.operation.get()) {
            (Phase::AwaitsResponse, RESPONSE) => {
                // The socket is empty, so this fails only if the caller has left. What it sent
                // before that is still delivered.
                let _ = self.outflow.socket.write(format!("OK {}\n", self.ports.guest).as_bytes());
                self.phase = Phase::Open;
            }
            (Phase::Open, DATA) if self.guest_shutdown & NO_SEND == 0 => {
                self.outflow.push(packet, header.len.get() as usize)?;
            }
            (Phase::Open, SHUTDOWN) => {
                self.guest_shutdown |= header.flags.get() & CLOSED;
                if self.guest_shutdown & NO_RECEIVE != 0 {
                    let _ = self.outflow.socket.shutdown(Shutdown::Read);
                }
                self.flush();
            }
            (Phase::Open, CREDIT_REQUEST) => self.owes_credit = true,
            (Phase::Open, CREDIT_UPDATE) => {}
            _ => return None,
        }
        (self.guest_shutdown != CLOSED).then_some(())
    }

    /// What to send to the guest next.
    pub fn next_operation(&self) -> Option<u16> {
        let unannounced = (self.outflow.forwarded - self.announced).0;
        match self.phase {
            Phase::OwesRequest => Some(REQUEST),
            Phase::OwesResponse => Some(RESPONSE),
            Phase::AwaitsResponse => None,
            Phase::Open if self.shutdown_flags() != self.host_shutdown => Some(SHUTDOWN),
            Phase::Open if self.may_send_data() => Some(DATA),
            // Linux never asks for credit, so it is given some well before it runs out.
            Phase::Open => {
                (self.owes_credit || unannounced >= BUFFER_LEN / 4).then_some(CREDIT_UPDATE)
            }
        }
    }

    /// Puts any data after the header's place in `buffer`. `None` means that there was none.
    pub fn next_packet(&mut self, buffer: &Message) -> Option<Header> {
        let operation = self.next_operation()?;
        let mut header = self.ports.header(operation);
        match operation {
            REQUEST => self.phase = Phase::AwaitsResponse,
            RESPONSE => self.phase = Phase::Open,
            SHUTDOWN => {
                self.host_shutdown = self.shutdown_flags();
                header.flags = self.host_shutdown.into();
            }
            DATA => header.len = self.read_data(buffer)?.into(),
            _ => {}
        }
        (self.announced, self.owes_credit) = (self.outflow.forwarded, false);
        (header.buffer_len, header.forwarded) = (BUFFER_LEN.into(), self.announced.0.into());
        Some(header)
    }

    fn read_data(&mut self, buffer: &Message) -> Option<u32> {
        let limit = self.credit().min(MAX_DATA_LEN) as usize;
        match buffer.receive_reply(&self.outflow.socket, HEADER_LEN..HEADER_LEN + limit) {
            Ok(len @ 1..) => {
                let len = u32::try_from(len).ok()?;
                self.sent += len;
                return Some(len);
            }
            Err(error) if would_block(&error) => self.may_be_readable = false,
            _ => self.has_read_all = true,
        }
        None
    }

    fn credit(&self) -> u32 {
        self.guest_buffer_len.saturating_sub((self.sent - self.guest_forwarded).0)
    }

    fn is_done_sending(&self) -> bool {
        self.has_read_all || self.guest_shutdown & NO_RECEIVE != 0
    }

    fn may_send_data(&self) -> bool {
        self.may_be_readable && !self.is_done_sending() && self.credit() > 0
    }

    fn shutdown_flags(&self) -> u32 {
        if self.has_hung_up && self.is_done_sending() {
            return CLOSED;
        }
        let send = if self.has_read_all { NO_SEND } else { 0 };
        send | if self.outflow.is_refused { NO_RECEIVE } else { 0 }
    }
}
