//! How the protection domains are wired: what the planner writes and the PD programs rely on.

use alloc::string::String;
use alloc::vec::Vec;

pub use microkit_rt::Invocations;
use serde::{Deserialize, Serialize};

use crate::{MAX_PEERS, PAGE, RegisterNumbers, VmConfig};

/// Where regions are mapped in a PD.
pub mod address {
    use super::PAGE;

    /// A [`super::Setup`], in postcard's format.
    pub const SETUP: u64 = 0x1000_0000;
    pub const SETUP_SIZE: u64 = 0x2_0000;
    pub const PORT_SIZE: u64 = 0x2_0000;
    pub const COMPONENT_LOG_SIZE: u64 = 5 * PAGE;
    pub const EVENTS: u64 = 0x3300_0000;
    pub const CONTROL_LINK: u64 = 0x3400_0000;
    pub const DESK: u64 = 0x3420_0000;
    pub const STUB: u64 = 0x3600_0000;
    pub const NOTICE: u64 = 0x3800_0000;
    pub const LOGBOOK: u64 = 0x3900_0000;
    pub const STORE: u64 = 0x8_0000_0000;
    pub const KERNEL: u64 = 0x10_0000_0000;
    pub const INITRD: u64 = 0x20_0000_0000;
    /// In a managed guest's VMM, the windows follow it.
    pub const RAM: u64 = 0x30_0000_0000;

    /// A PD's own console port is number 0. The console PD has them all.
    pub const fn port(index: usize) -> u64 {
        0x2000_0000 + index as u64 * PORT_SIZE
    }

    pub const fn registers(device: usize) -> u64 {
        0x3000_0000 + device as u64 * PAGE
    }

    pub const fn link(device: usize) -> u64 {
        0x3100_0000 + device as u64 * PAGE
    }

    pub const fn served_link(index: usize) -> u64 {
        0x3200_0000 + index as u64 * PAGE
    }

    /// A VMM's own is number 0. The timer PD has them all.
    pub const fn timer_page(index: usize) -> u64 {
        0x3500_0000 + index as u64 * PAGE
    }

    pub const fn component_log(index: usize) -> u64 {
        0x3700_0000 + index as u64 * COMPONENT_LOG_SIZE
    }

    /// Where a PD sees a board's physical address.
    pub const fn physical(address: u64) -> u64 {
        0x40_0000_0000 + address
    }
}

/// Microkit channel numbers. The console PD uses a port's number, and the timer PD a VM's.
pub mod channel {
    use super::MAX_PEERS;

    pub const CONSOLE: usize = 61;
    pub const TIMER: usize = 60;
    /// The console PD's and the timer PD's own hardware.
    pub const INTERRUPT: usize = 59;
    pub const TICK: usize = 58;
    pub const FAST_TICK: usize = 57;
    /// In the console PD: the components' supervisor, which has all of their ports.
    pub const COMPONENTS: usize = 56;

    pub const fn peer(index: usize) -> usize {
        index
    }

    pub const fn passthrough(index: usize) -> usize {
        MAX_PEERS + index
    }

    /// In the console PD, after the ports of the VMs and of the timer PD.
    pub const fn supervisor(vm: usize) -> usize {
        MAX_PEERS + 1 + vm
    }
}

/// The numbers that differ between builds of seL4, as the SDK gives them.
#[derive(Clone, Copy, Debug, Default)]
pub struct KernelNumbers {
    pub invocations: Invocations,
    pub registers: RegisterNumbers,
}

#[derive(Serialize, Deserialize)]
pub struct Setup<T> {
    pub invocations: Invocations,
    pub program: T,
}

#[derive(Serialize, Deserialize)]
pub struct VmmSetup {
    pub vm: VmConfig,
    pub kernel_len: usize,
    pub initrd_len: usize,
    pub patches: Vec<Patch>,
    /// Stops the DMA of the VM's real devices.
    pub stop_sequence: Vec<RegisterWrite>,
    pub vcpu_priority: u8,
    /// How much is mapped at [`address::RAM`].
    pub memory_bytes: u64,
    pub registers: RegisterNumbers,
    pub rtc: Option<Rtc>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegisterWrite {
    pub address: u64,
    pub value: u32,
    #[serde(default)]
    pub width: Width,
    /// How long the device then needs.
    #[serde(default)]
    pub microseconds: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Width {
    Byte,
    Half,
    #[default]
    Word,
}

/// A firmware fact is a 32-bit length and, from its eighth byte, the value of a property.
pub const FACT_BYTES: u64 = 128;

/// Gives a property of a passed-through node the value of a firmware fact, if that is not empty.
#[derive(Serialize, Deserialize)]
pub struct Patch {
    pub node: String,
    pub property: String,
    pub address: u64,
}

#[derive(Serialize, Deserialize)]
pub struct ConsoleSetup {
    pub uart: Uart,
    /// The VMs' names, then the timer PD's, then the components'.
    pub ports: Vec<String>,
    pub vms: u8,
    pub attached: u8,
    /// The host tool is known to be listening, so there is no need to wait for its greeting.
    pub starts_framed: bool,
    pub has_logbook: bool,
}

#[derive(Serialize, Deserialize)]
pub struct TimerSetup {
    pub vms: usize,
    pub alarm: Alarm,
    pub entropy: Option<Entropy>,
    /// The address of the firmware's fact.
    pub serial_number: Option<u64>,
    pub keeper: Option<KeeperSetup>,
}

#[derive(Serialize, Deserialize)]
pub struct KeeperSetup {
    pub plan: vm_control::keeper::Plan,
    /// The address of a [`BootWords`].
    pub boot_words: u64,
    /// Whether the boot loader has filled that in.
    pub has_slots: bool,
    pub power: Power,
}

/// Words of RAM that seL4 leaves alone, by their offsets.
pub struct BootWords;

impl BootWords {
    /// Why the board is stopping, or has stopped.
    pub const FAREWELL: u64 = 0;
    /// The boot loader moves that here, so that a hang of seL4's start is on record too.
    pub const LAST_FAREWELL: u64 = 4;
    /// The boot loader's choice of slot.
    pub const SLOT: u64 = 8;
    pub const BYTES: u64 = 12;
}

/// How a board is reset, switched off and watched.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Power {
    /// With system slots the boot loader does this too, so that the watchdog covers seL4's start.
    pub start: Vec<RegisterWrite>,
    pub feed: Vec<RegisterWrite>,
    pub reset: Vec<RegisterWrite>,
    pub off: Vec<RegisterWrite>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Uart {
    Pl011 { address: u64 },
    BcmMini { address: u64 },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Alarm {
    /// The EL1 physical timer, where the kernel exports it.
    ArmPhysical,
    BcmSystemTimer {
        address: u64,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rtc {
    Pl031 { address: u64 },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Entropy {
    /// `/chosen/rng-seed` in a device tree that the firmware left outside seL4's memory.
    DeviceTree {
        address: u64,
        size: u64,
    },
    FirmwareFact {
        address: u64,
    },
}
