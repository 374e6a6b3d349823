//! A VM, and the things that its guest, its bridge and its hardware can do to it.

use console_wire::{Port, Stream};
use sel4_virt_sys::{CONTROL, EventPage, Health, Link, Offer, feature, status};
use virtio_mmio_front::{RegisterPage, register};
use vm_config::{Line, Range, Served, Trigger, Virtio, VmConfig};
use vmm::boot::Images;
use vmm::devices::{Devices, VirtioPages};
use vmm::{Events, Exit, Frame, Notifications, Parts, Resume, Vm};
use zerocopy::FromZeros;

use crate::fake_kernel::{FakeKernel, Vcpu};

pub const RAM: Range = Range { base: 0x4000_0000, size: 64 << 20 };
pub const TIMER: u16 = Line::Timer.number() as u16;
pub const VIRTIO: u16 = Line::Virtio(0).number() as u16;
/// The peer whose device this VM serves. Peer 0 serves this VM.
pub const CLIENT: usize = 1;
/// Passed-through interrupts below this index are edges, and this one is a level.
pub const LEVEL: usize = 31;

pub mod gicd {
    pub const CONTROL: u64 = 0;
    pub const SET_ENABLE: u64 = 0x100;
    pub const CLEAR_ENABLE: u64 = 0x180;
    pub const SET_PENDING: u64 = 0x200;
    pub const PRIORITY: u64 = 0x400;
    pub const TARGETS: u64 = 0x800;
    pub const CONFIGURATION: u64 = 0xc00;
    pub const SEND_SGI: u64 = 0xf00;
}

pub mod psci {
    pub const CPU_OFF: u64 = 0x8400_0002;
    pub const CPU_ON: u64 = 0xc400_0003;
    pub const AFFINITY_INFO: u64 = 0xc400_0004;
    pub const SYSTEM_OFF: u64 = 0x8400_0008;
    pub const SYSTEM_RESET: u64 = 0x8400_0009;
}

pub const WFI: u32 = 0x0600_0000;
pub const SMC: u32 = 0x5e00_0000;
/// `ldr w1` and `str w1`, and `strb w1`.
pub const LOAD: u32 = 0x9381_0007;
pub const STORE: u32 = 0x9381_0047;
const STORE_BYTE: u32 = 0x9301_0047;

/// The interrupt ID of a passed-through line.
pub fn passthrough(index: usize) -> u16 {
    Line::Passthrough(index, Trigger::Edge).number().into()
}

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

pub struct Guest {
    pub vm: Vm<'static, FakeKernel>,
    pub config: &'static VmConfig,
    port: &'static Port,
    pub link: &'static Link,
    pub served: &'static Link,
    pub events: &'static EventPage,
}

impl Guest {
    /// Only the first vCPU runs, and it has touched nothing.
    pub fn booting(vcpus: usize) -> Self {
        Self::boot(vcpus, false)
    }

    pub fn service() -> Self {
        Self::boot(1, true)
    }

    fn boot(vcpus: usize, is_service: bool) -> Self {
        let config = leak(VmConfig {
            vcpus,
            ram: RAM,
            has_rtc: true,
            has_agent: true,
            virtio: vec![Virtio { id: 2, pool: None, is_polled: true, peer: 0 }],
            served: vec![Served {
                label: "client.0".into(),
                window: Range { base: RAM.end(), size: 2 << 20 },
                peer: CLIENT,
                shares_core: true,
            }],
            passthrough_interrupts: [vec![Trigger::Edge; LEVEL], vec![Trigger::Level]].concat(),
            ..Default::default()
        });
        let mut kernel = [0; 64];
        kernel[56..60].copy_from_slice(b"ARM\x64");
        let images = Images { kernel: leak(kernel), initrd: b"initrd" };
        let (port, link) = (leak(Port::new_zeroed()), leak(Link::new_zeroed()));
        let pages = VirtioPages { registers: leak(RegisterPage::new_zeroed()), link };
        let (served, events) = (leak(Link::new_zeroed()), leak(EventPage::new_zeroed()));
        let service = is_service.then(|| Events::new(events, vec![(served, &config.served[0])]));
        let parts = Parts {
            config,
            images,
            devices: Devices::new(config, port, None, [pages]),
            events: service,
            slot: None,
        };
        let vm = Vm::start(FakeKernel::new(), parts, false);
        Self { vm, config, port, link, served, events }
    }

    /// Every vCPU runs, and the distributor is on.
    pub fn new(vcpus: usize) -> Self {
        let mut guest = Self::booting(vcpus);
        (1..vcpus)
            .for_each(|vcpu| assert_eq!(guest.call(0, [psci::CPU_ON, vcpu as u64, RAM.base]), 0));
        guest.write_gic(0, gicd::CONTROL, 1);
        guest
    }

    pub fn cpu(&mut self, vcpu: usize) -> &mut Vcpu {
        &mut self.vm.kernel.vcpus[vcpu]
    }

    pub fn running(&self) -> Vec<usize> {
        (0..self.config.vcpus).filter(|&vcpu| self.vm.kernel.vcpus[vcpu].is_running).collect()
    }

    pub fn exit(&mut self, vcpu: usize, exit: Exit) {
        assert!(std::mem::take(&mut self.cpu(vcpu).is_running), "vCPU {vcpu} is stopped");
        if self.vm.handle_exit(vcpu, exit) == Resume::Reply {
            self.cpu(vcpu).is_running = true;
        }
    }

