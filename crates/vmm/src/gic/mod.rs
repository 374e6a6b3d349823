//! A GICv2 distributor (Arm IHI 0048B) in front of the hardware's virtual CPU interface.
//!
//! An interrupt is *listed* from when it is put in a list register until the guest ends it. seL4
//! does not let us read those registers back, so a listed interrupt counts as active.

mod registers;

use vm_config::{FIRST_SPI, INTERRUPT_LINES, Line, MAX_VCPUS, PAGE, Trigger, VmConfig};

use crate::{Injection, InterruptController, Kernel, set_bits};

pub const LIST_REGISTERS: usize = 4;
const PRIVATE: u128 = (1 << FIRST_SPI) - 1;
const SGIS: u128 = 0xffff;

/// seL4 cannot empty a list register, so each has an interrupt that no priority mask admits.
fn blanks() -> impl Iterator<Item = (usize, Injection)> {
    (0..LIST_REGISTERS).zip((1016..).map(|id| Injection { id, priority: 31, group1: false }))
}

/// One bit for each line. Each vCPU has its own copy of the private ones.
#[derive(Clone, Copy, Default)]
struct Lines([u128; MAX_VCPUS]);

impl Lines {
    fn of(&self, vcpu: usize) -> u128 {
        self.0[vcpu]
    }

    fn set(&mut self, vcpu: usize, lines: u128, on: bool) {
        for (index, view) in self.0.iter_mut().enumerate() {
            let lines = if index == vcpu { lines } else { lines & !PRIVATE };
            *view = if on { *view | lines } else { *view & !lines };
        }
    }
}

pub struct Gic {
    vcpus: usize,
    /// The address of its registers.
    distributor: u64,
    edge_triggered: u128,
    /// `GICD_CTLR`: one enable bit for each group.
    control: u32,
    enabled: Lines,
    group1: Lines,
    /// Pending by an edge or by a register write.
    latched: Lines,
    /// Made active by a register write.
    activated: Lines,
    listed: Lines,
    /// Raised by hardware that stays masked until the guest ends the interrupt.
    forwarded: Lines,
    /// The lines of emulated devices.
    levels: u128,
    routes: [u128; MAX_VCPUS],
    priorities: [[u8; INTERRUPT_LINES]; MAX_VCPUS],
    list_registers: [[Option<u8>; LIST_REGISTERS]; MAX_VCPUS],
    /// The list registers whose interrupts belong to an earlier boot.
    stale: [[bool; LIST_REGISTERS]; MAX_VCPUS],
}

impl Gic {
    fn blank(vcpus: usize, distributor: u64, edge_triggered: u128) -> Self {
        Self {
            vcpus,
            distributor,
            edge_triggered,
            control: 0,
            enabled: Lines::default(),
            group1: Lines::default(),
            latched: Lines::default(),
            activated: Lines::default(),
            listed: Lines::default(),
            forwarded: Lines::default(),
            levels: 0,
            // With one CPU, every SPI goes to it and the target registers do nothing.
            routes: [if vcpus == 1 { !0 } else { PRIVATE }; MAX_VCPUS],
            priorities: [[0; INTERRUPT_LINES]; MAX_VCPUS],
            list_registers: [[None; LIST_REGISTERS]; MAX_VCPUS],
            stale: [[false; LIST_REGISTERS]; MAX_VCPUS],
        }
    }

    fn pending(&self, vcpu: usize) -> u128 {
        self.latched.of(vcpu) | self.levels | self.forwarded.of(vcpu)
    }

    /// Returns the line that `list_register` held in this boot, if any.
    fn free(&mut self, vcpu: usize, list_register: usize) -> Option<u8> {
        let line = self.list_registers[vcpu].get_mut(list_register)?.take()?;
        if core::mem::take(&mut self.stale[vcpu][list_register]) {
            return None;
        }
        self.listed.set(vcpu, 1 << line, false);
        Some(line)
    }
}

impl InterruptController for Gic {
    fn new(config: &VmConfig) -> Self {
        let edges = config.lines().filter(|line| line.trigger() == Trigger::Edge);
        let edge_triggered = edges.fold(SGIS, |bits, line| bits | line.bit());
        Self::blank(config.vcpus, config.map.distributor().0, edge_triggered)
    }

