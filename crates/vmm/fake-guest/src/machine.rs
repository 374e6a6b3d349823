//! A VM's configuration, and the memory that outlives its VMM.

use console_wire::Port;
use sel4_virt_sys::{EventPage, Link};
use virtio_mmio_front::RegisterPage;
use vm_config::GuestAddress;
use vm_config::{GuestRange, Served, Trigger, Virtio, VmConfig};
use vm_control::Desk;
use vmm::boot::Images;
use vmm::devices::{Devices, VirtioPages};
use vmm::{Events, Parts, Slot};
use zerocopy::FromZeros;

pub const RAM: GuestRange = GuestRange { base: GuestAddress(0x4000_0000), size: 64 << 20 };
/// The peer whose device this VM serves. Peer 0 serves this VM.
pub const CLIENT: usize = 1;
/// Passed-through interrupts below this index are edges, and this one is a level.
pub const LEVEL: usize = 31;
/// The header of an arm64 `Image`, which is all of a kernel that the VMM looks at.
pub const KERNEL: [u8; 64] = {
    let mut header = [0; 64];
    (header[56], header[57], header[58], header[59]) = (b'A', b'R', b'M', 0x64);
    header
};
pub const INITRD: &[u8] = b"initrd";

pub fn config(vcpus: usize) -> VmConfig {
    VmConfig {
        vcpus,
        shares_vmm_core: true,
        ram: RAM,
        has_rtc: true,
        has_agent: true,
        virtio: vec![Virtio { id: 2, own_window: None, is_polled: true, peer: 0 }],
        served: vec![Served {
            label: "client.0".into(),
            window: GuestRange { base: RAM.end(), size: 2 << 20 },
            peer: CLIENT,
            shares_core: true,
            is_device: true,
        }],
        passthrough_interrupts: [vec![Trigger::Edge; LEVEL], vec![Trigger::Level]].concat(),
        watchdog_seconds: Some(10),
        obeys_host: true,
        ..Default::default()
    }
}

pub struct Machine {
    pub config: VmConfig,
    pub port: Box<Port>,
    pub registers: RegisterPage,
    pub link: Link,
    pub served: Link,
    pub events: EventPage,
    pub manager_link: Link,
    pub desk: Option<Box<Desk>>,
}

impl Machine {
    pub fn new(config: VmConfig) -> Self {
        Self {
            port: Port::new_box_zeroed().unwrap(),
            registers: RegisterPage::new_zeroed(),
            link: Link::new_zeroed(),
            served: Link::new_zeroed(),
            events: EventPage::new_zeroed(),
            manager_link: Link::new_zeroed(),
            desk: config.management.as_ref().map(|_| Desk::new_box_zeroed().unwrap()),
            config,
        }
    }

    /// Room for what a manager loads. Each VMM needs its own.
    pub fn new_store(&self) -> Vec<u8> {
        vec![0; self.config.management.as_ref().map_or(0, |it| it.store_bytes.try_into().unwrap())]
    }

    pub(crate) fn parts<'a>(&'a self, store: &'a mut [u8]) -> Parts<'a> {
        let (config, desk) = (&self.config, self.desk.as_deref());
        let pages = VirtioPages { registers: &self.registers, link: &self.link };
        let served = vec![(&self.served, &config.served[0])];
        let management = config.management.as_ref().zip(desk);
        Parts {
            config,
            images: Images { kernel: &KERNEL, initrd: INITRD },
            devices: Devices::new(config, &self.port, desk, [pages]),
            events: config.is_service.then(|| Events::new(&self.events, served)),
            slot: management
                .map(|(config, desk)| Slot::new(config, &self.manager_link, desk, store)),
        }
    }
}
