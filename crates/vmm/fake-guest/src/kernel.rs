//! A kernel that records what it is asked, with the list registers of a virtual CPU interface.

use std::collections::BTreeMap;
use vm_config::GuestAddress;

use vm_config::MAX_VCPUS;
use vmm::gic::LIST_REGISTERS;
use vmm::{Clock, Frame, Injection, Kernel, Signals, SystemRegister};

use crate::RAM;

pub const TICKS_PER_SECOND: u64 = 1_000_000;
/// No priority mask admits this.
const LOWEST_PRIORITY: u8 = 31;

#[derive(Clone, Copy, Debug)]
pub struct Listed {
    pub interrupt: Injection,
    pub is_active: bool,
}

pub struct Vcpu {
    pub frame: Frame,
    pub system: BTreeMap<SystemRegister, u64>,
    pub is_running: bool,
    pub timer_is_masked: bool,
    pub is_demoted: bool,
    pub list_registers: [Option<Listed>; LIST_REGISTERS],
}

impl Vcpu {
    pub fn pc(&self) -> u64 {
        self.frame.0[Frame::PC]
    }

    pub fn x(&self, register: usize) -> u64 {
        self.frame.0[Frame::x(register)]
    }

    /// Reads `GICC_IAR`: makes the most urgent pending interrupt active.
    pub fn acknowledge(&mut self) -> Option<u16> {
        let listed = self.list_registers.iter_mut().flatten();
        let pending = listed.filter(|it| !it.is_active && it.interrupt.priority < LOWEST_PRIORITY);
        let taken = pending.min_by_key(|it| it.interrupt.priority)?;
        taken.is_active = true;
        Some(taken.interrupt.id)
    }

    pub fn list_register_of(&self, id: u16) -> Option<usize> {
        self.list_registers
            .iter()
            .position(|list_register| list_register.is_some_and(|it| it.interrupt.id == id))
    }
}

pub struct FakeKernel {
    /// The guest's, and then their spares.
    pub vcpus: [Vcpu; 2 * MAX_VCPUS],
    /// For each core but the VMM's, the vCPU whose system registers it still holds.
    pub loaded_remotely: BTreeMap<u8, usize>,
    pub now: u64,
    pub alarm: Option<u64>,
    /// How long each write of a vCPU's registers takes.
    pub ticks_per_write: u64,
    pub ticks_per_load: u64,
    pub ticks_per_wipe: u64,
    /// Everything that was loaded, with its address.
    pub loads: Vec<(u64, Vec<u8>)>,
    /// RAM from this offset up may hold something of a guest's.
    pub clean_bytes: u64,
    /// RAM from this offset up may have lines in the caches.
    pub uncached_bytes: u64,
    pub ticks_per_clean: u64,
    /// The words of RAM that the VMM can read. The others are zero.
    pub memory: BTreeMap<u64, u64>,
    /// As seL4 16 may, and seL4 17 never does.
    pub refuses_active_registers: bool,
    /// How many things had been loaded each time that DMA was stopped.
    pub dma_stops: Vec<usize>,
    pub woken_peers: Vec<usize>,
    pub unmasked_passthrough: Vec<usize>,
}

impl FakeKernel {
    fn can_reach(&self, vcpu: usize, register: SystemRegister) -> bool {
        use SystemRegister::{Sctlr, TimerControl, TimerDeadline};
        matches!(register, Sctlr | TimerControl | TimerDeadline)
            || self.loaded_remotely.values().all(|&loaded| loaded != vcpu)
    }

    fn assert_stopped(&self) {
        let guests = &self.vcpus[..MAX_VCPUS];
        assert!(!guests.iter().any(|vcpu| vcpu.is_running), "RAM changes under a vCPU");
    }
}

impl Default for FakeKernel {
    fn default() -> Self {
        let vcpu = |_| Vcpu {
            frame: Frame::ZERO,
            system: BTreeMap::new(),
            is_running: false,
            timer_is_masked: false,
            is_demoted: false,
            list_registers: [None; LIST_REGISTERS],
        };
        Self {
            vcpus: std::array::from_fn(vcpu),
            loaded_remotely: BTreeMap::new(),
            now: 0,
            alarm: None,
            loads: Vec::new(),
            ticks_per_write: 0,
            ticks_per_load: 0,
            ticks_per_wipe: 0,
            clean_bytes: RAM.size,
            uncached_bytes: RAM.size,
            ticks_per_clean: 0,
            memory: BTreeMap::new(),
            refuses_active_registers: true,
            dma_stops: Vec::new(),
            woken_peers: Vec::new(),
            unmasked_passthrough: Vec::new(),
        }
    }
}

