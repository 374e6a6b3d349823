//! Where a VM is in its life cycle.

use vm_config::{Restart, Start, VmConfig};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum After {
    Off,
    Reboot,
    /// A reboot that the restart policy asks for.
    Restart,
    /// What the board's own start would bring.
    Fresh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    Off,
    On,
    /// Waiting for the backends to let go of the guest's memory.
    Stopping(After),
    /// Going over its memory in turns. A slot's is wiped for the next occupant. Any other is cleaned
    /// from the caches, or the last boot's lines could land on what the next stores with its MMU off.
    Scrubbing {
        offset: u64,
        next: u64,
        after: After,
    },
    Resting {
        until: u64,
    },
}

pub struct Life {
    pub(super) restart: Restart,
    pub(super) is_slot: bool,
    pub(super) start: Start,
    pub(super) obeys_host: bool,
    pub(super) power: Power,
    /// The deadline of a shutdown that was asked for, and what follows it.
    pub(super) shutdown: Option<(u64, After)>,
    /// When the power button is next pressed, during that shutdown.
    pub(super) next_press: u64,
    pub(super) booted_at: u64,
    /// Loading holds the core, so a reboot before this time waits.
    pub(super) next_load: u64,
    pub(crate) quick_restarts: u32,
    pub(crate) boots: u64,
    pub(crate) crashes: u64,
}

impl Life {
    pub fn new(config: &VmConfig) -> Self {
        Self {
            restart: config.restart,
            is_slot: config.management.is_some(),
            start: config.start,
            obeys_host: config.obeys_host,
            power: Power::Off,
            shutdown: None,
            next_press: 0,
            booted_at: 0,
            next_load: 0,
            quick_restarts: 0,
            boots: 0,
            crashes: 0,
        }
    }

    pub fn power(&self) -> Power {
        self.power
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutdown.is_some()
    }

    /// When [`super::LifeCycle::advance`] next has something to do.
    pub fn deadline(&self) -> u64 {
        match self.power {
            Power::On => self.shutdown.map_or(u64::MAX, |(end, _)| end.min(self.next_press)),
            Power::Scrubbing { next: deadline, .. } | Power::Resting { until: deadline } => {
                deadline
            }
            Power::Off | Power::Stopping(_) => u64::MAX,
        }
    }

    pub(super) fn is_wiped_for(&self, after: After) -> bool {
        self.is_slot && matches!(after, After::Off | After::Fresh)
    }
}
