use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};

use fake_driver::rigs::pattern;
use tempfile::TempDir;

use crate::guest::{Guest, backend, words};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const CID: u32 = 3;
const GUEST_PORT: u32 = 1000;
const HEADER_LEN: usize = 44;

const REQUEST: u32 = 1;
const RESPONSE: u32 = 2;
const RESET: u32 = 3;
const SHUTDOWN: u32 = 4;
const DATA: u32 = 5;
const CREDIT_UPDATE: u32 = 6;
const CREDIT_REQUEST: u32 = 7;
const NO_SEND: u32 = 2;
const CLOSED: u32 = 3;

struct Packet {
    host_port: u32,
    operation: u32,
    flags: u32,
    buffer_len: u32,
    forwarded: u32,
    data: Vec<u8>,
}

struct Vsock {
    guest: Guest<3>,
    folder: TempDir,
    host_port: u32,
    buffer_len: u32,
    forwarded: u32,
}

impl Vsock {
    fn new() -> Self {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), backend("vsock"));
        command.args(["--cid", &CID.to_string(), "--listen"]).arg(folder.path().join("vsock"));
        let guest = Guest::start(&mut command);
        Self { guest, folder, host_port: 7, buffer_len: 5000, forwarded: 0 }
    }

    /// Returns the host's end, and the guest's credit.
    fn connect_from_guest(&mut self) -> (UnixStream, usize) {
        let listener = UnixListener::bind(self.folder.path().join("vsock_7")).unwrap();
        self.send(REQUEST, 0, &[]);
        let response = self.receive();
        assert_eq!(response.operation, RESPONSE);
        (listener.accept().unwrap().0, response.buffer_len as usize)
    }

    fn header(&self, operation: u32, flags: u32, len: usize) -> Vec<u8> {
        let addresses = words(&[CID, 0, 2, 0, GUEST_PORT, self.host_port]);
        let (len, stream_operation) = (len.try_into().unwrap(), operation << 16 | 1);
        [addresses, words(&[len, stream_operation, flags, self.buffer_len, self.forwarded])]
            .concat()
    }

    fn send(&mut self, operation: u32, flags: u32, data: &[u8]) {
        let header = self.header(operation, flags, data.len());
        let parts: Vec<_> = [&header[..]].into_iter().chain(data.chunks(10_000)).collect();
        self.guest.queues[TRANSMIT].ask(&parts, 0);
    }

    /// Sends all that credit allows to a host that does not read, and returns it.
    fn send_until_blocked(&mut self, buffer_len: usize) -> Vec<u8> {
        let (bytes, mut sent, mut limit) = (pattern(1 << 20), 0, buffer_len);
        while sent < limit {
            bytes[sent..limit].chunks(64 << 10).for_each(|chunk| self.send(DATA, 0, chunk));
            sent = limit;
            self.send(CREDIT_REQUEST, 0, &[]);
            limit = self.receive().forwarded as usize + buffer_len;
        }
        bytes[..sent].into()
    }

    fn receive(&mut self) -> Packet {
        let bytes = self.guest.queues[RECEIVE].ask(&[], 4096);
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        assert_eq!([word(0), word(2), word(5)], [2, CID, GUEST_PORT]);
        assert_eq!(word(6) as usize, bytes.len() - HEADER_LEN);
        Packet {
            host_port: word(4),
            operation: word(7) >> 16,
            flags: word(8),
            buffer_len: word(9),
            forwarded: word(10),
            data: bytes[HEADER_LEN..].into(),
        }
    }
}

