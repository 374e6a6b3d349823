//! A generic watchdog (Arm DEN 0094, C). The second time that it runs out, the VM has crashed.

const CONTROL: usize = 0x000;
const OFFSET: usize = 0x008;

#[derive(Default)]
pub struct Watchdog {
    is_enabled: bool,
    /// In ticks of the system counter.
    period: u64,
    pub due: Option<u64>,
    has_run_out: bool,
}

impl Watchdog {
    /// It runs before the guest has enabled it, so that a hang during the boot is noticed.
    pub fn running(period: u64, now: u64) -> Self {
        Self { period, due: Some(now + period), ..Self::default() }
    }

    pub fn read(&self, offset: usize) -> u32 {
        match offset {
            CONTROL => {
                u32::from(self.is_enabled) | u32::from(self.is_enabled && self.has_run_out) << 1
            }
            OFFSET => crate::low32(self.period),
            _ => 0,
        }
    }

    /// `offset` counts from the control frame, which the refresh frame follows.
    pub fn write(&mut self, offset: usize, value: u32, now: u64) {
        match offset {
            CONTROL => {
                (self.is_enabled, self.due) = (value & 1 != 0, (value & 1 != 0).then_some(now))
            }
            OFFSET => self.period = value.into(),
            _ => {}
        }
        if self.is_enabled {
            self.refresh(now);
        }
    }

    pub fn refresh(&mut self, now: u64) {
        (self.due, self.has_run_out) = (self.due.map(|_| now + self.period), false);
    }

    /// The second period starts now, so a VM that was kept from running gets its chance.
    pub fn has_expired(&mut self, now: u64) -> bool {
        if self.due.is_none_or(|due| due > now) {
            return false;
        }
        self.due = Some(now + self.period);
        core::mem::replace(&mut self.has_run_out, true)
    }
}
