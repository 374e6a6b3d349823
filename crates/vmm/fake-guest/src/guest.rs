//! A VM, and the things that its guest, its bridge and its hardware can do to it.

use console_wire::{Event, Stream, event};
use sel4_virt_sys::{CONTROL, Health, Offer, feature, status};
use virtio_mmio_front::register;
use vm_config::{GuestAddress, Line, MAX_VCPUS, Trigger, VmConfig, spare};
use vmm::{Exit, Frame, Notifications, Resume, Vm};
use zerocopy::FromZeros;

use crate::kernel::Vcpu;
use crate::{FakeKernel, Machine, RAM, config};

pub const TIMER: u16 = Line::Timer.number() as u16;
pub const VIRTIO: u16 = Line::Virtio(0).number() as u16;
pub const POWER_BUTTON: u16 = Line::PowerButton.number() as u16;
/// More than this in one wait is a storm, with which a VMM would hold its core.
const MOST_ALARMS: usize = 2000;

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
    /// With no argument it is a warm reset, which counts as a crash.
    pub const SYSTEM_RESET2: u64 = 0xc400_0012;
}

pub const WFI: u32 = 0x0600_0000;
pub const WFE: u32 = WFI | 1;
pub const SMC: u32 = 0x5e00_0000;
/// `ldr w1` and `str w1`, and `strb w1`.
pub const LOAD: u32 = 0x9381_0007;
pub const STORE: u32 = 0x9381_0047;
const FETCH: u32 = 0x8200_0007;
const STORE_BYTE: u32 = 0x9301_0047;

/// The syndrome of `msr` from x1. With its lowest bit set, it is that of `mrs`.
pub const fn register_write([op0, op1, crn, crm, op2]: [u32; 5]) -> u32 {
    0x6200_0020 | op0 << 20 | op2 << 17 | op1 << 14 | crn << 10 | crm << 1
}

/// The interrupt ID of a passed-through line.
pub fn passthrough(index: usize) -> u16 {
    Line::Passthrough(index, Trigger::Edge).number().into()
}

/// The register writes that bring a device that has been reset up, with one queue.
pub fn driver_writes(features: u64) -> [(usize, u64); 9] {
    let negotiated = status::ACKNOWLEDGE | status::DRIVER | status::FEATURES_OK;
    [
        (register::DRIVER_FEATURES_SEL, 1),
        (register::DRIVER_FEATURES, features >> 32),
        (register::STATUS, negotiated.into()),
        (register::QUEUE_NUM, 8),
        (register::QUEUE_DESC_LOW, RAM.base.0),
        (register::QUEUE_DRIVER_LOW, RAM.base.0 + 0x1000),
        (register::QUEUE_DEVICE_LOW, RAM.base.0 + 0x2000),
        (register::QUEUE_READY, 1),
        (register::STATUS, (negotiated | status::DRIVER_OK).into()),
    ]
}

pub struct Guest<'a> {
    pub vm: Vm<'a, FakeKernel>,
    pub machine: &'a Machine,
    /// Of the manager's last order.
    pub(crate) serial: u32,
}

/// These leak their memory, which only a test can afford.
impl Guest<'static> {
    /// At most the first vCPU runs, and it has touched nothing.
    pub fn with(config: VmConfig) -> Self {
        let machine = Box::leak(Box::new(Machine::new(config)));
        Self::start(machine, machine.new_store().leak())
    }

    pub fn booting(vcpus: usize) -> Self {
        Self::with(config(vcpus))
    }

    pub fn service() -> Self {
        Self::with(VmConfig { is_service: true, ..config(1) })
    }

    /// Every vCPU runs, and the distributor is on.
    pub fn new(vcpus: usize) -> Self {
        Self::running_on(&[0; MAX_VCPUS][..vcpus])
    }

    /// The same, with a vCPU on each of `cores`.
    pub fn running_on(cores: &[u8]) -> Self {
        let (vcpus, mut config) = (cores.len(), config(cores.len()));
        config.cores[..vcpus].copy_from_slice(cores);
        config.is_smp = cores.iter().any(|&core| core != 0);
        let mut guest = Self::with(config);
        (1..vcpus)
            .for_each(|vcpu| assert_eq!(guest.call(0, [psci::CPU_ON, vcpu as u64, RAM.base.0]), 0));
        guest.write_gic(0, gicd::CONTROL, 1);
        guest
    }
}

impl<'a> Guest<'a> {
    pub fn start(machine: &'a Machine, store: &'a mut [u8]) -> Self {
        let vm = Vm::start(FakeKernel::default(), machine.parts(store), false);
        Self { vm, machine, serial: 0 }
    }

    /// The VMM dies, and another takes over.
    pub fn replace_vmm(self, store: &'a mut [u8]) -> Self {
        Self { vm: Vm::start(self.vm.kernel, self.machine.parts(store), true), ..self }
    }

    pub fn cpu(&mut self, vcpu: usize) -> &mut Vcpu {
        &mut self.vm.kernel.vcpus[vcpu]
    }

