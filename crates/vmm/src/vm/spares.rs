//! vCPUs on other cores than their VMM's, and the work for them that has to wait for a *spare*: a
//! vCPU that runs no code, as it faults at its first instruction.
//!
//! A core keeps the system registers of the vCPU that it ran last, where seL4 cannot reach them from
//! another core. Running a spare there makes seL4 save them.
//!
//! A demoted vCPU on a core of its own could still keep its VMM busy, at the cost of the VMs on the
//! VMM's core. So its exits wait until a spare, which is demoted too, has had a turn on that core.

use vm_config::spare;

use super::{Resume, Vcpu, Vm};
use crate::exit::{Exception, PSTATE_ENTRY};
use crate::trapped_register::RegisterAccess;
use crate::{Exit, Frame, InterruptController, Kernel};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Errand {
    Serve(Exit),
    Raise(Exception),
    Access(RegisterAccess),
}

impl Errand {
    /// The vCPU whose spare has to run before this is done for `vcpu`.
    fn awaited(self, vcpu: usize) -> usize {
        match self {
            Self::Serve(_) => 0,
            Self::Raise(_) | Self::Access(_) => vcpu,
        }
    }
}

impl<K: Kernel, I: InterruptController> Vm<'_, K, I> {
    /// For a vCPU that has just exited. It is done at once if the vCPU is on the VMM's core.
    pub(super) fn undertake(&mut self, vcpu: usize, errand: Errand) {
        if !self.config.is_remote(vcpu) {
            return self.carry_out(vcpu, errand);
        }
        self.vcpus[vcpu] = Vcpu::AwaitingSpare(errand);
        let mut registers = [0; Frame::PSTATE + 1];
        // Nothing is mapped there, as the VMM emulates it.
        registers[Frame::PC] = self.config.map.distributor().0;
        registers[Frame::PSTATE] = PSTATE_ENTRY;
        self.kernel.write_registers(spare(errand.awaited(vcpu)), &registers, true);
    }

    /// The spare of `owner` has faulted.
    pub(super) fn note_spare(&mut self, owner: usize) {
        for (vcpu, state) in self.vcpus.iter_mut().enumerate() {
            if let Vcpu::AwaitingSpare(errand) = *state
                && errand.awaited(vcpu) == owner
            {
                *state = Vcpu::Due(errand);
            }
        }
    }

    pub(super) fn carry_out_due_errands(&mut self) {
        for vcpu in 0..self.config.vcpus {
            if let Vcpu::Due(errand) = self.vcpus[vcpu]
                && !self.is_kept_waiting(vcpu)
            {
                self.vcpus[vcpu] = Vcpu::Running;
                self.carry_out(vcpu, errand);
            }
        }
    }

    fn carry_out(&mut self, vcpu: usize, errand: Errand) {
        match errand {
            Errand::Serve(exit) => {
                if self.serve(vcpu, exit) == Resume::Reply {
                    self.kernel.resume(vcpu);
                }
            }
            Errand::Raise(exception) => self.raise(vcpu, exception),
            Errand::Access(access) => self.access_register(vcpu, access),
        }
    }
}
