//! A PL031 real-time clock (Arm DDI 0224). A guest that sets it changes only its own time.

use crate::primecell_id;

const DATA: usize = 0x00;
const MATCH: usize = 0x04;
const LOAD: usize = 0x08;
const CONTROL: usize = 0x0c;
const INTERRUPT_MASK: usize = 0x10;
const RAW_INTERRUPT: usize = 0x14;
const MASKED_INTERRUPT: usize = 0x18;
const CLEAR_INTERRUPT: usize = 0x1c;

/// `uptime` is the system counter in whole seconds.
#[derive(Default)]
pub struct Pl031 {
    /// The board's time at an uptime of zero.
    epoch: u32,
    /// How far the guest has set its own time ahead of the board's.
    lead: u32,
    loaded: u32,
    matched: u32,
    /// The uptime at which the alarm rings.
    pub alarm: Option<u64>,
    rang: bool,
    unmasked: bool,
}

impl Pl031 {
    pub fn interrupt(&self) -> bool {
        self.rang && self.unmasked
    }

    pub fn tick(&mut self, uptime: u64) {
        self.rang |= self.alarm.take_if(|alarm| *alarm <= uptime).is_some();
    }

    pub fn follow(&mut self, epoch: u32) {
        self.epoch = epoch;
    }

    fn seconds(&self, uptime: u64) -> u32 {
        crate::low32(uptime).wrapping_add(self.epoch).wrapping_add(self.lead)
    }

    pub fn read(&self, offset: usize, uptime: u64) -> u32 {
        match offset {
            DATA => self.seconds(uptime),
            MATCH => self.matched,
            LOAD => self.loaded,
            CONTROL => 1,
            INTERRUPT_MASK => self.unmasked.into(),
            RAW_INTERRUPT => self.rang.into(),
            MASKED_INTERRUPT => self.interrupt().into(),
            _ => primecell_id(0x0014_1031, offset),
        }
    }

    pub fn write(&mut self, offset: usize, value: u32, uptime: u64) {
        match offset {
            MATCH => self.matched = value,
            LOAD => {
                self.loaded = value;
                self.lead = self.lead.wrapping_add(value.wrapping_sub(self.seconds(uptime)));
            }
            INTERRUPT_MASK => self.unmasked = value & 1 != 0,
            CLEAR_INTERRUPT if value & 1 != 0 => self.rang = false,
            _ => {}
        }
        if matches!(offset, MATCH | LOAD) {
            self.alarm = Some(uptime + u64::from(self.matched.wrapping_sub(self.seconds(uptime))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_runs_from_what_was_loaded_and_rings_on_a_match() {
        let mut rtc = Pl031::default();
        rtc.write(LOAD, 1000, 7);
        rtc.write(MATCH, 1005, 8);
        rtc.write(INTERRUPT_MASK, 1, 8);
        rtc.tick(11);
        assert_eq!((rtc.read(DATA, 11), rtc.interrupt()), (1004, false));
        rtc.tick(12);
        assert!(rtc.interrupt());
        rtc.follow(500);
        assert_eq!(rtc.read(DATA, 12), 1505);
    }
}
