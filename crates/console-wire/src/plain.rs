//! The serial line for a person at a terminal. Each line names its source.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::format;

use crate::mux::Ports;
use crate::packet::{DATA_BYTES, HELLO};
use crate::{Serial, Stream, StreamId, event};

/// Ctrl-]. Then `n` attaches the next VM, and Ctrl-] again sends Ctrl-] itself.
pub const SWITCH_KEY: u8 = 0x1d;

#[derive(Default)]
pub struct Plain {
    vms: u8,
    attached: u8,
    last_key: u8,
    switch_key_down: bool,
    /// The source of the unfinished line.
    open_line: Option<StreamId>,
    /// A key whose ring was full. The line is not read again until it fits, so nothing is lost.
    stalled: Option<u8>,
    outgoing: VecDeque<u8>,
    /// By port.
    logs: BTreeMap<u8, event::Reader>,
}

impl Plain {
    pub fn new(vms: u8, attached: u8) -> Self {
        Self { vms, attached, ..Self::default() }
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled.is_some()
    }

    /// Hands keys to the attached VM. True if a program has greeted us instead.
    pub fn receive(&mut self, serial: &mut impl Serial, ports: &mut Ports) -> bool {
        self.stalled = self.stalled.filter(|&key| !ports.give(self.attached_console(), key));
        while self.stalled.is_none()
            && let Some(key) = serial.receive()
        {
            if [core::mem::replace(&mut self.last_key, key), key] == HELLO {
                return true;
            }
            match (core::mem::take(&mut self.switch_key_down), key) {
                // What is left of a greeting that has lost a byte.
                _ if HELLO.contains(&key) => {}
                (false, SWITCH_KEY) => self.switch_key_down = true,
                (true, b'n') => self.attach_next(ports),
                _ if ports.give(self.attached_console(), key) => {}
                _ => self.stalled = Some(key),
            }
        }
        false
    }

    /// False if the transmitter filled up before all had gone.
    pub fn send(&mut self, serial: &mut impl Serial, ports: &mut Ports) -> bool {
        loop {
            while let Some(&byte) = self.outgoing.front() {
                if !serial.send(byte) {
                    return false;
                }
                self.outgoing.pop_front();
            }
            // An agent's messages wait until a program is listening.
            let Some((id, bytes)) = ports.next_output(|stream| stream != Stream::Agent) else {
                return true;
            };
            for byte in bytes {
                if id.stream != Stream::Log {
                    self.queue(id, byte, ports);
                } else if let Some(event) = self.logs.entry(id.port).or_default().feed(byte) {
                    format!("{event}\n").bytes().for_each(|byte| self.queue(id, byte, ports));
                }
            }
        }
    }

    fn attached_console(&self) -> StreamId {
        StreamId { port: self.attached, stream: Stream::Console }
    }

    fn attach_next(&mut self, ports: &Ports) {
        self.attached = (self.attached + 1) % self.vms;
        if self.outgoing.len() < 2 * DATA_BYTES {
            let id = StreamId { port: self.attached, stream: Stream::Log };
            b"attached\n".iter().for_each(|&byte| self.queue(id, byte, ports));
        }
    }

    fn queue(&mut self, id: StreamId, byte: u8, ports: &Ports) {
        let is_attached = id == self.attached_console();
        if self.open_line != Some(id) {
            let end = if self.open_line.is_some() { "\r\n" } else { "" };
            let label = match id.stream {
                _ if is_attached => ["", "", ""],
                Stream::Log => ["trestle: ", ports.name(id), ": "],
                _ => ["", ports.name(id), "| "],
            };
            self.outgoing.extend(end.bytes().chain(label.iter().flat_map(|part| part.bytes())));
        }
        self.open_line = (byte != b'\n').then_some(id);
        match byte {
            // Without it no VM can write a packet.
            0 => {}
            _ if is_attached => self.outgoing.push_back(byte),
            b'\n' => self.outgoing.extend(b"\r\n"),
            // Only the attached VM may move the cursor, or another could erase its label.
            b'\t' | b' '..=b'~' => self.outgoing.push_back(byte),
            _ => {}
        }
    }
}
