//! The branches of Armv8.0 (Arm ARM, C4.1), which the VMM carries out itself while it steps a guest.

use crate::{Frame, low32};

pub const EXCEPTION_RETURN: u32 = 0xd69f_03e0;
const LINK_REGISTER: usize = Frame::x(30);

/// The registers after `instruction`, if it is a branch.
pub fn follow(instruction: u32, before: &Frame) -> Option<Frame> {
    let is = |mask: u32, pattern: u32| instruction & mask == pattern;
    let bit = |index: u32| instruction >> index & 1 != 0;
    let register =
        |shift: u32| Frame::operand(instruction >> shift).map_or(0, |index| before.0[index]);
    let pc = before.0[Frame::PC];
    let next = pc.wrapping_add(4);
    let relative = |shift: u32, bits: u32| {
        let words = (instruction << (32 - shift - bits)).cast_signed() >> (32 - bits);
        pc.wrapping_add_signed(4 * i64::from(words))
    };
    let only_if = |is_taken: bool, target: u64| if is_taken { target } else { next };

    let (target, links) = if is(0x7c00_0000, 0x1400_0000) {
        // B and BL
        (relative(0, 26), bit(31))
    } else if is(0xff00_0010, 0x5400_0000) {
        // B.cond
        (only_if(holds(instruction & 15, before.0[Frame::PSTATE]), relative(5, 19)), false)
    } else if is(0x7e00_0000, 0x3400_0000) {
        // CBZ and CBNZ
        let value = if bit(31) { register(0) } else { low32(register(0)).into() };
        (only_if((value != 0) == bit(24), relative(5, 19)), false)
    } else if is(0x7e00_0000, 0x3600_0000) {
        // TBZ and TBNZ
        let index = u32::from(bit(31)) << 5 | instruction >> 19 & 31;
        (only_if((register(0) >> index & 1 != 0) == bit(24), relative(5, 14)), false)
    } else if is(0xffdf_fc1f, 0xd61f_0000) || is(0xffff_fc1f, 0xd65f_0000) {
        // BR, BLR and RET
        (register(5), bit(21))
    } else {
        return None;
    };
    let mut after = *before;
    after.0[Frame::PC] = target;
    if links {
        after.0[LINK_REGISTER] = next;
    }
    Some(after)
}

fn holds(condition: u32, pstate: u64) -> bool {
    let [negative, zero, carry, overflow] = [31, 30, 29, 28].map(|bit| pstate >> bit & 1 != 0);
    let holds_if_even = match condition >> 1 {
        0 => zero,
        1 => carry,
        2 => negative,
        3 => overflow,
        4 => carry && !zero,
        5 => negative == overflow,
        6 => negative == overflow && !zero,
        _ => return true,
    };
    holds_if_even == (condition & 1 == 0)
}