fn read_all(mut socket: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    socket.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    socket.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_port_without_a_listener_is_refused() {
    let mut vsock = Vsock::new();
    vsock.send(REQUEST, 0, &[]);
    assert_eq!(vsock.receive().operation, RESET);
}

#[test]
fn the_host_connects_with_a_line_and_each_direction_closes_alone() {
    let mut vsock = Vsock::new();
    let mut host = UnixStream::connect(vsock.folder.path().join("vsock")).unwrap();
    host.write_all(b"CONNECT 1000\nquestion").unwrap();
    host.shutdown(Shutdown::Write).unwrap();
    let request = vsock.receive();
    assert_eq!(request.operation, REQUEST);
    vsock.host_port = request.host_port;
    vsock.send(RESPONSE, 0, &[]);
    assert_eq!(vsock.receive().data, b"question");
    let shutdown = vsock.receive();
    assert_eq!((shutdown.operation, shutdown.flags), (SHUTDOWN, NO_SEND));
    vsock.send(DATA, 0, b"answer");
    vsock.send(SHUTDOWN, NO_SEND, &[]);
    assert_eq!(read_all(&host), b"OK 1000\nanswer");
    assert_eq!(vsock.receive().flags, CLOSED);
}

#[test]
fn the_guest_gets_no_more_than_its_credit_and_the_backend_sleeps_meanwhile() {
    let (mut vsock, bytes) = (Vsock::new(), pattern(7000));
    vsock.connect_from_guest().0.write_all(&bytes).unwrap();
    assert!([vsock.receive().data, vsock.receive().data].concat() == bytes[..5000]);
    vsock.guest.queues[RECEIVE].offer(&[], 4096);
    vsock.guest.await_sleep();
    assert_eq!(vsock.guest.queues[RECEIVE].try_reply(), None);
    vsock.forwarded = 5000;
    vsock.send(CREDIT_UPDATE, 0, &[]);
    assert!(vsock.guest.queues[RECEIVE].reply()[HEADER_LEN..] == bytes[5000..]);
    assert_eq!(vsock.receive().flags, CLOSED);
}

#[test]
fn credit_comes_unasked_once_the_host_reads() {
    let mut vsock = Vsock::new();
    let (mut host, buffer_len) = vsock.connect_from_guest();
    let sent = vsock.send_until_blocked(buffer_len);
    let mut received = vec![0; sent.len()];
    host.read_exact(&mut received).unwrap();
    assert!(received == sent);
    let update = vsock.receive();
    assert_eq!((update.operation, update.forwarded as usize), (CREDIT_UPDATE, sent.len()));
}

#[test]
fn unread_data_is_delivered_after_the_guest_closes() {
    let mut vsock = Vsock::new();
    let (host, buffer_len) = vsock.connect_from_guest();
    let sent = vsock.send_until_blocked(buffer_len);
    vsock.send(SHUTDOWN, CLOSED, &[]);
    assert_eq!(vsock.receive().operation, RESET);
    assert!(read_all(&host) == sent);
}

#[test]
fn unread_data_is_delivered_after_the_guest_powers_off() {
    let mut vsock = Vsock::new();
    let (host, buffer_len) = vsock.connect_from_guest();
    let sent = vsock.send_until_blocked(buffer_len);
    vsock.guest.power_off();
    assert!(read_all(&host) == sent);
}

#[test]
fn data_beyond_the_credit_resets_the_connection() {
    let mut vsock = Vsock::new();
    let (_host, buffer_len) = vsock.connect_from_guest();
    vsock.send_until_blocked(buffer_len);
    vsock.send(DATA, 0, b"x");
    assert_eq!(vsock.receive().operation, RESET);
}

#[test]
fn a_packet_shorter_than_it_claims_resets_the_connection() {
    let mut vsock = Vsock::new();
    let (host, _) = vsock.connect_from_guest();
    let header = vsock.header(DATA, 0, 6);
    vsock.guest.queues[TRANSMIT].ask(&[&header, b"short"], 0);
    assert_eq!(vsock.receive().operation, RESET);
    assert_eq!(read_all(&host), b"");
}

#[test]
fn a_half_closed_connection_lets_the_backend_sleep_and_carries_the_answer() {
    let mut vsock = Vsock::new();
    let (mut host, _) = vsock.connect_from_guest();
    vsock.send(SHUTDOWN, NO_SEND, &[]);
    assert_eq!(read_all(&host), b"");
    vsock.guest.await_sleep();
    host.write_all(b"answer").unwrap();
    assert_eq!(vsock.receive().data, b"answer");
}
