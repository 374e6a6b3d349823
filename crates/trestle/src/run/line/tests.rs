//! The host's end against the console PD's, over a line that loses bytes.

use std::collections::{HashMap, VecDeque};

use console_wire::{Mux, Port, Ring, Serial, Stream, StreamId};
use zerocopy::FromZeros;

use super::exchange::{Exchange, Heard};

/// What 115,200 baud carries in a tick, in steps.
const STEPS_IN_A_TICK: usize = 72;
const BYTES_IN_A_STEP: usize = 32;

const fn agent(port: u8) -> StreamId {
    StreamId { port, stream: Stream::Agent }
}

#[derive(Default)]
struct Uart {
    received: VecDeque<u8>,
    sent: Vec<u8>,
}

impl Serial for Uart {
    fn receive(&mut self) -> Option<u8> {
        self.received.pop_front()
    }

    fn send(&mut self, byte: u8) -> bool {
        let has_room = self.sent.len() < BYTES_IN_A_STEP;
        self.sent.extend(has_room.then_some(byte));
        has_room
    }
}

struct Rig {
    ports: &'static [Port; 2],
    mux: Mux<'static>,
    uart: Uart,
    host: Exchange,
    to_board: VecDeque<u8>,
    /// One byte in this many is lost, with up to 15 after it, and another is damaged.
    fault_interval: u64,
    random: u64,
    written: usize,
    heard: HashMap<Option<StreamId>, Vec<u8>>,
    has_lost_output: bool,
}

impl Rig {
    fn new(seed: u64, fault_interval: u64) -> Self {
        let ports: &[Port; 2] = Box::leak(FromZeros::new_box_zeroed().unwrap());
        Self {
            ports,
            mux: Mux::new(vec![("a".into(), &ports[0]), ("b".into(), &ports[1])], 2, 0),
            uart: Uart::default(),
            host: Exchange::on_real_line(),
            to_board: VecDeque::new(),
            fault_interval,
            random: seed,
            written: 0,
            heard: HashMap::new(),
            has_lost_output: false,
        }
    }

    fn carry(&mut self, bytes: Vec<u8>) -> Vec<u8> {
        let mut burst = 0;
        let arriving = bytes.into_iter().filter_map(|byte| {
            self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            match (self.random >> 33) % self.fault_interval {
                0 => burst = 1 + (self.random >> 20) % 16,
                1 => return Some(!byte),
                _ => {}
            }
            let is_lost = burst != 0;
            burst = burst.saturating_sub(1);
            (!is_lost).then_some(byte)
        });
        arriving.collect()
    }

    fn run(&mut self, ticks: usize) {
        for step in 1..=ticks * STEPS_IN_A_TICK {
            let outgoing = self.host.outgoing();
            self.written += outgoing.len();
            self.to_board.extend(outgoing);
            let due = self.to_board.drain(..BYTES_IN_A_STEP.min(self.to_board.len())).collect();
            self.uart.received = self.carry(due).into();
            self.mux.pump(&mut self.uart);
            let sent = std::mem::take(&mut self.uart.sent);
            let arriving = self.carry(sent);
            for heard in self.host.hear(&arriving) {
                match heard {
                    Heard::Bytes(id, bytes) => self.heard.entry(id).or_default().extend(bytes),
                    Heard::Loss => self.has_lost_output = true,
                    Heard::Restart => {}
                }
            }
            if step % STEPS_IN_A_TICK == 0 {
                self.host.tick();
            }
        }
    }

    fn write(&self, id: StreamId, bytes: &[u8]) {
        let ring = &self.ports[usize::from(id.port)][id.stream].output;
        assert!(bytes.iter().all(|&byte| ring.push(byte)));
    }

    fn read(&self, id: StreamId) -> Vec<u8> {
        std::iter::from_fn(|| self.ports[usize::from(id.port)][id.stream].input.pop()).collect()
    }
}

fn message(salt: u8, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 7 + index / 251).to_le_bytes()[0] ^ salt).collect()
}

#[test]
fn every_stream_arrives_whole_and_once_over_a_line_that_loses_bytes() {
    for seed in 0..20 {
        let mut rig = Rig::new(seed, 600);
        rig.run(8);
        for port in 0..2 {
            rig.host.send(agent(port), &message(port, 5000));
            rig.write(agent(port), &message(port + 2, 5000));
        }
        rig.run(150);
        for port in 0..2 {
            assert!(rig.read(agent(port)) == message(port, 5000), "seed {seed}");
            assert!(rig.heard[&Some(agent(port))] == message(port + 2, 5000), "seed {seed}");
        }
        assert_eq!((rig.heard.len(), rig.has_lost_output), (2, false));
    }
}

#[test]
fn a_last_packet_that_vanishes_whole_is_sent_again() {
    let mut rig = Rig::new(1, u64::MAX);
    rig.run(1);
    rig.fault_interval = 1;
    rig.host.send(agent(0), b"run");
    rig.write(agent(0), b"exited");
    rig.run(1);
    rig.fault_interval = u64::MAX;
    rig.run(3);
    assert_eq!(
        (rig.read(agent(0)), &rig.heard[&Some(agent(0))]),
        (b"run".into(), &b"exited".into())
    );
}

#[test]
fn a_vm_that_reads_nothing_holds_up_no_others_input_and_loses_none() {
    let (mut rig, long) = (Rig::new(1, u64::MAX), message(0, Ring::CAPACITY as usize + 1000));
    rig.host.send(agent(0), &long);
    rig.run(20);
    rig.host.send(agent(1), b"mine");
    rig.run(1);
    assert_eq!(rig.read(agent(1)), b"mine");
    let first = rig.read(agent(0));
    rig.run(5);
    assert!([first, rig.read(agent(0))].concat() == long);
}

#[test]
fn a_long_outage_is_reported_and_the_host_falls_silent_meanwhile() {
    let mut rig = Rig::new(1, u64::MAX);
    rig.run(1);
    rig.fault_interval = 1;
    rig.run(10);
    let written = rig.written;
    for _ in 0..100 {
        rig.write(agent(0), &message(0, 1500));
        rig.run(1);
    }
    assert_eq!(rig.written, written);
    rig.fault_interval = u64::MAX;
    rig.write(agent(0), b"more");
    rig.run(2);
    assert!(rig.has_lost_output);
}
