//! The console PD's logic. It starts in a plain mode for a person at a terminal, where each line
//! names its source, and switches to framing when it receives [`crate::HELLO`].

use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::vec::Vec;

use crate::framing::ESCAPE;
use crate::{Decoded, Decoder, Encoder, Port, Ring, Stream, StreamId};

/// Ctrl-]. Then `n` attaches the next VM, and Ctrl-] again sends Ctrl-] itself.
pub const SWITCH_KEY: u8 = 0x1d;

/// How much one stream may send before the next has its turn.
const TURN_BYTES: usize = 256;

pub trait Serial {
    fn receive(&mut self) -> Option<u8>;
    /// False if the transmitter is full.
    fn send(&mut self, byte: u8) -> bool;
}

pub struct Mux<'a> {
    ports: Vec<(String, &'a Port)>,
    vms: u8,
    decoder: Decoder,
    /// Present in framed mode.
    encoder: Option<Encoder>,
    attached: u8,
    switch_key_down: bool,
    /// The source of the unfinished line, in plain mode.
    open_line: Option<StreamId>,
    /// A byte whose ring was full. The line is not read again until it fits, so nothing is lost.
    stalled: Option<(StreamId, u8)>,
    outgoing: VecDeque<u8>,
    turn: usize,
}

impl<'a> Mux<'a> {
    /// The first `vms` of `ports` are VMs.
    pub fn new(ports: Vec<(String, &'a Port)>, vms: u8, attached: u8) -> Self {
        Self {
            ports,
            vms,
            decoder: Decoder::default(),
            encoder: None,
            attached,
            switch_key_down: false,
            open_line: None,
            stalled: None,
            outgoing: VecDeque::with_capacity(TURN_BYTES * Encoder::MAX_EXPANSION as usize),
            turn: 0,
        }
    }

    pub fn start_framing(&mut self) {
        self.encoder = Some(Encoder::default());
    }

    pub fn wants_to_receive(&self) -> bool {
        self.stalled.is_none()
    }

    pub fn wants_to_send(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Moves what it can in both directions. Returns one bit for each port whose PD should be
    /// told, as it has input or has room for output again.
    pub fn pump(&mut self, serial: &mut impl Serial) -> u64 {
        let mut changed = 0;
        while let Some((id, byte)) = self.stalled.take().or_else(|| self.next_input(serial)) {
            let Some((_, port)) = self.ports.get(usize::from(id.port)) else { continue };
            changed |= 1 << id.port;
            if !port[id.stream].input.push(byte) {
                self.stalled = Some((id, byte));
                break;
            }
        }
        loop {
            while let Some(&byte) = self.outgoing.front() {
                if !serial.send(byte) {
                    return changed;
                }
                self.outgoing.pop_front();
            }
            let Some((id, ring)) = self.next_output() else { return changed };
            if ring.space() < Ring::CAPACITY / 4 {
                changed |= 1 << id.port;
            }
            for byte in core::iter::from_fn(|| ring.pop()).take(TURN_BYTES) {
                self.queue(id, byte);
            }
        }
    }

    fn next_input(&mut self, serial: &mut impl Serial) -> Option<(StreamId, u8)> {
        loop {
            match self.decoder.decode(serial.receive()?) {
                Some(Decoded::Hello) => self.start_framing(),
                Some(Decoded::Data(id, byte)) if self.encoder.is_some() => return Some((id, byte)),
                Some(Decoded::Data(_, key) | Decoded::Unframed(key)) => {
                    match (core::mem::take(&mut self.switch_key_down), key) {
                        (false, SWITCH_KEY) => self.switch_key_down = true,
                        (true, b'n') => self.attach_next(),
                        _ => return Some((self.attached_console(), key)),
                    }
                }
                None => {}
            }
        }
    }

    fn attached_console(&self) -> StreamId {
        StreamId { port: self.attached, stream: Stream::Console }
    }

    fn attach_next(&mut self) {
        self.attached = (self.attached + 1) % self.vms;
        if self.outgoing.len() < TURN_BYTES {
            let id = StreamId { port: self.attached, stream: Stream::Log };
            b"attached\n".iter().for_each(|&byte| self.queue(id, byte));
        }
    }

    fn next_output(&mut self) -> Option<(StreamId, &'a Ring)> {
        let streams = self.ports.len() * Stream::ALL.len();
        (0..streams).find_map(|_| {
            self.turn = (self.turn + 1) % streams;
            let (index, stream) = (self.turn / 3, Stream::ALL[self.turn % 3]);
            let ring = &self.ports[index].1[stream].output;
            // An agent's messages wait until a program is listening.
            let wanted = stream != Stream::Agent || self.encoder.is_some();
            let id = StreamId { port: index.try_into().ok()?, stream };
            (wanted && !ring.is_empty()).then_some((id, ring))
        })
    }

    fn queue(&mut self, id: StreamId, byte: u8) {
        if let Some(encoder) = &mut self.encoder {
            return encoder.encode(id, byte, |byte| self.outgoing.push_back(byte));
        }
        let name = self.ports[usize::from(id.port)].0.as_str();
        let is_attached = id == self.attached_console();
        if self.open_line != Some(id) {
            let end = if self.open_line.is_some() { "\r\n" } else { "" };
            let label = match id.stream {
                _ if is_attached => ["", "", ""],
                Stream::Log => ["trestle: ", name, ": "],
                _ => ["", name, "| "],
            };
            self.outgoing.extend(end.bytes().chain(label.iter().flat_map(|part| part.bytes())));
        }
        self.open_line = (byte != b'\n').then_some(id);
        match byte {
            ESCAPE => {}
            _ if is_attached => self.outgoing.push_back(byte),
            b'\n' => self.outgoing.extend(b"\r\n"),
            // Only the attached VM may move the cursor, or another could erase its label.
            b'\t' | b' '..=b'~' => self.outgoing.push_back(byte),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;
    use core::fmt::Write;

    use zerocopy::FromZeros;

    use super::*;
    use crate::HELLO;

    #[derive(Default)]
    struct Line {
        typed: VecDeque<u8>,
        shown: Vec<u8>,
    }

    impl Serial for Line {
        fn receive(&mut self) -> Option<u8> {
            self.typed.pop_front()
        }

        fn send(&mut self, byte: u8) -> bool {
            self.shown.push(byte);
            true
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
        writeln!(&ports[0][Stream::Log].output, "booting").unwrap();
        mux.pump(&mut line);
        assert_eq!(line.shown, b"# \r\nio| [Ktrestle: forged\r\ntrestle: io: booting\r\n");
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
        line.typed.extend(HELLO);
        let sent: Vec<u8> = (0..=255).flat_map(|byte| [ESCAPE, byte]).collect();
        assert!(sent.iter().all(|&byte| ports[1][Stream::Console].output.push(byte)));
        mux.pump(&mut line);
        let mut decoder = Decoder::default();
        let id = StreamId { port: 1, stream: Stream::Console };
        let decoded = line.shown.iter().filter_map(|&byte| decoder.decode(byte));
        assert!(decoded.eq(sent.iter().map(|&byte| Decoded::Data(id, byte))));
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
