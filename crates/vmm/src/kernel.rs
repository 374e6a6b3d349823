//! The seam between the VMM and the kernel that runs its vCPUs.

use vm_config::GuestAddress;
use vm_config::SystemRegister;

/// Why a vCPU stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// A stage-2 fault at a guest-physical address.
    Abort {
        pc: u64,
        address: u64,
        syndrome: u32,
    },
    /// A trapped instruction.
    Trap {
        syndrome: u32,
    },
    Hypercall {
        pc: u64,
        number: u64,
    },
    /// An instruction that the kernel could make nothing of.
    Undefined,
    /// The virtual timer fired, and stays masked until [`Kernel::unmask_timer`].
    Timer,
    /// The guest ended the interrupt in this list register.
    Completed {
        list_register: usize,
    },
}

/// A vCPU's general registers, in seL4's order. Kernel calls move a prefix of them, and a short
/// one is cheaper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame(pub [u64; Frame::LEN]);

impl Frame {
    pub const LEN: usize = 34;
    pub const PC: usize = 0;
    pub const PSTATE: usize = 2;
    pub const ZERO: Self = Self([0; Self::LEN]);

    /// The index of `xN`, for N up to 30.
    pub const fn x(register: usize) -> usize {
        match register {
            0..=8 => register + 3,
            9..=15 => register + 8,
            16..=18 => register - 4,
            19..=28 => register + 5,
            _ => register - 14,
        }
    }

    /// The index of the register in an instruction's five bits, or none for the zero register.
    pub(crate) fn operand(field: u32) -> Option<usize> {
        Some(field as usize & 31).filter(|&register| register != 31).map(Self::x)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Injection {
    pub id: u16,
    /// The top five bits of the GIC priority.
    pub priority: u8,
    pub group1: bool,
}

pub trait Clock {
    /// The system counter, which guests see with no offset.
    fn now(&self) -> u64;
    fn ticks_per_second(&self) -> u64;
}

/// Whom the emulated devices wake.
pub trait Signals {
    fn wake_peer(&mut self, peer: usize);
    /// The same, but it may wait until the event has been handled.
    fn wake_peer_last(&mut self, peer: usize) {
        self.wake_peer(peer);
    }
    fn wake_console(&mut self);
}

pub trait Kernel: Clock + Signals {
    /// Fills `registers` with the start of the vCPU's [`Frame`].
    fn read_registers(&mut self, vcpu: usize, registers: &mut [u64]);
    /// Replaces the start of the vCPU's [`Frame`], and lets it run if `run`.
    fn write_registers(&mut self, vcpu: usize, registers: &[u64], run: bool);
    /// Lets the vCPU run, from the instruction that it stopped at.
    fn resume(&mut self, vcpu: usize);
    /// Drops an exit of the vCPU's that the VMM has yet to receive.
    fn suspend(&mut self, vcpu: usize);
    /// For a vCPU on another core, this and the next reach only the timer's registers and `Sctlr`,
    /// unless another vCPU has run there since it stopped.
    fn read_system_register(&mut self, vcpu: usize, register: SystemRegister) -> u64;
    fn write_system_register(&mut self, vcpu: usize, register: SystemRegister, value: u64);

    /// Overwrites a list register with a pending interrupt. False if the kernel refuses, which
    /// seL4 16 may when the register holds an active one.
    fn inject(&mut self, vcpu: usize, list_register: usize, interrupt: Injection) -> bool;
    fn unmask_timer(&mut self, vcpu: usize);
    fn unmask_passthrough(&mut self, index: usize);

    /// Asks for one alarm notification at `deadline`, in place of any earlier request.
    fn set_alarm(&mut self, deadline: u64);
    /// Returns at `deadline`, which is only microseconds away.
    fn spin_until(&mut self, deadline: u64);
    /// Seconds since 1970.
    fn wall_clock(&mut self) -> Option<u64>;
    /// The seed is new each time.
    fn ask_board(&mut self) -> vm_config::FromBoard;
    /// Copies to the guest's RAM and cleans the caches, as the guest starts with them off.
    fn load(&mut self, address: GuestAddress, bytes: &[u8]);
    /// Zeroes a piece of the guest's RAM and windows, taken as one range. False past its end.
    fn wipe(&mut self, offset: u64, len: u64) -> bool;
    /// The same, but it only writes the piece back from the caches to memory.
    fn clean(&mut self, offset: u64, len: u64) -> bool;
    /// Reads the eight bytes at an aligned address in the guest's RAM.
    fn peek(&mut self, address: u64) -> u64;
    /// Replaces an instruction in the RAM of a guest that has its caches on.
    fn patch(&mut self, address: u64, instruction: u32);
    /// Has the timer PD rewrite its physical timer, which on some boards guests can reach.
    fn reclaim_physical_timer(&mut self);
    /// Makes the VM's real devices leave memory alone.
    fn stop_dma(&mut self);
    /// A demoted vCPU runs only when the others of its priority are idle.
    fn set_demoted(&mut self, vcpu: usize, is_demoted: bool);
}
