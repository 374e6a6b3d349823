use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use fake_driver::rigs::pattern;
use fake_driver::{Buffer, Window};
use tempfile::NamedTempFile;

use crate::guest::{Guest, backend};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const MIB: usize = 1 << 20;

struct Console {
    guest: Guest<2>,
    port: u16,
    spool: NamedTempFile,
}

impl Console {
    fn new() -> Self {
        Self::with_spool(NamedTempFile::new().unwrap())
    }

    fn with_spool(spool: NamedTempFile) -> Self {
        let port =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
        let mut command = backend("console");
        command.args(["--port", &port.to_string(), "--spool"]).arg(spool.path());
        Self { guest: Guest::start(&mut command), port, spool }
    }

    fn connect(&self) -> TcpStream {
        let client = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        self.guest.await_sleep();
        client
    }

    fn print(&mut self, bytes: &[u8]) {
        self.guest.queues[TRANSMIT].ask(&[bytes], 0);
    }

    fn read_keys(&mut self, len: usize) -> Vec<u8> {
        let mut keys = Vec::new();
        while keys.len() < len {
            keys.extend(self.guest.queues[RECEIVE].ask(&[], 4096));
        }
        keys
    }
}

fn shows(client: &mut TcpStream, expected: &[u8]) -> bool {
    let mut bytes = vec![0; expected.len()];
    client.read_exact(&mut bytes).unwrap();
    bytes == expected
}

#[test]
fn any_bytes_cross_both_ways() {
    let (mut console, bytes) = (Console::new(), pattern(20_000));
    let mut client = console.connect();
    client.write_all(&bytes).unwrap();
    console.guest.await_sleep();
    assert!(console.read_keys(bytes.len()) == bytes);
    console.print(&bytes);
    assert!(shows(&mut client, &bytes));
}

#[test]
fn the_last_mebibyte_of_unread_output_outlives_the_backend() {
    let (mut console, bytes) = (Console::new(), pattern(MIB + 12_345));
    console.print(&bytes);
    console.guest.power_off();
    let console = Console::with_spool(console.spool);
    assert!(shows(&mut console.connect(), &bytes[12_345..]));
}

#[test]
fn a_slow_client_holds_the_guest_back_and_loses_nothing() {
    let (mut console, bytes) = (Console::new(), pattern(20 * MIB));
    let mut client = console.connect();
    console.guest.queues[TRANSMIT].offer(&[&bytes], 0);
    console.guest.await_sleep();
    assert_eq!(console.guest.queues[TRANSMIT].try_reply(), None);
    assert!(shows(&mut client, &bytes));
    console.guest.queues[TRANSMIT].reply();
}

#[test]
fn a_client_that_has_left_takes_no_output_and_its_input_arrives() {
    let mut console = Console::new();
    console.connect().write_all(b"first ").unwrap();
    console.guest.await_sleep();
    console.print(b"hello");
    console.guest.await_sleep();
    let mut second = console.connect();
    second.write_all(b"second").unwrap();
    assert!(shows(&mut second, b"hello"));
    assert_eq!(console.read_keys(12), b"first second");
}

#[test]
fn the_input_of_many_clients_that_have_left_arrives_in_order() {
    let (mut console, bytes) = (Console::new(), pattern(300));
    bytes.chunks(10).for_each(|part| console.connect().write_all(part).unwrap());
    console.connect().write_all(b"end").unwrap();
    (0..31).for_each(|_| console.guest.queues[RECEIVE].offer(&[], 4096));
    let mut keys = Vec::new();
    while !keys.ends_with(b"end") {
        keys.extend(console.guest.queues[RECEIVE].reply());
    }
    assert_eq!(keys, [&bytes[..], b"end"].concat());
}

#[test]
fn clients_that_left_no_input_do_not_keep_the_next_waiting() {
    let mut console = Console::new();
    (0..30).for_each(|_| drop(console.connect()));
    let mut client = console.connect();
    console.print(b"hello");
    assert!(shows(&mut client, b"hello"));
}

#[test]
fn a_client_gives_way_only_once_it_has_sent_eof() {
    let mut console = Console::new();
    let (mut first, mut second) = (console.connect(), console.connect());
    console.print(b"one");
    assert!(shows(&mut first, b"one"));
    first.shutdown(Shutdown::Write).unwrap();
    assert_eq!(first.read(&mut [0]).unwrap(), 0);
    console.print(b"two");
    assert!(shows(&mut second, b"two"));
}

#[test]
fn a_chain_outside_the_window_is_completed_and_skipped() {
    let mut console = Console::new();
    let queue = &mut console.guest.queues[TRANSMIT];
    queue.offer_chain(&[Buffer { address: Window::END - 1, len: 2, flags: 0 }]);
    queue.reply();
    console.print(b"next");
    assert!(shows(&mut console.connect(), b"next"));
}
