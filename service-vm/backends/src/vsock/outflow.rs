//! The Unix socket of a connection, and the guest's bytes that it has not yet taken.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use rustix::net::sockopt::set_socket_send_buffer_size;

use super::packet::HEADER_LEN;
use crate::events::would_block;
use crate::message::Message;

/// The guest's credit: the most that can be waiting here.
pub const BUFFER_LEN: u32 = 192 << 10;
/// Linux doubles this, and by default allows 416 KiB. The rest is kept for [`Outflow::hand_over`].
const SOCKET_BUFFER_LEN: usize = 80 << 10;

pub struct Outflow {
    pub socket: UnixStream,
    backlog: VecDeque<u8>,
    pub forwarded: Wrapping<u32>,
    /// The other end takes no more, so bytes are discarded.
    pub is_refused: bool,
}

impl Outflow {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        set_socket_send_buffer_size(&socket, SOCKET_BUFFER_LEN)?;
        Ok(Self { socket, backlog: VecDeque::new(), forwarded: Wrapping(0), is_refused: false })
    }

    pub fn is_empty(&self) -> bool {
        self.backlog.is_empty()
    }

    /// Takes a packet's data. Fails if the packet is short, or if the guest had no credit for it.
    pub fn push(&mut self, packet: &Message, len: usize) -> Option<()> {
        let end = HEADER_LEN + len;
        if end > packet.request_len || self.backlog.len() + len > BUFFER_LEN as usize {
            return None;
        }
        let mut start = HEADER_LEN;
        if self.is_empty() {
            start += self.account(packet.send_request(&self.socket, start..end), len);
        }
        self.backlog.extend(&packet.request(start..end));
        Some(())
    }

    pub fn flush(&mut self) {
        while !self.is_empty() {
            let (oldest, _) = self.backlog.as_slices();
            let (result, offered) = (self.socket.write(oldest), oldest.len());
            match self.account(result, offered) {
                0 => return,
                len => drop(self.backlog.drain(..len)),
            }
        }
    }

    /// Moves the backlog into the kernel, which delivers it even after this process has ended.
    pub fn hand_over(&mut self) {
        if !self.is_empty() && set_socket_send_buffer_size(&self.socket, 1 << 20).is_ok() {
            self.flush();
        }
    }

    /// How many of the `offered` bytes a write has disposed of.
    fn account(&mut self, result: io::Result<usize>, offered: usize) -> usize {
        let len = match result {
            Ok(len) => len,
            Err(error) if would_block(&error) => 0,
            Err(_) => {
                self.is_refused = true;
                offered
            }
        };
        self.forwarded += u32::try_from(len).unwrap_or(BUFFER_LEN);
        len
    }
}
