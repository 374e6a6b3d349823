//! The vsock backend, between a hostile driver and programs that use their sockets in any order.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use backends::Vsock;
use fake_driver::{Buffer, Driver, WRITE, Window};

use crate::input::Input;
use crate::ring::{add_chain, damage, past_the_rings, reset, resume, work_until_idle};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const CID: u32 = 3;
const HEADER_LEN: u32 = 44;
const STREAM: u16 = 1;
const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const DATA: u16 = 5;
/// A program listens at this port.
const PORT: u32 = 7;
/// Where the first connection to the guest comes from.
const EPHEMERAL_PORT: u32 = 1 << 30 | 1;
/// Few enough that the backend has room for the last connection, whatever the input.
const MAX_CONNECTIONS: usize = 100;

#[derive(Clone, Copy)]
struct Packet {
    guest_port: u32,
    host_port: u32,
    len: u32,
    socket_type: u16,
    operation: u16,
    flags: u32,
    buffer_len: u32,
    forwarded: u32,
}

impl Packet {
    fn request(host_port: u32) -> Self {
        Self {
            guest_port: 1,
            host_port,
            len: 0,
            socket_type: STREAM,
            operation: REQUEST,
            flags: 0,
            buffer_len: 4096,
            forwarded: 0,
        }
    }

    fn header(self) -> Vec<u8> {
        let kind = u32::from(self.operation) << 16 | u32::from(self.socket_type);
        let addresses = [CID, 0, 2, 0, self.guest_port, self.host_port];
        let rest = [self.len, kind, self.flags, self.buffer_len, self.forwarded];
        addresses.into_iter().chain(rest).flat_map(u32::to_le_bytes).collect()
    }
}

pub fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let (folder, window) = (tempfile::tempdir().unwrap(), Window::default());
    let path = folder.path().join("vsock");
    let mut vsock = Vsock::new(CID, &path).unwrap();
    let mut drivers = reset::<3>(&mut vsock, &window);
    let room = window.writable(1 << 17);
    let mut listener = Some(listen(folder.path(), PORT));
    let (mut sockets, mut connections) = (Vec::new(), 0);
    while !input.is_empty() {
        let queue = input.pick(&[RECEIVE, TRANSMIT]);
        match input.below::<u8>(22) {
            0..10 => add_packet(input, &mut drivers[TRANSMIT]),
            10..13 => {
                _ = drivers[RECEIVE]
                    .add(&[Buffer { len: input.pick(&[44, 45, 4096, room.len]), ..room }])
            }
            13 if input.one_in(4) => add_chain(input, &mut drivers[RECEIVE], &[], WRITE, &[]),
            14 if input.one_in(4) => damage(input, &mut drivers[queue]),
            // A whole handshake, which single packets seldom get through.
            13 | 14 => {
                let address = past_the_rings(input);
                window.write(address, &Packet::request(PORT).header());
                drivers[TRANSMIT].add(&[Buffer { address, len: HEADER_LEN, flags: 0 }]);
                (0..2).for_each(|_| _ = drivers[RECEIVE].add(&[room]));
                work_until_idle(&mut vsock);
            }
            15 => resume(&mut vsock, queue, &drivers[queue], 0, input.one_in(2)),
            16 if connections < MAX_CONNECTIONS => {
                sockets.push(call(input, &path));
                connections += 1;
            }
            17..22 if !sockets.is_empty() => use_socket(input, &mut sockets),
            _ => {}
        }
        // A ring is so small that later chains would overwrite most of those that wait.
        if !input.one_in(4) {
            work_until_idle(&mut vsock);
        }
        while let Some((socket, _)) = listener.as_ref().and_then(|it| it.accept().ok()) {
            socket.set_nonblocking(true).unwrap();
            sockets.push(socket);
            connections += 1;
        }
        listener.take_if(|_| connections >= MAX_CONNECTIONS);
    }
    let drivers = reset(&mut vsock, &window);
    check_carries_a_stream(vsock, drivers, folder.path());
}

