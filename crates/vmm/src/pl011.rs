//! A PL011 UART (Arm DDI 0183) whose FIFOs are a console port's rings.

use console_wire::{Duplex, Ring};
use vm_control::Desk;

use crate::primecell_id;

const DATA: usize = 0x00;
const FLAGS: usize = 0x18;
const INTERRUPT_MASK: usize = 0x38;
const RAW_INTERRUPTS: usize = 0x3c;
const MASKED_INTERRUPTS: usize = 0x40;
/// From the IrDA divisor to the FIFO levels. They are kept, and change nothing.
const SETTINGS: core::ops::Range<usize> = 0x20..INTERRUPT_MASK;

const RECEIVE_EMPTY: u32 = 1 << 4;
const TRANSMIT_FULL: u32 = 1 << 5;
const TRANSMIT_EMPTY: u32 = 1 << 7;
const RECEIVE_INTERRUPT: u32 = 1 << 4;
const TRANSMIT_INTERRUPT: u32 = 1 << 5;

/// After a transmit interrupt a driver may write this much without looking.
const FIFO_BYTES: u32 = 32;

pub struct Pl011<'a> {
    pub rings: &'a Duplex,
    /// A second terminal, for the VM's manager.
    desk: Option<&'a Desk>,
    settings: [u32; 6],
    interrupt_mask: u32,
    /// Bytes written since the FIFO last seemed full.
    written: u32,
}

impl<'a> Pl011<'a> {
    pub fn new(rings: &'a Duplex, desk: Option<&'a Desk>) -> Self {
        Self { rings, desk, settings: [0, 0, 0, 0, 0x300, 0x12], interrupt_mask: 0, written: 0 }
    }

    pub fn interrupt(&self) -> bool {
        self.interrupt_mask != 0 && self.raw_interrupts() & self.interrupt_mask != 0
    }

    /// The input that has a byte, if any has.
    pub fn input(&self) -> Option<&'a Ring> {
        let typed = || self.desk.map(|desk| &desk.typed).filter(|ring| !ring.is_empty());
        Some(&self.rings.input).filter(|ring| !ring.is_empty()).or_else(typed)
    }

    fn can_transmit(&self) -> bool {
        self.rings.output.space() >= FIFO_BYTES
    }

    fn raw_interrupts(&self) -> u32 {
        let receive = if self.input().is_none() { 0 } else { RECEIVE_INTERRUPT };
        receive | if self.can_transmit() { TRANSMIT_INTERRUPT } else { 0 }
    }

    pub fn read(&mut self, offset: usize) -> u32 {
        match offset {
            DATA => self.input().and_then(Ring::pop).map_or(0, u32::from),
            FLAGS => {
                let receive = if self.input().is_none() { RECEIVE_EMPTY } else { 0 };
                // Seeming full now and then, as a real FIFO is, moves Linux on to its interrupt
                // handler, which does not read this register before every byte.
                let seems_full = self.written >= FIFO_BYTES;
                self.written %= FIFO_BYTES;
                receive
                    | if self.can_transmit() && !seems_full {
                        TRANSMIT_EMPTY
                    } else {
                        TRANSMIT_FULL
                    }
            }
            INTERRUPT_MASK => self.interrupt_mask,
            RAW_INTERRUPTS => self.raw_interrupts(),
            MASKED_INTERRUPTS => self.raw_interrupts() & self.interrupt_mask,
            _ if SETTINGS.contains(&offset) => self.settings[(offset - SETTINGS.start) / 4],
            _ => primecell_id(0x0034_1011, offset),
        }
    }

    pub fn write(&mut self, offset: usize, value: u32) {
        match offset {
            DATA => {
                self.rings.output.push(value.to_le_bytes()[0]);
                self.desk.inspect(|desk| desk.console.push(value.to_le_bytes()[0]));
                self.written = (self.written + 1).min(FIFO_BYTES);
            }
            INTERRUPT_MASK => self.interrupt_mask = value & 0x7ff,
            _ if SETTINGS.contains(&offset) => {
                self.settings[(offset - SETTINGS.start) / 4] = value & 0xffff;
            }
            _ => {}
        }
    }
}
