//! The kernel objects that Microkit gives a PD.

use core::sync::atomic::Ordering::Relaxed;

use crate::Invocations;
use crate::abi::*;
use crate::ipc::{self, FAST_WORDS, Message};

/// Invokes a kernel object. It fails only if the PD and its system description disagree.
#[track_caller]
fn invoke(cap: u64, label: u64, len: usize, fast: [u64; FAST_WORDS]) -> Message {
    let reply = ipc::call(cap, label, len, fast);
    assert!(reply.label() == 0, "seL4 refused invocation {label}: error {}", reply.label());
    reply
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Channel(pub usize);

impl Channel {
    pub(crate) fn notification(self) -> u64 {
        NOTIFICATION_CAPS + self.0 as u64
    }

    pub fn notify(self) {
        ipc::signal(self.notification());
    }

    /// Unmasks the interrupt that arrives on this channel.
    pub fn ack_irq(self, labels: &Invocations) {
        invoke(IRQ_CAPS + self.0 as u64, labels.ack_irq, 0, [0; _]);
    }
}

/// Makes instructions that this PD has stored, within one page, the ones that are fetched.
pub(crate) fn unify_instructions(address: u64, len: u64, labels: &Invocations) {
    invoke(ADDRESS_SPACE_CAP, labels.unify_instructions, 2, [address, address + len, 0, 0]);
}

/// Runs a child PD from `entry` on an empty stack, which lies where this PD's own does.
pub fn restart_child(child: usize, entry: u64, labels: &Invocations) {
    let stack = ipc::BUFFER.load(Relaxed) - 0x1000;
    invoke(CHILD_THREAD_CAPS + child as u64, labels.write_registers, 4, [1, 2, entry, stack]);
}

#[derive(Clone, Copy)]
pub struct Vcpu<'a> {
    pub id: usize,
    pub labels: &'a Invocations,
}

impl Vcpu<'_> {
    fn thread(self) -> u64 {
        VCPU_THREAD_CAPS + self.id as u64
    }

    fn cap(self) -> u64 {
        VCPU_CAPS + self.id as u64
    }

    /// Reads the first registers of a `seL4_UserContext`.
    pub fn read_registers(self, registers: &mut [u64]) {
        let count = registers.len() as u64;
        let reply = invoke(self.thread(), self.labels.read_registers, 2, [0, count, 0, 0]);
        registers.iter_mut().enumerate().for_each(|(index, value)| *value = reply.word(index));
    }

    pub fn write_registers(self, registers: &[u64], resume: bool) {
        let register = |index: usize| registers.get(index).copied().unwrap_or(0);
        let fast = [resume.into(), registers.len() as u64, register(0), register(1)];
        for (word, &value) in ipc::buffer()[FAST_WORDS..].iter().zip(registers.iter().skip(2)) {
            word.store(value, Relaxed);
        }
        invoke(self.thread(), self.labels.write_registers, 2 + registers.len(), fast);
    }

    pub fn resume(self) {
        invoke(self.thread(), self.labels.resume, 0, [0; _]);
    }

    pub fn suspend(self) {
        invoke(self.thread(), self.labels.suspend, 0, [0; _]);
    }

    /// At most the priority that it started with.
    pub fn set_priority(self, priority: u8) {
        ipc::buffer()[ipc::FIRST_CAP].store(self.thread(), Relaxed);
        invoke(
            self.thread(),
            self.labels.set_priority,
            ipc::WITH_CAP + 1,
            [priority.into(), 0, 0, 0],
        );
    }

    /// `register` is a `seL4_VCPUReg`.
    pub fn read_system_register(self, register: u64) -> u64 {
        invoke(self.cap(), self.labels.read_system_register, 1, [register, 0, 0, 0]).fast[0]
    }

    pub fn write_system_register(self, register: u64, value: u64) {
        invoke(self.cap(), self.labels.write_system_register, 2, [register, value, 0, 0]);
    }

    /// False if seL4 16 holds that list register to be active.
    pub fn inject(self, list_register: usize, id: u16, priority: u8, group: u8) -> bool {
        let word = u64::from(id)
            | u64::from(priority) << 16
            | u64::from(group) << 24
            | (list_register as u64) << 32;
        ipc::call(self.cap(), self.labels.inject_irq, 1, [word, 0, 0, 0]).label() == 0
    }

    pub fn ack_vppi(self, irq: u8) {
        invoke(self.cap(), self.labels.ack_vppi, 1, [irq.into(), 0, 0, 0]);
    }
}