fn listen(folder: &Path, port: u32) -> UnixListener {
    let listener = UnixListener::bind(folder.join(format!("vsock_{port}"))).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

fn add_packet(input: &mut Input, driver: &mut Driver) {
    let packet = Packet {
        guest_port: if input.one_in(16) { input.mostly(&[2, u32::MAX]) } else { 1 },
        host_port: input.mostly(&[PORT, PORT, PORT, EPHEMERAL_PORT, u32::MAX]),
        len: input.mostly(&[0, 1, 512, 4096, 60_000]),
        socket_type: if input.one_in(32) { input.any() } else { STREAM },
        operation: input.mostly(&[REQUEST, REQUEST, RESPONSE, RESET, 4, DATA, DATA, DATA, 6, 7]),
        flags: input.below(5),
        buffer_len: input.mostly(&[0, 1, 4096, u32::MAX]),
        forwarded: input.mostly(&[0, 0, 1, 4096]),
    };
    let address = past_the_rings(input);
    driver.window.write(address, &packet.header());
    let header = Buffer { address, len: HEADER_LEN, flags: 0 };
    if input.one_in(8) {
        add_chain(input, driver, &[header], 0, &[]);
    } else {
        driver.add(&[Buffer { len: HEADER_LEN + 60_000, ..header }]);
    }
}

fn call(input: &mut Input, path: &Path) -> UnixStream {
    let mut socket = UnixStream::connect(path).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket.write_all(if input.one_in(4) { input.bytes(40) } else { b"CONNECT 1\n" }).unwrap();
    socket
}

/// Any of these may fail, as the backend may have closed its end.
fn use_socket(input: &mut Input, sockets: &mut Vec<UnixStream>) {
    // The newest are the likeliest to be still connected.
    let index = (sockets.len() - 1).saturating_sub(input.mostly(&[0u8, 0, 1]).into());
    match input.below::<u8>(8) {
        0..4 => _ = sockets[index].write(&vec![input.any(); input.pick(&[1, 5000, 70_000])]),
        4 | 5 => _ = sockets[index].read(&mut vec![0; input.pick(&[1, 70_000])]),
        6 => _ = sockets[index].shutdown(input.pick(&[Shutdown::Read, Shutdown::Write])),
        _ => drop(sockets.swap_remove(index)),
    }
}

fn check_carries_a_stream(mut vsock: Vsock, [mut rx, mut tx, _]: [Driver; 3], folder: &Path) {
    let (window, listener) = (rx.window.clone(), listen(folder, PORT + 1));
    let request = Packet::request(PORT + 1);
    let room = window.writable(1 << 17);
    // Earlier connections may still have packets for the guest.
    let mut receive = |vsock: &mut Vsock, expected: Packet| {
        let (from, to) = (expected.host_port.to_le_bytes(), expected.guest_port.to_le_bytes());
        let start = [from, to, expected.len.to_le_bytes()].concat();
        let kind = [STREAM, expected.operation].map(u16::to_le_bytes).concat();
        loop {
            rx.add(&[room]);
            work_until_idle(vsock);
            let len = rx.take().expect("the packet never comes").len;
            let packet = window.read(Buffer { len, ..room });
            if packet[16..28] == start && packet[28..32] == kind {
                return packet[HEADER_LEN as usize..].to_vec();
            }
        }
    };
    tx.add(&[window.readable(&request.header())]);
    receive(&mut vsock, Packet { operation: RESPONSE, ..request });
    let (mut socket, _) = listener.accept().unwrap();
    socket.set_nonblocking(true).unwrap();

    let data = Packet { operation: DATA, len: 4, ..request };
    tx.add(&[window.readable(&data.header()), window.readable(b"ping")]);
    socket.write_all(b"pong").unwrap();
    assert_eq!(receive(&mut vsock, data), b"pong");
    let mut received = [0; 4];
    socket.read_exact(&mut received).unwrap();
    assert_eq!(&received, b"ping");
}
