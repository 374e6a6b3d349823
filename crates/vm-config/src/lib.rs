//! What a VMM is told about its VM, and the device tree and boot layout that follow from it.
//! The planner writes these values at build time, so they are trusted.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod address;
mod cmdline;
mod device_tree;
mod layout;
mod machine;
pub mod pd;
mod system_register;

use alloc::string::String;
use alloc::vec::Vec;

pub use address::*;
pub use cmdline::with_panic_words;
pub use device_tree::{FromBoard, device_tree};
pub use layout::{BootError, BootLayout};
pub use machine::*;
use serde::{Deserialize, Serialize};
pub use system_register::{RegisterNumbers, SystemRegister};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VmConfig {
    pub name: String,
    pub cmdline: String,
    pub vcpus: usize,
    /// The core of each vCPU. The VMM runs on that of the first.
    pub cores: [u8; MAX_VCPUS],
    /// The system uses several cores, so the VMM can be woken while a vCPU is exiting.
    pub is_smp: bool,
    /// Another VM or a component runs on the VMM's core.
    pub shares_vmm_core: bool,
    /// Its one vCPU has a core to itself and no budget, so waiting there costs nobody any time.
    pub may_spin: bool,
    /// One bit for each vCPU that can reach a physical timer which the timer PD does not use.
    pub unused_physical_timers: u8,
    pub ram: GuestRange,
    pub map: DeviceMap,
    pub has_rtc: bool,
    pub has_agent: bool,
    /// It can talk to the board's keeper.
    pub has_post: bool,
    /// It takes its time from the board's caretaker, and does not boot before that is known.
    pub awaits_notice: bool,
    /// Devices that this VM uses.
    pub virtio: Vec<Virtio>,
    /// A service VM takes its real devices' interrupts through its event page.
    pub is_service: bool,
    /// Devices that this VM serves.
    pub served: Vec<Served>,
    pub passthrough_nodes: Vec<Node>,
    pub passthrough_interrupts: Vec<Trigger>,
    /// One bit for each of `virtio` that the VM does not get in this boot.
    pub absent_virtio: u32,
    pub regions: Vec<SharedRegion>,
    /// The time-out that the guest's driver starts with, if the VM has a watchdog.
    pub watchdog_seconds: Option<u32>,
    /// The guest is known to enable its watchdog, so one that fails to has hung.
    pub watches_boot: bool,
    pub restart: Restart,
    /// Whoever is on the serial line may shut it down.
    pub obeys_host: bool,
    pub management: Option<Management>,
    pub start: Start,
}

impl VmConfig {
    /// True for a vCPU on another core than its VMM.
    pub fn is_remote(&self, vcpu: usize) -> bool {
        self.cores[vcpu] != self.cores[0]
    }

    /// The vCPUs that have a [`spare`]: the remote ones, and with them the first.
    pub fn vcpus_with_spares(&self) -> impl Iterator<Item = usize> {
        let spans_cores = (0..self.vcpus).any(|vcpu| self.is_remote(vcpu));
        (0..self.vcpus).filter(move |&vcpu| self.is_remote(vcpu) || vcpu == 0 && spans_cores)
    }
}

/// The kernel's number for a vCPU's spare: another on the same core, which the guest never sees.
pub const fn spare(vcpu: usize) -> usize {
    MAX_VCPUS + vcpu
}

/// Who boots a VM when the board starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    #[default]
    ByItsVmm,
    /// The caretaker may have a newer image of it.
    ByCaretaker,
    /// It is off until its manager is asked to start it.
    OnRequest,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    Never,
    #[default]
    OnFailure,
    /// Also when it powers itself off.
    Always,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Management {
    /// Which of this VM's peers manages it.
    pub peer: usize,
    /// The room for an image that the manager loads. With none, it cannot.
    pub store_bytes: u64,
    /// Such an image must be signed for this key.
    pub key: Option<[u8; 32]>,
}

/// Memory with a doorbell, that the VM shares with components or other VMs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharedRegion {
    pub name: String,
    pub range: GuestRange,
    /// Which of this VM's peers is its other user.
    pub peer: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Virtio {
    pub id: u32,
    /// The device's own window. Without one, its window is the whole RAM.
    pub own_window: Option<GuestRange>,
    pub is_polled: bool,
    /// Which of this VM's peers serves it.
    pub peer: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Served {
    pub label: String,
    pub window: GuestRange,
    pub peer: usize,
    /// Whether the guest runs on the service VM's core.
    pub shares_core: bool,
    /// False for a link that carries a manager's orders.
    pub is_device: bool,
}

/// A device tree node of a real device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub properties: Vec<(String, Vec<u8>)>,
    pub children: Vec<Node>,
}