    pub fn running(&self) -> Vec<usize> {
        (0..self.machine.config.vcpus)
            .filter(|&vcpu| self.vm.kernel.vcpus[vcpu].is_running)
            .collect()
    }

    pub fn exit(&mut self, vcpu: usize, exit: Exit) {
        assert!(std::mem::take(&mut self.cpu(vcpu).is_running), "vCPU {vcpu} is stopped");
        let config = &self.machine.config;
        if config.is_remote(vcpu % MAX_VCPUS) {
            self.vm.kernel.loaded_remotely.insert(config.cores[vcpu % MAX_VCPUS], vcpu);
        }
        if self.vm.handle_exit(vcpu, exit) == Resume::Reply {
            self.cpu(vcpu).is_running = true;
        }
    }

    /// The spare of `vcpu` gets its core, if it wants it. True if it did.
    pub fn run_spare(&mut self, vcpu: usize) -> bool {
        let (is_running, pc) = (self.cpu(spare(vcpu)).is_running, self.cpu(spare(vcpu)).pc());
        if is_running {
            assert!(!RAM.contains(GuestAddress(pc)), "a spare runs the guest's code");
            self.exit(spare(vcpu), Exit::Abort { pc, address: pc, syndrome: FETCH });
        }
        is_running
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
        self.access(vcpu, LOAD, self.machine.config.map.distributor().0 + offset, 0)
    }

    pub fn write_gic(&mut self, vcpu: usize, offset: u64, value: u64) {
        self.access(vcpu, STORE, self.machine.config.map.distributor().0 + offset, value);
    }

    /// Writes a line's bit in a bank of one bit for each line.
    pub fn set_bit(&mut self, vcpu: usize, bank: u64, id: u16) {
        self.write_gic(vcpu, bank + u64::from(id / 32 * 4), 1 << (id % 32));
    }

    /// Writes a line's byte in a bank of one byte for each line.
    pub fn set_byte(&mut self, vcpu: usize, bank: u64, id: u16, value: u8) {
        let address = self.machine.config.map.distributor() + bank + u64::from(id);
        self.access(vcpu, STORE_BYTE, address.0, value.into());
    }

    /// Routes a line to the vCPU and enables it there.
    pub fn enable(&mut self, vcpu: usize, id: u16) {
        self.set_byte(vcpu, gicd::TARGETS, id, 1 << vcpu);
        self.set_bit(vcpu, gicd::SET_ENABLE, id);
    }

    /// Writes `GICC_EOIR`.
    pub fn end(&mut self, vcpu: usize, id: u16) {
        let list_register = self.cpu(vcpu).list_register_of(id).expect("it is listed");
        self.cpu(vcpu).list_registers[list_register] = None;
        self.exit(vcpu, Exit::Completed { list_register });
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
        for _ in 0..MOST_ALARMS {
            let kernel = &mut self.vm.kernel;
            let due = kernel.alarm.take_if(|due| *due <= time);
            kernel.now = kernel.now.max(due.unwrap_or(time));
            if due.is_none() {
                return;
            }
            self.vm.handle_notifications(Notifications { alarm: true, ..Default::default() });
        }
        panic!("the VMM's alarm keeps firing");
    }

    pub fn wait(&mut self, ticks: u64) {
        self.advance_to(self.vm.kernel.now + ticks);
    }

    /// What the host tool does to end a run.
    pub fn request_shutdown(&mut self) {
        self.machine.port[Stream::Log].input.push(event::REQUEST_SHUTDOWN);
        self.vm.handle_notifications(Notifications { console: true, ..Default::default() });
    }

    pub fn write_virtio(&mut self, offset: usize, value: impl Into<u64>) {
        self.access(0, STORE, self.machine.config.map.virtio(0).0 + offset as u64, value.into());
    }

    /// Brings the virtio device up with one queue, and enables its interrupt.
    pub fn start_virtio(&mut self) {
        self.write_virtio(register::STATUS, 0u32);
        self.bridge_answers();
        for (offset, value) in driver_writes(feature::VERSION_1) {
            self.write_virtio(offset, value);
        }
        self.bridge_answers();
        self.enable(0, VIRTIO);
    }

    /// The bridge says that it has applied the session as it now stands.
    pub fn bridge_answers(&mut self) {
        self.bridge_reports(Health::SERVING);
    }

    pub fn bridge_reports(&mut self, health: Health) {
        let bridge = self.machine.link.bridge_end();
        bridge.take();
        bridge.publish(&Offer {
            applied: bridge.read().unwrap().generation,
            health,
            features: feature::VERSION_1,
            queue_max: [8; _],
            ..Offer::new_zeroed()
        });
        self.bridge_signals(1 << CONTROL);
    }

    pub fn bridge_signals(&mut self, signals: u32) {
        self.machine.link.bridge_end().raise(signals);
        self.vm.handle_notifications(Notifications { peers: 1, ..Default::default() });
    }

    /// What the VMM has reported since the last call.
    pub fn log(&self) -> Vec<Event> {
        let mut reader = event::Reader::default();
        let bytes = std::iter::from_fn(|| self.machine.port[Stream::Log].output.pop());
        bytes.filter_map(|byte| reader.feed(byte)).collect()
    }
}