    /// List registers that are still in use stay so, but no longer
    /// hold back their lines.
    fn reset(&mut self) {
        let stale =
            self.list_registers.map(|list_registers| list_registers.map(|line| line.is_some()));
        *self = Self {
            list_registers: self.list_registers,
            stale,
            ..Self::blank(self.vcpus, self.distributor, self.edge_triggered)
        };
    }

    fn take_over(&mut self, vcpu: usize, kernel: &mut impl Kernel) {
        blanks().for_each(|(list_register, blank)| _ = kernel.inject(vcpu, list_register, blank));
    }

    fn find(&self, address: u64) -> Option<usize> {
        (address & !(PAGE - 1) == self.distributor).then_some((address % PAGE) as usize)
    }

    fn read(&self, vcpu: usize, offset: usize, size: usize) -> u64 {
        self.read_distributor(vcpu, offset, size)
    }

    fn write(&mut self, vcpu: usize, offset: usize, size: usize, value: u64) {
        self.write_distributor(vcpu, offset, size, value);
    }

    fn pulse(&mut self, line: Line) {
        self.latched.set(0, line.bit(), true);
    }

    fn forward(&mut self, vcpu: usize, line: Line) {
        self.forwarded.set(vcpu, line.bit(), true);
    }

    fn is_forwarded(&self, vcpu: usize, line: Line) -> bool {
        self.forwarded.of(vcpu) & line.bit() != 0
    }

    fn set_levels(&mut self, levels: u128) -> u128 {
        core::mem::replace(&mut self.levels, levels) & !levels
    }

    fn has_outstanding(&self, vcpu: usize) -> bool {
        self.list_registers[vcpu] != [None; _]
    }

    fn deliver(&mut self, vcpu: usize, kernel: &mut impl Kernel) -> u64 {
        let busy = self.listed.of(vcpu) | self.activated.of(vcpu);
        let mut ready = self.pending(vcpu) & !busy;
        if ready == 0 {
            return 0;
        }
        let group1 = self.group1.of(vcpu);
        let groups = [0, !group1, group1, !0][(self.control & 3) as usize];
        ready &= self.enabled.of(vcpu) & self.routes[vcpu] & groups;
        let mut count = 0;
        for list_register in 0..LIST_REGISTERS {
            let priorities = &self.priorities[vcpu];
            let Some(line) = set_bits(ready).min_by_key(|&line| priorities[line]) else { break };
            let (bit, id) = (1 << line, line.to_le_bytes()[0]);
            let injection = Injection {
                id: id.into(),
                priority: priorities[line] >> 3,
                group1: group1 & bit != 0,
            };
            if self.list_registers[vcpu][list_register].is_none()
                && kernel.inject(vcpu, list_register, injection)
            {
                self.list_registers[vcpu][list_register] = Some(id);
                self.listed.set(vcpu, bit, true);
                self.latched.set(vcpu, bit, false);
                ready &= !bit;
                count += 1;
            }
        }
        count
    }

    fn complete(&mut self, vcpu: usize, list_register: usize) -> Option<u8> {
        let line = self.free(vcpu, list_register)?;
        let was_forwarded = self.forwarded.of(vcpu) & 1 << line != 0;
        if was_forwarded {
            self.forwarded.set(vcpu, 1 << line, false);
        }
        was_forwarded.then_some(line)
    }

    /// This is for a level interrupt whose line has fallen. If the guest has not taken it, it must
    /// not. If it has, then its EOI finds no list register, drops the priority and causes no exit.
    fn withdraw(&mut self, vcpu: usize, lines: u128, kernel: &mut impl Kernel) {
        for (list_register, blank) in blanks() {
            if let Some(line) = self.list_registers[vcpu][list_register]
                && lines >> line & 1 != 0
                && kernel.inject(vcpu, list_register, blank)
                && self.free(vcpu, list_register).is_some()
            {
                // A shared edge that may not have been taken must reach some other vCPU.
                self.latched.set(vcpu, self.edge_triggered & !PRIVATE & 1 << line, true);
            }
        }
    }

    fn recall(&mut self, vcpu: usize, kernel: &mut impl Kernel) {
        let was_listed = self.listed.of(vcpu);
        self.withdraw(vcpu, !0, kernel);
        self.latched.set(vcpu, was_listed & !self.listed.of(vcpu) & SGIS, true);
    }
}
