//! Starting and stopping vCPUs.

use super::{Vcpu, Vm};
use crate::exit::PSTATE_ENTRY;
use crate::life_cycle::LifeCycle;
use crate::psci::{self, Call};
use crate::{Frame, InterruptController, Kernel, SystemRegister};
use vm_config::{GuestAddress, Line, spare};

/// The MMU and caches off, with the bits that are reserved as one.
const SCTLR_AT_RESET: u64 = 0x30d0_0800;
const MPIDR_RES1: u64 = 1 << 31;

impl<K: Kernel, I: InterruptController> Vm<'_, K, I> {
    pub(super) fn start_vcpu(&mut self, vcpu: usize, entry: u64, argument: u64) {
        let mut frame = Frame::ZERO;
        frame.0[Frame::PC] = entry;
        frame.0[Frame::PSTATE] = PSTATE_ENTRY;
        frame.0[Frame::x(0)] = argument;
        if self.unscrubbed & 1 << vcpu != 0 {
            self.unscrubbed &= !(1 << vcpu);
            frame.0[Frame::PC] = self.config.map.stub().0;
            frame.0[Frame::x(1)] = self.config.map.cpu_interface().0;
            frame.0[Frame::x(2)] = entry;
            frame.0[Frame::x(3)] = (self.config.unused_physical_timers >> vcpu & 1).into();
        }
        // On another core, `Vbar` may be lost until the stub has run, and `Mpidr` is as it was.
        for (register, value) in [
            (SystemRegister::Sctlr, SCTLR_AT_RESET),
            (SystemRegister::Mpidr, MPIDR_RES1 | vcpu as u64),
            (SystemRegister::Vbar, 0),
            (SystemRegister::TimerControl, 0),
        ] {
            self.kernel.write_system_register(vcpu, register, value);
        }
        (self.vcpus[vcpu], self.debug_controls[vcpu]) = (Vcpu::Running, 0);
        self.kernel.write_registers(vcpu, &frame.0, true);
    }

    /// Takes a vCPU off the core. It goes on as soon as [`Self::settle`] lets it.
    pub(super) fn halt(&mut self, vcpu: usize) {
        if self.vcpus[vcpu] != Vcpu::Running {
            return;
        }
        self.kernel.suspend(vcpu);
        self.vcpus[vcpu] = Vcpu::Parked { until: 0 };
        if self.config.is_smp {
            // That may have dropped the news of its timer, or of the end of an interrupt.
            self.interrupts.recall(vcpu, &mut self.kernel);
            if !self.interrupts.is_forwarded(vcpu, Line::Timer) {
                self.kernel.unmask_timer(vcpu);
            }
        }
    }

    pub(super) fn stop_vcpu(&mut self, vcpu: usize) {
        self.kernel.suspend(vcpu);
        if self.config.is_remote(vcpu) {
            self.kernel.suspend(spare(vcpu));
        }
        self.end_step();
        self.resume_at = None;
        self.interrupts.withdraw(vcpu, !0, &mut self.kernel);
        self.vcpus[vcpu] = Vcpu::Off;
    }

    pub(super) fn secure_call(&mut self, vcpu: usize, immediate: u32) {
        self.end_step();
        let mut registers = [0; Frame::x(3) + 1];
        self.kernel.read_registers(vcpu, &mut registers);
        let exists = |&index: &usize| index < self.occupant.vcpus;
        let find = |mpidr: u64| usize::try_from(mpidr).ok().filter(exists);
        let result = match Call::decode([0, 1, 2, 3].map(|x| registers[Frame::x(x)])) {
            // The calling convention reserves every other immediate.
            _ if immediate != 0 => psci::NOT_SUPPORTED,
            Call::Answer(result) => result,
            Call::AffinityInfo { target } => match find(target).map(|index| self.vcpus[index]) {
                None => psci::INVALID_PARAMETERS,
                Some(Vcpu::Off) => psci::AFFINITY_OFF,
                Some(_) => psci::AFFINITY_ON,
            },
            Call::CpuOn { target, entry, context } => match find(target) {
                None => psci::INVALID_PARAMETERS,
                Some(index) if self.vcpus[index] != Vcpu::Off => psci::ALREADY_ON,
                Some(_) if !self.config.ram.contains(GuestAddress(entry)) => psci::INVALID_ADDRESS,
                Some(index) => {
                    self.start_vcpu(index, entry, context);
                    psci::SUCCESS
                }
            },
            Call::CpuOff => {
                self.stop_vcpu(vcpu);
                if self.vcpus == [Vcpu::Off; _] {
                    self.power_off();
                }
                return;
            }
            Call::SystemOff => return self.power_off(),
            Call::SystemReset => return self.reboot(),
            Call::WarmReset => return self.crash(),
        };
        // A trapped SMC reports its own address, not the next.
        registers[Frame::PC] = registers[Frame::PC].wrapping_add(4);
        registers[Frame::x(0)] = result.cast_unsigned();
        self.kernel.write_registers(vcpu, &registers[..=Frame::x(0)], true);
    }
}
