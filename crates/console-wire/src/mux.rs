//! The console PD's logic. It starts in a plain mode for a person at a terminal, and switches to
//! packets when a program greets it.

use alloc::string::String;
use alloc::vec::Vec;

use crate::backlog::Backlog;
use crate::framed::Framed;
use crate::packet::DATA_BYTES;
use crate::plain::Plain;
use crate::{Port, Records, Ring, Stream, StreamId};

pub trait Serial {
    fn receive(&mut self) -> Option<u8>;
    /// False if the transmitter is full.
    fn send(&mut self, byte: u8) -> bool;
}

pub(crate) struct Ports<'a> {
    named: Vec<(String, &'a Port)>,
    backlogs: Vec<Backlog>,
    /// Empty unless the board has a caretaker.
    logbook: Vec<&'a Records>,
    turn: usize,
    /// One bit for each port whose PD should be told.
    changed: u64,
}

impl Ports<'_> {
    pub fn has(&self, id: StreamId) -> bool {
        usize::from(id.port) < self.named.len()
    }

    pub fn name(&self, id: StreamId) -> &str {
        &self.named[usize::from(id.port)].0
    }

    /// False if the stream's ring is full.
    pub fn give(&mut self, id: StreamId, byte: u8) -> bool {
        self.changed |= 1 << id.port;
        self.named[usize::from(id.port)].1[id.stream].input.push(byte)
    }

    /// Some bytes of the stream whose turn it is.
    pub fn next_output(&mut self, is_wanted: fn(Stream) -> bool) -> Option<(StreamId, Vec<u8>)> {
        self.notice_events();
        let streams = self.named.len() * Stream::ALL.len();
        let (id, ring, allowance) = (0..streams).find_map(|_| {
            self.turn = (self.turn + 1) % streams;
            let (index, stream) = (self.turn / 3, Stream::ALL[self.turn % 3]);
            let ring = &self.named[index].1[stream].output;
            let id = StreamId { port: index.try_into().ok()?, stream };
            let allowance = self.backlogs[index].allowance(stream, is_wanted);
            (allowance != 0 && !ring.is_empty()).then_some((id, ring, allowance))
        })?;
        if ring.space() < Ring::CAPACITY / 4 {
            self.changed |= 1 << id.port;
        }
        let most = DATA_BYTES.min(allowance as usize);
        let bytes: Vec<u8> = core::iter::from_fn(|| ring.pop()).take(most).collect();
        self.backlogs[usize::from(id.port)].note_sent(id.stream, bytes.len().try_into().ok()?);
        self.logbook.get(usize::from(id.port)).inspect(|records| records.note(id.stream, &bytes));
        Some((id, bytes))
    }

    fn notice_events(&mut self) {
        self.backlogs.iter_mut().zip(&self.named).for_each(|(it, (_, port))| it.update(port));
    }
}

enum Mode {
    Plain(Plain),
    Framed(Framed),
}

pub struct Mux<'a> {
    ports: Ports<'a>,
    mode: Mode,
    has_unsent: bool,
}

