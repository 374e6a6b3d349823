//! The distributor's registers, as a GIC without security extensions has them.

use vm_config::{FIRST_SPI, INTERRUPT_LINES};

use super::{Gic, SGIS};
use crate::set_bits;

const CONTROL: usize = 0x000;
const TYPE: usize = 0x004;
const IMPLEMENTER: usize = 0x008;
const GROUP: usize = 0x080;
const SET_ENABLE: usize = 0x100;
const CLEAR_ENABLE: usize = 0x180;
const SET_PENDING: usize = 0x200;
const CLEAR_PENDING: usize = 0x280;
const SET_ACTIVE: usize = 0x300;
const CLEAR_ACTIVE: usize = 0x380;
const PRIORITY: usize = 0x400;
const TARGETS: usize = 0x800;
const CONFIGURATION: usize = 0xc00;
const SEND_SGI: usize = 0xf00;
const CLEAR_SGI: usize = 0xf10;
const SET_SGI: usize = 0xf20;
const PERIPHERAL_ID2: usize = 0xfe8;

/// List registers hold five bits of priority.
const PRIORITY_BITS: u8 = 0xf8;

/// The index of `offset` in a bank of `len` bytes at `start`.
fn within(offset: usize, start: usize, len: usize) -> Option<usize> {
    offset.checked_sub(start).filter(|&index| index < len)
}

impl Gic {
    /// Accesses are handled a byte at a time, so every width and alignment has a meaning.
    pub(super) fn read_distributor(&self, vcpu: usize, offset: usize, size: usize) -> u64 {
        let bytes = (offset..offset + size).rev();
        bytes.fold(0, |value, offset| value << 8 | u64::from(self.read_byte(vcpu, offset)))
    }

    pub(super) fn write_distributor(
        &mut self,
        vcpu: usize,
        offset: usize,
        size: usize,
        value: u64,
    ) {
        let bytes = value.to_le_bytes();
        if offset == SEND_SGI && size == 4 {
            return self.send_sgi(vcpu, bytes);
        }
        for (offset, byte) in (offset..offset + size).zip(bytes) {
            self.write_byte(vcpu, offset, byte);
        }
    }

    fn read_byte(&self, vcpu: usize, offset: usize) -> u8 {
        let bank = |lines: u128| lines.to_le_bytes().get(offset % 0x80).copied().unwrap_or(0);
        let word = |value: usize| value.to_le_bytes()[offset % 4];
        if let Some(line) = within(offset, PRIORITY, INTERRUPT_LINES) {
            return self.priorities[vcpu][line];
        } else if let Some(line) = within(offset, TARGETS, INTERRUPT_LINES) {
            return self.targets(vcpu, line);
        } else if let Some(index) = within(offset, CONFIGURATION, INTERRUPT_LINES / 4) {
            // Read-only: the wiring decides the trigger.
            let edges = set_bits(self.edge_triggered >> (4 * index) & 0xf);
            return edges.fold(0, |byte, line| byte | 2 << (2 * line));
        } else if let Some(index) = within(offset, CLEAR_SGI, 32) {
            // seL4 cannot put an SGI's source in a list register, so all come from CPU 0.
            return u8::from(self.latched.of(vcpu) >> (index % 16) & 1 != 0);
        }
        match (offset & !0x7f, offset & !3) {
            (GROUP, _) => bank(self.group1.of(vcpu)),
            (SET_ENABLE | CLEAR_ENABLE, _) => bank(self.enabled.of(vcpu)),
            (SET_PENDING | CLEAR_PENDING, _) => bank(self.pending(vcpu)),
            (SET_ACTIVE | CLEAR_ACTIVE, _) => bank(self.activated.of(vcpu) | self.listed.of(vcpu)),
            (_, CONTROL) => word(self.control as usize),
            (_, TYPE) => word((self.vcpus - 1) << 5 | (INTERRUPT_LINES / 32 - 1)),
            (_, IMPLEMENTER) => word(0x43b),
            (_, PERIPHERAL_ID2) => word(0x2b),
            _ => 0,
        }
    }

    fn targets(&self, vcpu: usize, line: usize) -> u8 {
        if line < FIRST_SPI.into() {
            return 1 << vcpu;
        }
        let routed = (0..self.vcpus).filter(|&target| self.routes[target] >> line & 1 != 0);
        routed.fold(0, |mask, target| mask | 1 << target)
    }

    fn write_byte(&mut self, vcpu: usize, offset: usize, byte: u8) {
        let bank = |byte: u8| match offset % 0x80 {
            index @ 0..16 => u128::from(byte) << (8 * index),
            _ => 0,
        };
        if let Some(line) = within(offset, PRIORITY, INTERRUPT_LINES) {
            let views = if line < FIRST_SPI.into() { vcpu..vcpu + 1 } else { 0..self.vcpus };
            self.priorities[views].iter_mut().for_each(|view| view[line] = byte & PRIORITY_BITS);
        } else if let Some(line) = within(offset, TARGETS, INTERRUPT_LINES) {
            if line >= FIRST_SPI.into() && self.vcpus > 1 {
                for (target, route) in self.routes.iter_mut().enumerate() {
                    *route = *route & !(1 << line) | u128::from(byte >> target & 1) << line;
                }
            }
        } else if let Some(index) = within(offset, CLEAR_SGI, 32) {
            self.latched.set(vcpu, u128::from(byte != 0) << (index % 16), offset >= SET_SGI);
        }
        match offset & !0x7f {
            CONTROL if offset == CONTROL => self.control = u32::from(byte & 3),
            GROUP => {
                self.group1.set(vcpu, bank(byte), true);
                self.group1.set(vcpu, bank(!byte), false);
            }
            SET_ENABLE => self.enabled.set(vcpu, bank(byte), true),
            CLEAR_ENABLE => self.enabled.set(vcpu, bank(byte), false),
            SET_PENDING => self.latched.set(vcpu, bank(byte) & !SGIS, true),
            CLEAR_PENDING => self.latched.set(vcpu, bank(byte) & !SGIS, false),
            SET_ACTIVE => self.activated.set(vcpu, bank(byte), true),
            CLEAR_ACTIVE => self.activated.set(vcpu, bank(byte), false),
            _ => {}
        }
    }

    fn send_sgi(&mut self, sender: usize, [id, _, list, filter, ..]: [u8; 8]) {
        let targets = [list, !(1 << sender), 1 << sender, 0][usize::from(filter & 3)];
        for target in set_bits(targets).filter(|&target| target < self.vcpus) {
            self.latched.set(target, 1 << (id & 0xf), true);
        }
    }
}
