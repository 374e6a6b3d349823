//! The host's end of the serial line's [packet] format. It does no I/O itself.

use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::time::Duration;

use console_wire::StreamId;
use console_wire::packet::{self, DATA_BYTES, FromBoard, FromHost, GREETING, Piece, Splitter};

/// How often [`Exchange::tick`] is to be called: longer than a window takes at 115,200 baud.
pub const TICK: Duration = Duration::from_millis(200);
const WINDOW_BYTES: usize = 8 * DATA_BYTES;
/// After this many ticks in vain the board may be restarting, and a key would stop its boot loader.
const MOST_UNANSWERED: u32 = 8;
/// How the console PD starts a log line in plain mode.
const PLAIN_LOG: &[u8; 9] = b"trestle: ";

#[derive(Debug, PartialEq, Eq)]
pub enum Heard {
    /// Bytes of a stream, or of the board's firmware.
    Bytes(Option<StreamId>, Vec<u8>),
    /// The line was down for longer than the board keeps its output.
    Loss,
    /// The board has started again.
    Restart,
}

/// One stream's input.
#[derive(Default)]
struct Outbox {
    taken: u32,
    /// From the first byte that the board has not taken.
    waiting: VecDeque<u8>,
    in_flight: usize,
    /// A packet was lost or the ring is full, so only one goes at a time.
    is_stuck: bool,
    has_moved: bool,
}

impl Outbox {
    fn confirm(&mut self, taken: u32) {
        match taken.wrapping_sub(self.taken) as usize {
            0 if !self.is_stuck => self.start_again(),
            count if (1..=self.waiting.len()).contains(&count) => {
                self.waiting.drain(..count);
                (self.taken, self.in_flight) = (taken, self.in_flight.saturating_sub(count));
                (self.is_stuck, self.has_moved) = (false, true);
            }
            _ => {}
        }
    }

    fn start_again(&mut self) {
        (self.in_flight, self.is_stuck) = (0, true);
    }

    fn fill_window(&mut self, id: StreamId, wire: &mut Vec<u8>) {
        let end = self.waiting.len().min(if self.is_stuck { DATA_BYTES } else { WINDOW_BYTES });
        while self.in_flight < end {
            let range = self.in_flight..end.min(self.in_flight + DATA_BYTES);
            let bytes: Vec<u8> = self.waiting.range(range).copied().collect();
            let ahead = u32::try_from(self.in_flight).expect("the window is small");
            let offset = self.taken.wrapping_add(ahead);
            wire.extend(packet::encode(&FromHost::Data { id, offset, bytes: &bytes }));
            self.in_flight += bytes.len();
        }
    }
}

#[derive(Default)]
pub struct Exchange {
    /// On a real line a whole packet can vanish, so we keep asking whether one has.
    is_real: bool,
    /// None while the board sends text.
    splitter: Option<Splitter>,
    recent_text: [u8; PLAIN_LOG.len()],
    /// The number of the board's next packet, once it has welcomed us.
    expected: Option<u32>,
    /// The latest number that came after a gap.
    beyond_gap: Option<u32>,
    has_advanced: bool,
    unanswered: u32,
    outboxes: HashMap<StreamId, Outbox>,
    wire: Vec<u8>,
}

impl Exchange {
    /// For a board that may be in the middle of anything.
    pub fn on_real_line() -> Self {
        Self { is_real: true, wire: GREETING.into(), ..Self::default() }
    }

    /// For a board that starts after this, and speaks first.
    pub fn with_emulator() -> Self {
        Self { unanswered: MOST_UNANSWERED, ..Self::default() }
    }

    pub fn send(&mut self, id: StreamId, bytes: &[u8]) {
        let outbox = self.outboxes.entry(id).or_default();
        outbox.has_moved |= outbox.waiting.is_empty();
        outbox.waiting.extend(bytes);
    }

    /// What is to be written to the line now.
    pub fn outgoing(&mut self) -> Vec<u8> {
        if self.expected.is_some() {
            for (&id, outbox) in &mut self.outboxes {
                outbox.fill_window(id, &mut self.wire);
            }
        }
        take(&mut self.wire)
    }

