//! The service VM's side: Unix sockets that stand for its ports, and one that leads to the guest's.

use std::fs;
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use vmm_sys_util::epoll::EventSet;

use crate::events::{ANONYMOUS, Events, would_block};

const MAX_LINE_LEN: usize = 32;

pub struct Endpoint {
    path: PathBuf,
    listener: UnixListener,
    /// Those who have connected, and as much of their first line as has come.
    callers: Vec<(UnixStream, Vec<u8>)>,
    /// Room ran out, so there may be callers whom no event will announce again.
    pub may_have_more: bool,
}

impl Endpoint {
    pub fn listen(path: &Path, events: &Events) -> io::Result<Self> {
        // If a predecessor's socket cannot be removed, binding says so.
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        events.watch(&listener, EventSet::IN, ANONYMOUS)?;
        Ok(Self { path: path.into(), listener, callers: Vec::new(), may_have_more: false })
    }

    pub fn caller_count(&self) -> usize {
        self.callers.len()
    }

    /// Fails at once if nobody listens at the port, or if the listener's queue is full.
    pub fn connect(&self, port: u32) -> io::Result<UnixStream> {
        let mut path = self.path.clone().into_os_string();
        path.push(format!("_{port}"));
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let socket = rustix::net::socket_with(family, kind, SocketFlags::NONBLOCK, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket.into())
    }

    /// Lets in up to `room` new callers, and returns those who have named a port of the guest.
    pub fn accept(&mut self, room: usize, events: &Events) -> io::Result<Vec<(UnixStream, u32)>> {
        let accept = || rustix::net::accept_with(&self.listener, SocketFlags::NONBLOCK).ok();
        let sockets: Vec<_> = std::iter::from_fn(accept).take(room).collect();
        self.may_have_more = sockets.len() == room;
        for socket in sockets {
            events.watch(&socket, EventSet::IN, ANONYMOUS)?;
            self.callers.push((socket.into(), Vec::new()));
        }
        let mut calls = Vec::new();
        for (mut socket, mut line) in std::mem::take(&mut self.callers) {
            match read_line(&mut socket, &mut line) {
                Ok(()) => calls.extend(requested_port(&line).map(|port| (socket, port))),
                Err(error) if would_block(&error) => self.callers.push((socket, line)),
                Err(_) => {}
            }
        }
        Ok(calls)
    }
}

/// Reads a byte at a time, as what follows the line is for the guest.
fn read_line(socket: &mut UnixStream, line: &mut Vec<u8>) -> io::Result<()> {
    while line.len() < MAX_LINE_LEN {
        let mut byte = [0];
        socket.read_exact(&mut byte)?;
        if byte == *b"\n" {
            return Ok(());
        }
        line.extend(byte);
    }
    Err(io::ErrorKind::InvalidData.into())
}

fn requested_port(line: &[u8]) -> Option<u32> {
    let (verb, port) = str::from_utf8(line).ok()?.split_once(' ')?;
    port.trim().parse().ok().filter(|_| verb.eq_ignore_ascii_case("CONNECT"))
}