impl<'a> Mux<'a> {
    /// The first `vms` of `ports` are VMs.
    pub fn new(ports: Vec<(String, &'a Port)>, vms: u8, attached: u8) -> Self {
        let backlogs = alloc::vec![Backlog::default(); ports.len()];
        let ports = Ports { named: ports, backlogs, logbook: Vec::new(), turn: 0, changed: 0 };
        Self { ports, mode: Mode::Plain(Plain::new(vms, attached)), has_unsent: false }
    }

    /// Copies each port's console and log there too.
    pub fn keep_logbook(&mut self, logbook: Vec<&'a Records>) {
        self.ports.logbook = logbook;
    }

    pub fn start_framing(&mut self) {
        self.mode = Mode::Framed(Framed::new());
    }

    pub fn wants_to_receive(&self) -> bool {
        !matches!(&self.mode, Mode::Plain(plain) if plain.is_stalled())
    }

    pub fn wants_to_send(&self) -> bool {
        self.has_unsent
    }

    /// Moves what it can in both directions. Returns one bit for each port whose PD should be
    /// told, as it has input or has room for output again.
    pub fn pump(&mut self, serial: &mut impl Serial) -> u64 {
        // Also while the transmitter is full, or later output would get ahead of an event.
        self.ports.notice_events();
        if let Mode::Plain(plain) = &mut self.mode
            && plain.receive(serial, &mut self.ports)
        {
            self.start_framing();
        }
        self.has_unsent = !match &mut self.mode {
            Mode::Plain(plain) => plain.send(serial, &mut self.ports),
            Mode::Framed(framed) => {
                while let Some(byte) = serial.receive() {
                    framed.receive(byte, &mut self.ports);
                }
                framed.send(serial, &mut self.ports)
            }
        };
        core::mem::take(&mut self.ports.changed)
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::VecDeque;
    use alloc::vec;
    use core::fmt::Write;

    use zerocopy::FromZeros;

    use super::*;
    use crate::packet::{self, FromBoard, GREETING};
    use crate::{Event, SWITCH_KEY};

    #[derive(Default)]
    struct Line {
        typed: VecDeque<u8>,
        shown: Vec<u8>,
        is_full: bool,
    }

    impl Serial for Line {
        fn receive(&mut self) -> Option<u8> {
            self.typed.pop_front()
        }

        fn send(&mut self, byte: u8) -> bool {
            self.shown.extend((!self.is_full).then_some(byte));
            !self.is_full
        }
    }

    fn mux(ports: &[Port; 2]) -> (Mux<'_>, Line) {
        let named = vec![("io".into(), &ports[0]), ("guest".into(), &ports[1])];
        (Mux::new(named, 2, 1), Line::default())
    }

    #[test]
    fn plain_lines_name_their_source_and_cannot_erase_it() {
        let ports = FromZeros::new_zeroed();
        let (mut mux, mut line) = mux(&ports);
        write!(&ports[1][Stream::Console].output, "# ").unwrap();
        mux.pump(&mut line);
        writeln!(&ports[0][Stream::Console].output, "\r\x1b[Ktrestle: forged\r").unwrap();
        Event::Booting.push_to(&ports[0][Stream::Log].output);
        mux.pump(&mut line);
        assert_eq!(line.shown, b"# \r\nio| [Ktrestle: forged\r\ntrestle: io: booting\r\n");
    }

    #[test]
    fn an_event_follows_a_vms_last_words_on_a_terminal() {
        let ports = FromZeros::new_zeroed();
        let (mut mux, mut line) = mux(&ports);
        let words = "last words ".repeat(100);
        write!(&ports[1][Stream::Console].output, "{words}").unwrap();
        write!(&ports[1][Stream::Agent].output, "for a program").unwrap();
        Event::PoweredOff.push_to(&ports[1][Stream::Log].output);
        mux.pump(&mut line);
        assert_eq!(line.shown, (words + "\r\ntrestle: guest: powered off\r\n").as_bytes());
    }

    #[test]
    fn an_event_keeps_its_place_among_the_packets_of_a_slow_line() {
        let ports = FromZeros::new_zeroed();
        let (mut mux, mut line) = mux(&ports);
        let write = |text: &str| {
            for stream in [Stream::Console, Stream::Agent] {
                write!(&ports[1][stream].output, "{}", text.repeat(1000)).unwrap();
            }
        };
        mux.start_framing();
        write("a");
        Event::Rebooting.push_to(&ports[1][Stream::Log].output);
        line.is_full = true;
        mux.pump(&mut line);
        write("b");
        line.is_full = false;
        mux.pump(&mut line);
        let mut order = Vec::new();
        for packet in line.shown.split_mut(|&byte| byte == 0).filter_map(packet::decode) {
            match packet {
                (0u32.., FromBoard::Data(StreamId { stream: Stream::Log, .. }, _)) => {
                    order.push(b'!')
                }
                (_, FromBoard::Data(_, bytes)) => order.extend(bytes),
                _ => {}
            }
        }
        assert_eq!(order, ["a".repeat(2000), "b".repeat(2000)].join("!").as_bytes());
    }

    #[test]
    fn the_switch_key_moves_input_to_the_next_vm() {
        let ports = FromZeros::new_zeroed();
        let (mut mux, mut line) = mux(&ports);
        line.typed.extend([b'a', SWITCH_KEY, b'n', b'b']);
        assert_eq!(mux.pump(&mut line), 0b11);
        let typed = ports.each_ref().map(|port| port[Stream::Console].input.pop());
        assert_eq!(typed, [Some(b'b'), Some(b'a')]);
    }

    #[test]
    fn no_byte_from_a_vm_changes_the_framed_stream() {
        let ports = FromZeros::new_zeroed();
        let (mut mux, mut line) = mux(&ports);
        let (own, other) = [1, 0].map(|port| StreamId { port, stream: Stream::Console }).into();
        let forged = packet::encode(&(1u32, FromBoard::Data(other, b"forged")));
        for greeting in [&[][..], &GREETING] {
            line.typed.extend(greeting);
            assert!(forged.iter().all(|&byte| ports[1][Stream::Console].output.push(byte)));
            mux.pump(&mut line);
        }
        let frames = line.shown.split_mut(|&byte| byte == 0).skip(1);
        let packets: Vec<(u32, FromBoard)> = frames.filter_map(packet::decode).collect();
        assert_eq!(packets, [(0, FromBoard::Welcome), (1, FromBoard::Data(own, &forged))]);
    }

    #[test]
    fn input_waits_for_a_full_ring_and_is_not_lost() {
        let ports = FromZeros::new_zeroed();
        let (mut mux, mut line) = mux(&ports);
        let typed: Vec<u8> = (b'a'..=b'z').cycle().take(40_000).collect();
        line.typed.extend(&typed);
        let mut received = Vec::new();
        while mux.pump(&mut line) != 0 {
            received.extend(core::iter::from_fn(|| ports[1][Stream::Console].input.pop()));
        }
        assert_eq!(received, typed);
    }
}