    /// Runs a load or store of x1, and returns x1.
    pub fn access(&mut self, vcpu: usize, syndrome: u32, address: u64, value: u64) -> u64 {
        self.cpu(vcpu).frame.0[Frame::x(1)] = value;
        let pc = self.cpu(vcpu).pc();
        self.exit(vcpu, Exit::Abort { pc, address, syndrome });
        self.cpu(vcpu).x(1)
    }

    /// Makes a PSCI call, and returns x0.
    pub fn call<const N: usize>(&mut self, vcpu: usize, arguments: [u64; N]) -> i64 {
        for register in 0..4 {
            self.cpu(vcpu).frame.0[Frame::x(register)] =
                arguments.get(register).copied().unwrap_or(0);
        }
        self.exit(vcpu, Exit::Trap { syndrome: SMC });
        self.cpu(vcpu).x(0).cast_signed()
    }

    pub fn wait_for_interrupt(&mut self, vcpu: usize) {
        self.exit(vcpu, Exit::Trap { syndrome: WFI });
    }

    pub fn read_gic(&mut self, vcpu: usize, offset: u64) -> u64 {
        self.access(vcpu, LOAD, self.config.map.distributor() + offset, 0)
    }

    pub fn write_gic(&mut self, vcpu: usize, offset: u64, value: u64) {
        self.access(vcpu, STORE, self.config.map.distributor() + offset, value);
    }

    /// Writes a line's bit in a bank of one bit for each line.
    pub fn set_bit(&mut self, vcpu: usize, bank: u64, id: u16) {
        self.write_gic(vcpu, bank + u64::from(id / 32 * 4), 1 << (id % 32));
    }

    /// Writes a line's byte in a bank of one byte for each line.
    pub fn set_byte(&mut self, vcpu: usize, bank: u64, id: u16, value: u8) {
        let address = self.config.map.distributor() + bank + u64::from(id);
        self.access(vcpu, STORE_BYTE, address, value.into());
    }

    /// Routes a line to the vCPU and enables it there.
    pub fn enable(&mut self, vcpu: usize, id: u16) {
        self.set_byte(vcpu, gicd::TARGETS, id, 1 << vcpu);
        self.set_bit(vcpu, gicd::SET_ENABLE, id);
    }

    /// Writes `GICC_EOIR`.
    pub fn end(&mut self, vcpu: usize, id: u16) {
        let slot = self.cpu(vcpu).slot_of(id).expect("it is listed");
        self.cpu(vcpu).slots[slot] = None;
        self.exit(vcpu, Exit::Completed { slot });
    }

    /// Takes and ends interrupts until there are none.
    pub fn drain(&mut self, vcpu: usize) -> Vec<u16> {
        let next = || self.cpu(vcpu).acknowledge().inspect(|&id| self.end(vcpu, id));
        std::iter::from_fn(next).take(1000).collect()
    }

    pub fn fire_timer(&mut self, vcpu: usize) {
        assert!(!std::mem::replace(&mut self.cpu(vcpu).timer_is_masked, true));
        self.exit(vcpu, Exit::Timer);
    }

    /// Fires passed-through interrupts, one bit for each.
    pub fn raise(&mut self, passthrough: u32) {
        self.vm.handle_notifications(Notifications { passthrough, ..Default::default() });
    }

    /// Lets time pass, with every alarm that falls due.
    pub fn advance_to(&mut self, time: u64) {
        while let Some(due) = self.vm.kernel.alarm.take_if(|due| *due <= time) {
            self.vm.kernel.now = self.vm.kernel.now.max(due);
            self.vm.handle_notifications(Notifications { alarm: true, ..Default::default() });
        }
        self.vm.kernel.now = time;
    }

    pub fn write_virtio(&mut self, offset: usize, value: impl Into<u64>) {
        self.access(0, STORE, self.config.map.virtio(0) + offset as u64, value.into());
    }

    /// Brings the virtio device up with one queue, and enables its interrupt.
    pub fn start_virtio(&mut self) {
        let negotiated = status::ACKNOWLEDGE | status::DRIVER | status::FEATURES_OK;
        self.write_virtio(register::STATUS, 0u32);
        self.bridge_answers();
        for (offset, value) in [
            (register::DRIVER_FEATURES_SEL, 1),
            (register::DRIVER_FEATURES, feature::VERSION_1 >> 32),
            (register::STATUS, negotiated.into()),
            (register::QUEUE_NUM, 8),
            (register::QUEUE_DESC_LOW, RAM.base),
            (register::QUEUE_DRIVER_LOW, RAM.base + 0x1000),
            (register::QUEUE_DEVICE_LOW, RAM.base + 0x2000),
            (register::QUEUE_READY, 1),
            (register::STATUS, (negotiated | status::DRIVER_OK).into()),
        ] {
            self.write_virtio(offset, value);
        }
        self.bridge_answers();
        self.enable(0, VIRTIO);
    }

    /// The bridge says that it has applied the session as it now stands.
    pub fn bridge_answers(&mut self) {
        let bridge = self.link.bridge_end();
        bridge.take();
        bridge.publish(&Offer {
            applied: bridge.read().unwrap().generation,
            health: Health::SERVING,
            features: feature::VERSION_1,
            queue_max: [8; _],
            ..Offer::new_zeroed()
        });
        self.bridge_signals(1 << CONTROL);
    }

    pub fn bridge_signals(&mut self, signals: u32) {
        self.link.bridge_end().raise(signals);
        self.vm.handle_notifications(Notifications { peers: 1, ..Default::default() });
    }

    /// The lines that the VMM has logged since the last call.
    pub fn log(&self) -> Vec<String> {
        let bytes = std::iter::from_fn(|| self.port[Stream::Log].output.pop()).collect();
        String::from_utf8(bytes).unwrap().lines().map(String::from).collect()
    }
}
