//! The board's end of the [packet](crate::packet) format.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::mux::Ports;
use crate::packet::{self, FromBoard, FromHost, HELLO, Piece, Splitter};
use crate::{Serial, StreamId};

/// At 115,200 baud even the shortest last a second, in which the host asks several times.
const KEPT_PACKETS: usize = 1024;

struct Input {
    id: StreamId,
    taken: u32,
    /// The host has yet to be told.
    is_news: bool,
}

#[derive(Default)]
pub struct Framed {
    splitter: Splitter,
    inputs: Vec<Input>,
    kept: VecDeque<Vec<u8>>,
    first_number: u32,
    /// The packet in `kept` that is being sent, and how many of its bytes have been.
    sending: usize,
    sent_bytes: usize,
    /// The answer to the latest greeting or request to repeat.
    answer: Option<FromBoard<'static>>,
}

impl Framed {
    pub fn new() -> Self {
        Self { answer: Some(FromBoard::Welcome), ..Self::default() }
    }

    pub fn receive(&mut self, byte: u8, ports: &mut Ports) {
        let Some(Piece::Frame(mut frame)) = self.splitter.feed(byte) else { return };
        if frame == HELLO {
            self.inputs.clear();
            (self.sending, self.sent_bytes) = (self.kept.len(), 0);
            self.answer = Some(FromBoard::Welcome);
            return;
        }
        match packet::decode(&mut frame) {
            Some(FromHost::Data { id, offset, bytes }) if ports.has(id) => {
                let input = self.input(id);
                // It starts too late after a lost packet, and too early if it is a repeat.
                let fresh = bytes.get(input.taken.wrapping_sub(offset) as usize..);
                for _ in fresh.into_iter().flatten().take_while(|&&byte| ports.give(id, byte)) {
                    input.taken = input.taken.wrapping_add(1);
                }
                input.is_news = true;
            }
            Some(FromHost::Repeat(number)) => self.go_back_to(number),
            _ => {}
        }
    }

    fn input(&mut self, id: StreamId) -> &mut Input {
        let index = self.inputs.iter().position(|input| input.id == id).unwrap_or_else(|| {
            self.inputs.push(Input { id, taken: 0, is_news: false });
            self.inputs.len() - 1
        });
        &mut self.inputs[index]
    }

    fn go_back_to(&mut self, number: u32) {
        let index = number.wrapping_sub(self.first_number) as usize;
        if index >= self.kept.len() {
            let is_next = index == self.kept.len();
            self.answer.get_or_insert(if is_next {
                FromBoard::UpToDate
            } else {
                FromBoard::Forgotten
            });
        }
        (self.sending, self.sent_bytes) = (index.min(self.kept.len()), 0);
    }

    /// False if the transmitter filled up before all had gone.
    pub fn send(&mut self, serial: &mut impl Serial, ports: &mut Ports) -> bool {
        while self.sending < self.kept.len() || self.add_packet(ports) {
            for &byte in &self.kept[self.sending][self.sent_bytes..] {
                if !serial.send(byte) {
                    return false;
                }
                self.sent_bytes += 1;
            }
            (self.sending, self.sent_bytes) = (self.sending + 1, 0);
        }
        true
    }

    /// False if there is nothing to say.
    fn add_packet(&mut self, ports: &mut Ports) -> bool {
        let output;
        let packet = if let Some(answer) = self.answer.take() {
            answer
        } else if let Some(input) = self.inputs.iter_mut().find(|input| input.is_news) {
            input.is_news = false;
            FromBoard::Taken(input.id, input.taken)
        } else if let Some((id, bytes)) = ports.next_output(|_| true) {
            output = bytes;
            FromBoard::Data(id, &output)
        } else {
            return false;
        };
        if self.kept.len() == KEPT_PACKETS {
            self.kept.pop_front();
            (self.first_number, self.sending) =
                (self.first_number.wrapping_add(1), self.sending - 1);
        }
        let count = u32::try_from(self.kept.len()).expect("few are kept");
        self.kept.push_back(packet::encode(&(self.first_number.wrapping_add(count), packet)));
        true
    }
}
