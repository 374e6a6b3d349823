//! Classic BPF, as nested conditions. A frame that is too short for a field ends a program with zero.

use interfaces::Instruction;

pub type Program = Vec<Instruction>;

const LOAD_WORD: u16 = 0x20;
const LOAD_HALF: u16 = 0x28;
const LOAD_BYTE: u16 = 0x30;
/// Added to a load, in place of its absolute mode.
const INDEXED: u16 = 0x20;
const INDEX_BY_HEADER_LENGTH: u16 = 0xb1;
const AND: u16 = 0x54;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_AT_LEAST: u16 = 0x35;
/// Where Linux shows what it knows about a frame.
const ANCILLARY: u32 = 0xffff_f000;

fn instruction(code: u16, operand: u32) -> Instruction {
    Instruction { code, if_true: 0, if_false: 0, operand }
}

/// A big-endian number in a frame.
#[derive(Clone)]
pub struct Field(Program);

pub fn byte(offset: u32) -> Field {
    Field(vec![instruction(LOAD_BYTE, offset)])
}

pub fn half(offset: u32) -> Field {
    Field(vec![instruction(LOAD_HALF, offset)])
}

pub fn word(offset: u32) -> Field {
    Field(vec![instruction(LOAD_WORD, offset)])
}

/// Linux's `pkt_type`.
pub fn direction() -> Field {
    word(ANCILLARY + 4)
}

/// 1 if Linux has taken a VLAN tag out of the frame.
pub fn is_tagged() -> Field {
    word(ANCILLARY + 48)
}

fn jump(code: u16, operand: u32, if_true: usize, if_false: usize) -> Instruction {
    let [if_true, if_false] = [if_true, if_false].map(|skip| skip.try_into().expect("it is short"));
    Instruction { code, if_true, if_false, operand }
}

impl Field {
    /// Its offset counts from the end of the IPv4 header that starts at `header`.
    pub fn after_ipv4(self, header: u32) -> Self {
        let load = instruction(self.0[0].code + INDEXED, header + self.0[0].operand);
        Self(vec![instruction(INDEX_BY_HEADER_LENGTH, header), load])
    }

    pub fn masked(mut self, mask: u32) -> Self {
        self.0.push(instruction(AND, mask));
        self
    }

    /// Runs `then` if the field has one of these values.
    pub fn when(self, values: &[u32], then: &[Program]) -> Program {
        let (then, last) = (then.concat(), values.len().saturating_sub(1));
        let compare = |(index, &value)| {
            jump(JUMP_IF_EQUAL, value, last - index, if index == last { then.len() } else { 0 })
        };
        let comparisons: Program = values.iter().enumerate().map(compare).collect();
        if values.is_empty() { Vec::new() } else { [self.0, comparisons, then].concat() }
    }

    pub fn unless(self, value: u32, then: &Program) -> Program {
        [&self.0[..], &[jump(JUMP_IF_EQUAL, value, then.len(), 0)], then].concat()
    }

    pub fn when_below(self, limit: u32, then: &Program) -> Program {
        [&self.0[..], &[jump(JUMP_IF_AT_LEAST, limit, then.len(), 0)], then].concat()
    }
}