    pub fn tick(&mut self) {
        if self.unanswered >= MOST_UNANSWERED {
            return;
        }
        let is_quiet = !take(&mut self.has_advanced);
        match self.expected {
            None => self.wire.extend(GREETING),
            Some(number) if is_quiet && self.is_real => self.ask_for(number),
            Some(_) => {}
        }
        let mut has_asked = !self.wire.is_empty();
        for outbox in self.outboxes.values_mut() {
            if !take(&mut outbox.has_moved) && outbox.in_flight != 0 {
                outbox.start_again();
                has_asked = true;
            }
        }
        self.unanswered += u32::from(has_asked);
    }

    pub fn hear(&mut self, bytes: &[u8]) -> Vec<Heard> {
        let mut heard = Vec::new();
        for &byte in bytes {
            let piece = match &mut self.splitter {
                Some(splitter) => splitter.feed(byte),
                None if byte != 0 => Some(Piece::Text(vec![byte])),
                None => self.splitter.insert(Splitter::default()).feed(byte),
            };
            let next = match piece {
                Some(Piece::Frame(frame)) => match packet::decode(&mut frame.clone()) {
                    Some((number, packet)) => self.hear_packet(number, packet),
                    // A boot loader's last lines, between two boots' packets.
                    None if !self.is_real => Some(Heard::Bytes(None, frame)),
                    None => None,
                },
                Some(Piece::Text(text)) => Some(self.hear_text(text)),
                None => None,
            };
            match (heard.last_mut(), next) {
                (Some(Heard::Bytes(None, text)), Some(Heard::Bytes(None, more))) => {
                    text.extend(more)
                }
                (_, next) => heard.extend(next),
            }
        }
        heard
    }

    /// A board that has restarted needs a new greeting, but not before its console PD runs.
    fn hear_text(&mut self, text: Vec<u8>) -> Heard {
        self.splitter = None;
        for &byte in &text {
            self.recent_text.rotate_left(1);
            self.recent_text[PLAIN_LOG.len() - 1] = byte;
            if self.recent_text == *PLAIN_LOG {
                self.forget_board();
                self.unanswered = 0;
                self.wire.extend(GREETING);
            }
        }
        Heard::Bytes(None, text)
    }

    /// What was meant for its last boot must not reach this one.
    fn forget_board(&mut self) {
        if self.expected.take().is_some() {
            self.outboxes.clear();
        }
    }

    fn hear_packet(&mut self, number: u32, packet: FromBoard) -> Option<Heard> {
        self.unanswered = 0;
        let is_restart = (number, &packet) == (0, &FromBoard::Welcome) && self.expected.is_some();
        if is_restart {
            self.forget_board();
        }
        let Some(expected) = self.expected else {
            self.expected = (packet == FromBoard::Welcome).then_some(number.wrapping_add(1));
            return is_restart.then_some(Heard::Restart);
        };
        let ahead = number.wrapping_sub(expected).cast_signed();
        if ahead < 0 {
            return None;
        } else if ahead > 0 && packet != FromBoard::Forgotten {
            // Once for each gap: the numbers go on rising until the board has gone back.
            let latest = self.beyond_gap.replace(number);
            if latest.is_none_or(|latest| number.wrapping_sub(latest).cast_signed() <= 0) {
                self.ask_for(expected);
            }
            return None;
        }
        (self.expected, self.beyond_gap) = (Some(number.wrapping_add(1)), None);
        self.has_advanced = true;
        match packet {
            FromBoard::Data(id, bytes) => return Some(Heard::Bytes(Some(id), bytes.into())),
            FromBoard::Forgotten => return Some(Heard::Loss),
            FromBoard::Taken(id, count) => self.outboxes.get_mut(&id)?.confirm(count),
            FromBoard::Welcome | FromBoard::UpToDate => {}
        }
        None
    }

    fn ask_for(&mut self, number: u32) {
        self.wire.extend(packet::encode(&FromHost::Repeat(number)));
    }
}
