//! One VM's monitor: the `vmm` crate on seL4.
#![no_std]
#![no_main]

extern crate alloc;

use alloc::boxed::Box;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use vm_config::GuestAddress;

use microkit_rt::memory::Foreign;
use microkit_rt::{Channel, Fault, Handler, Invocations, Reply, Vcpu, cpu};
use pds::mapped;
use vm_config::pd::{Patch, Rtc, VmmSetup, channel};
use vm_config::{Line, MAX_PEERS, MAX_VCPUS};
use vmm::devices::Devices;
use vmm::{
    Clock, Exit, Injection, Kernel, Notifications, Parts, Resume, Signals, SystemRegister, Vm,
};

const TIMER: Channel = Channel(channel::TIMER);

/// A restart leaves the program's variables as they were.
static HAS_RUN: AtomicBool = AtomicBool::new(false);

microkit_rt::protection_domain!(Monitor::new());

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    pds::report_panic(info)
}

struct Monitor(Vm<'static, Sel4>);

impl Monitor {
    fn new() -> Self {
        let (labels, mut setup) = pds::start::<VmmSetup>();
        let is_successor = HAS_RUN.swap(true, Relaxed);
        mapped::write_stub();
        for Patch { node, property, address } in &setup.patches {
            let node = setup.vm.passthrough_nodes.iter_mut().find(|it| it.name == *node);
            if let Some((node, value)) = node.zip(mapped::firmware_fact(*address)) {
                node.properties.retain(|(name, _)| name != property);
                node.properties.push((property.clone(), value.into()));
            }
        }
        let setup = &*Box::leak(Box::new(setup));
        let kernel = Sel4 {
            labels,
            ram: mapped::ram(setup),
            last_signal: None,
            setup,
            ticks_per_second: cpu::counter_frequency(),
        };
        let pages = (0..setup.vm.virtio.len()).map(mapped::virtio);
        let parts = Parts {
            config: &setup.vm,
            images: mapped::images(setup),
            devices: Devices::new(&setup.vm, mapped::port(0), mapped::desk(setup), pages)
                .with_board(&mapped::timer_page(0).post, mapped::notice(setup), &kernel),
            events: mapped::events(setup),
            slot: mapped::slot(setup),
        };
        let mut vm = Vm::start(kernel, parts, is_successor);
        vm.kernel.last_signal.take().into_iter().for_each(Channel::notify);
        Self(vm)
    }
}

#[expect(clippy::cast_possible_truncation, reason = "these fields are 32 bits wide")]
impl Handler for Monitor {
    fn notified(&mut self, channels: u64) {
        self.0.handle_notifications(Notifications {
            alarm: channels >> channel::TIMER & 1 != 0,
            console: channels >> channel::CONSOLE & 1 != 0,
            peers: (channels >> channel::peer(0)) as u32 & ((1 << MAX_PEERS) - 1),
            passthrough: (channels >> channel::passthrough(0)) as u32,
        });
    }

    fn take_last_signal(&mut self) -> Option<Channel> {
        self.0.kernel.last_signal.take()
    }

    fn faulted(&mut self, vcpu: usize, fault: Fault) -> Reply {
        let exit = match fault {
            Fault::Memory { pc, address, syndrome } => {
                Exit::Abort { pc, address, syndrome: syndrome as u32 }
            }
            Fault::Vcpu { syndrome } => Exit::Trap { syndrome: syndrome as u32 },
            Fault::UnknownSyscall { pc, number } => Exit::Hypercall { pc, number },
            Fault::VgicMaintenance { list_register } => {
                Exit::Completed { list_register: list_register as usize }
            }
            Fault::VirtualPpi => Exit::Timer,
            Fault::Other { .. } => Exit::Undefined,
        };
        match self.0.handle_exit(vcpu, exit) {
            Resume::Reply => Reply::Empty,
            Resume::Handled => Reply::None,
        }
    }
}

struct Sel4 {
    labels: Invocations,
    ram: Foreign,
    setup: &'static VmmSetup,
    last_signal: Option<Channel>,
    ticks_per_second: u64,
}

impl Sel4 {
    fn vcpu(&self, id: usize) -> Vcpu<'_> {
        Vcpu { id, labels: &self.labels }
    }

    fn notify_last(&mut self, channel: Channel) {
        let earlier = self.last_signal.replace(channel).filter(|&earlier| earlier != channel);
        earlier.into_iter().for_each(Channel::notify);
    }
}