impl Clock for FakeKernel {
    fn now(&self) -> u64 {
        self.now
    }

    fn ticks_per_second(&self) -> u64 {
        TICKS_PER_SECOND
    }
}

impl Signals for FakeKernel {
    fn wake_peer(&mut self, peer: usize) {
        self.woken_peers.push(peer);
    }

    fn wake_console(&mut self) {}
}

impl Kernel for FakeKernel {
    fn read_registers(&mut self, vcpu: usize, registers: &mut [u64]) {
        registers.copy_from_slice(&self.vcpus[vcpu].frame.0[..registers.len()]);
    }

    fn write_registers(&mut self, vcpu: usize, registers: &[u64], run: bool) {
        self.vcpus[vcpu].frame.0[..registers.len()].copy_from_slice(registers);
        self.vcpus[vcpu].is_running |= run;
        if run {
            self.uncached_bytes = 0;
        }
        self.now += self.ticks_per_write;
    }

    fn resume(&mut self, vcpu: usize) {
        self.vcpus[vcpu].is_running = true;
    }

    fn suspend(&mut self, vcpu: usize) {
        self.vcpus[vcpu].is_running = false;
    }

    fn read_system_register(&mut self, vcpu: usize, register: SystemRegister) -> u64 {
        assert!(self.can_reach(vcpu, register), "{register:?} of vCPU {vcpu} is stale");
        self.vcpus[vcpu].system.get(&register).copied().unwrap_or(0)
    }

    fn write_system_register(&mut self, vcpu: usize, register: SystemRegister, value: u64) {
        if self.can_reach(vcpu, register) {
            self.vcpus[vcpu].system.insert(register, value);
        }
    }

    fn inject(&mut self, vcpu: usize, list_register: usize, interrupt: Injection) -> bool {
        let list_registers = &mut self.vcpus[vcpu].list_registers;
        if self.refuses_active_registers
            && list_registers[list_register].is_some_and(|listed| listed.is_active)
        {
            return false;
        }
        list_registers[list_register] = Some(Listed { interrupt, is_active: false });
        true
    }

    fn unmask_timer(&mut self, vcpu: usize) {
        self.vcpus[vcpu].timer_is_masked = false;
    }

    fn unmask_passthrough(&mut self, index: usize) {
        self.unmasked_passthrough.push(index);
    }

    fn set_alarm(&mut self, deadline: u64) {
        self.alarm = Some(deadline);
    }

    fn spin_until(&mut self, deadline: u64) {
        self.now = self.now.max(deadline);
    }

    fn wall_clock(&mut self) -> Option<u64> {
        None
    }

    fn ask_board(&mut self) -> vm_config::FromBoard {
        Default::default()
    }

    fn load(&mut self, address: GuestAddress, bytes: &[u8]) {
        self.assert_stopped();
        assert!(address >= RAM.base && address + bytes.len() as u64 <= RAM.end());
        assert_eq!(self.uncached_bytes, RAM.size, "a guest boots under the last one's cache lines");
        self.loads.push((address.0, bytes.into()));
        self.now += self.ticks_per_load;
        self.clean_bytes = 0;
    }

    fn wipe(&mut self, offset: u64, len: u64) -> bool {
        self.assert_stopped();
        self.now += self.ticks_per_wipe;
        if offset <= self.clean_bytes {
            self.clean_bytes = (offset + len).clamp(self.clean_bytes, RAM.size);
        }
        self.clean(offset, len)
    }

    fn clean(&mut self, offset: u64, len: u64) -> bool {
        self.assert_stopped();
        self.now += self.ticks_per_clean;
        if offset <= self.uncached_bytes {
            self.uncached_bytes = (offset + len).clamp(self.uncached_bytes, RAM.size);
        }
        offset < RAM.size
    }

    fn peek(&mut self, address: u64) -> u64 {
        assert!(address.is_multiple_of(8) && RAM.contains(GuestAddress(address)));
        self.memory.get(&address).copied().unwrap_or(0)
    }

    fn patch(&mut self, address: u64, instruction: u32) {
        assert!(address.is_multiple_of(4));
        let (word, shift) = (self.peek(address & !7), 8 * (address & 4));
        let word = word & !(0xffff_ffff << shift) | u64::from(instruction) << shift;
        self.memory.insert(address & !7, word);
    }

    fn reclaim_physical_timer(&mut self) {}

    fn stop_dma(&mut self) {
        self.dma_stops.push(self.loads.len());
    }

    fn set_demoted(&mut self, vcpu: usize, is_demoted: bool) {
        self.vcpus[vcpu].is_demoted = is_demoted;
    }
}
