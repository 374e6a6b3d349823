//! The virtual machine's addresses and interrupt lines. The device tree and the VMM both take
//! them from here, so they cannot disagree.

use serde::{Deserialize, Serialize};

use crate::GuestAddress;

pub const PAGE: u64 = 0x1000;
pub const MAX_VCPUS: usize = 4;
pub const MAX_VIRTIO: usize = 24;
pub const MAX_PEERS: usize = 24;
pub const MAX_REGIONS: usize = 16;
/// What Linux on arm64 reads of a command line, less what the built-in one has already.
pub const MAX_CMDLINE_BYTES: usize = 1800;
pub const MAX_SERVED: usize = 256;
pub const MAX_PASSTHROUGH_INTERRUPTS: usize = 32;
/// SGIs, PPIs and SPIs together.
pub const INTERRUPT_LINES: usize = 128;
pub const FIRST_SPI: u8 = 32;
/// The handle of the controller that a VM's real devices interrupt.
pub const fn interrupt_parent(is_service: bool) -> u32 {
    if is_service { 3 } else { 1 }
}
/// Handles from here up are free for passed-through devices.
pub const FIRST_FREE_PHANDLE: u32 = 0x100;

/// Where the emulated devices are. With the default base they lie as on QEMU's `virt` machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceMap {
    pub base: GuestAddress,
}

impl Default for DeviceMap {
    fn default() -> Self {
        Self { base: GuestAddress(0x0800_0000) }
    }
}

impl DeviceMap {
    pub const SIZE: u64 = 0x400_0000;
    pub const CPU_INTERFACE_SIZE: u64 = 2 * PAGE;

    pub fn distributor(self) -> GuestAddress {
        self.base
    }

    pub fn cpu_interface(self) -> GuestAddress {
        self.base + 0x1_0000
    }

    /// A read-only page of code that each vCPU runs before the guest's own.
    pub fn stub(self) -> GuestAddress {
        self.base + 0x2_0000
    }

    pub fn console(self) -> GuestAddress {
        self.base + 0x100_0000
    }

    pub fn rtc(self) -> GuestAddress {
        self.base + 0x101_0000
    }

    pub fn agent(self) -> GuestAddress {
        self.base + 0x104_0000
    }

    pub fn events(self) -> GuestAddress {
        self.base + 0x105_0000
    }

    /// The control frame. The refresh frame is the next page.
    pub fn watchdog(self) -> GuestAddress {
        self.base + 0x106_0000
    }

    pub fn doorbell(self, region: usize) -> GuestAddress {
        self.base + 0x107_0000 + region as u64 * PAGE
    }

    /// The registers through which a VM talks to the board's keeper.
    pub fn post(self) -> GuestAddress {
        self.base + 0x108_0000
    }

    /// What the board's caretaker tells this VM.
    pub fn notice(self) -> GuestAddress {
        self.base + 0x110_0000
    }

    /// In the caretaker: every port's records.
    pub fn logbook(self) -> GuestAddress {
        self.base + 0x120_0000
    }

    /// In the caretaker: every VM's notice.
    pub fn notices(self) -> GuestAddress {
        self.base + 0x1a0_0000
    }

    pub fn virtio(self, index: usize) -> GuestAddress {
        self.base + 0x200_0000 + index as u64 * PAGE
    }

    pub fn link(self, index: usize) -> GuestAddress {
        self.base + 0x300_0000 + index as u64 * PAGE
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trigger {
    Level,
    Edge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Line {
    Timer,
    Console,
    Agent,
    Rtc,
    PowerButton,
    Virtio(usize),
    Doorbell(usize),
    /// Tells a service VM to look at its events.
    Upcall,
    Passthrough(usize, Trigger),
}

impl Line {
    /// The GIC's interrupt ID.
    #[expect(
        clippy::cast_possible_truncation,
        reason = "the planner keeps indexes within the limits"
    )]
    pub const fn number(self) -> u8 {
        match self {
            Self::Timer => 27,
            Self::Console => 33,
            Self::Rtc => 34,
            Self::Agent => 35,
            Self::Virtio(index) => 48 + index as u8,
            Self::Upcall => 36,
            Self::PowerButton => 37,
            Self::Doorbell(index) => 80 + index as u8,
            Self::Passthrough(index, _) => 96 + index as u8,
        }
    }

    pub const fn bit(self) -> u128 {
        1 << self.number()
    }

    pub fn trigger(self) -> Trigger {
        match self {
            Self::Upcall | Self::PowerButton | Self::Doorbell(_) => Trigger::Edge,
            Self::Passthrough(_, trigger) => trigger,
            _ => Trigger::Level,
        }
    }

    /// The three cells that name this line in a device tree.
    pub fn cells(self) -> [u32; 3] {
        let flags = match self.trigger() {
            Trigger::Edge => 1,
            Trigger::Level => 4,
        };
        match self.number().checked_sub(FIRST_SPI) {
            Some(spi) => [0, spi.into(), flags],
            None => [1, u32::from(self.number() - 16), 0xf00 | flags],
        }
    }
}

impl crate::VmConfig {
    /// Every line that something drives.
    pub fn lines(&self) -> impl Iterator<Item = Line> {
        let passthrough = self.passthrough_interrupts.iter().enumerate();
        [Line::Timer, Line::Console, Line::Agent, Line::Rtc, Line::Upcall, Line::PowerButton]
            .into_iter()
            .chain((0..self.virtio.len()).map(Line::Virtio))
            .chain((0..self.regions.len()).map(Line::Doorbell))
            .chain(passthrough.map(|(index, &trigger)| Line::Passthrough(index, trigger)))
    }
}