impl Clock for Sel4 {
    fn now(&self) -> u64 {
        cpu::counter()
    }

    fn ticks_per_second(&self) -> u64 {
        self.ticks_per_second
    }
}

impl Signals for Sel4 {
    fn wake_peer(&mut self, peer: usize) {
        Channel(channel::peer(peer)).notify();
    }

    fn wake_peer_last(&mut self, peer: usize) {
        self.notify_last(Channel(channel::peer(peer)));
    }

    fn wake_console(&mut self) {
        Channel(channel::CONSOLE).notify();
    }
}

impl Kernel for Sel4 {
    fn read_registers(&mut self, vcpu: usize, registers: &mut [u64]) {
        self.vcpu(vcpu).read_registers(registers);
    }

    fn write_registers(&mut self, vcpu: usize, registers: &[u64], run: bool) {
        self.vcpu(vcpu).write_registers(registers, run);
    }

    fn resume(&mut self, vcpu: usize) {
        self.vcpu(vcpu).resume();
    }

    fn suspend(&mut self, vcpu: usize) {
        self.vcpu(vcpu).suspend();
    }

    fn read_system_register(&mut self, vcpu: usize, register: SystemRegister) -> u64 {
        self.vcpu(vcpu).read_system_register(self.setup.registers.of(register))
    }

    fn write_system_register(&mut self, vcpu: usize, register: SystemRegister, value: u64) {
        self.vcpu(vcpu).write_system_register(self.setup.registers.of(register), value);
    }

    fn inject(&mut self, vcpu: usize, list_register: usize, interrupt: Injection) -> bool {
        self.vcpu(vcpu).inject(
            list_register,
            interrupt.id,
            interrupt.priority,
            interrupt.group1.into(),
        )
    }

    fn unmask_timer(&mut self, vcpu: usize) {
        self.vcpu(vcpu).ack_vppi(Line::Timer.number());
    }

    fn unmask_passthrough(&mut self, index: usize) {
        Channel(channel::passthrough(index)).ack_irq(&self.labels);
    }

    fn set_alarm(&mut self, deadline: u64) {
        mapped::timer_page(0).deadline.store(deadline, Relaxed);
        self.notify_last(TIMER);
    }

    fn spin_until(&mut self, deadline: u64) {
        while cpu::counter() < deadline {}
    }

    fn wall_clock(&mut self) -> Option<u64> {
        self.setup.rtc.map(|Rtc::Pl031 { address }| mapped::device(address).read(0).into())
    }

    fn ask_board(&mut self) -> vm_config::FromBoard {
        mapped::timer_page(0).take()
    }

    fn load(&mut self, address: GuestAddress, bytes: &[u8]) {
        self.ram.write_through(address - self.setup.vm.ram.base, bytes);
    }

    fn wipe(&mut self, offset: u64, len: u64) -> bool {
        self.ram.wipe(offset, len)
    }

    fn clean(&mut self, offset: u64, len: u64) -> bool {
        self.ram.clean(offset, len)
    }

    fn peek(&mut self, address: u64) -> u64 {
        self.ram.read_word(address - self.setup.vm.ram.base.0)
    }

    fn patch(&mut self, address: u64, instruction: u32) {
        self.ram.write_instruction(address - self.setup.vm.ram.base.0, instruction, &self.labels);
    }

    fn reclaim_physical_timer(&mut self) {
        // The timer PD rewrites it whenever it runs.
        TIMER.notify();
    }

    fn stop_dma(&mut self) {
        pds::write_registers(&self.setup.stop_sequence);
    }

    fn set_demoted(&mut self, vcpu: usize, is_demoted: bool) {
        // A demoted spare waits for other VMs, but not for its own.
        let steps = if vcpu < MAX_VCPUS { 2 } else { 1 };
        let priority = self.setup.vcpu_priority - if is_demoted { steps } else { 0 };
        self.vcpu(vcpu).set_priority(priority);
    }
}
