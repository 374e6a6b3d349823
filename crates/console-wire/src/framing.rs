//! The serial line's format once a program, not a person, is at its other end.
//!
//! `FF n` selects stream `n` for the bytes that follow, `FF FF` is a literal `FF`, and `FF FE`
//! asks for this format. No terminal sends `FF`, which UTF-8 never uses.

use crate::Stream;

pub(crate) const ESCAPE: u8 = 0xff;
pub const HELLO: [u8; 2] = [ESCAPE, 0xfe];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId {
    /// The VMs in the plan's order, then the other PDs. Below 64.
    pub port: u8,
    pub stream: Stream,
}

#[derive(Default)]
pub struct Encoder {
    selected: Option<StreamId>,
}

impl Encoder {
    /// The most bytes that one call to [`Self::encode`] emits.
    pub const MAX_EXPANSION: u32 = 4;

    pub fn encode(&mut self, id: StreamId, byte: u8, mut emit: impl FnMut(u8)) {
        if self.selected.replace(id) != Some(id) {
            emit(ESCAPE);
            emit(id.port << 2 | id.stream as u8);
        }
        if byte == ESCAPE {
            emit(ESCAPE);
        }
        emit(byte);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decoded {
    Hello,
    /// A byte from before any stream was selected: firmware, a boot loader or a person.
    Unframed(u8),
    Data(StreamId, u8),
}

#[derive(Default)]
pub struct Decoder {
    selected: Option<StreamId>,
    escaped: bool,
}

impl Decoder {
    pub fn decode(&mut self, byte: u8) -> Option<Decoded> {
        let escaped = core::mem::take(&mut self.escaped);
        if !escaped && byte == ESCAPE {
            self.escaped = true;
            None
        } else if !escaped || byte == ESCAPE {
            Some(self.selected.map_or(Decoded::Unframed(byte), |id| Decoded::Data(id, byte)))
        } else if byte == HELLO[1] {
            Some(Decoded::Hello)
        } else {
            let stream = Stream::ALL.get(usize::from(byte & 3));
            self.selected = stream.map(|&stream| StreamId { port: byte >> 2, stream });
            None
        }
    }
}
