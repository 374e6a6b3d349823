//! Starting and stopping a VM and its vCPUs.

use console_wire::event;

use super::{Vcpu, Vm};
use crate::exit::PSTATE_ENTRY;
use crate::psci::{self, Call};
use crate::{Frame, Kernel, SystemRegister, boot};

/// The MMU and caches off, with the bits that are reserved as one.
const SCTLR_AT_RESET: u64 = 0x30d0_0800;
const MPIDR_RES1: u64 = 1 << 31;
const NO_INTERRUPT: u64 = 1023;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Power {
    Off,
    /// `unscrubbed` has a bit for each vCPU that has yet to run the stub in this boot.
    On {
        stub: u64,
        unscrubbed: u8,
    },
    /// Waiting for the backends to let go of the guest's memory.
    Stopping {
        reboot: bool,
    },
}

impl<K: Kernel> Vm<'_, K> {
    pub(super) fn boot(&mut self) {
        self.devices.reset_uarts(&mut self.kernel);
        self.gic.reset();
        self.events.iter_mut().for_each(crate::Events::reset);
        let seed = self.kernel.fresh_seed();
        let load = |address, bytes: &[u8]| self.kernel.load(address, bytes);
        let layout = match boot::load(self.config, self.images, seed, load) {
            Ok(layout) => layout,
            Err(error) => {
                self.devices.log(error, &mut self.kernel);
                return self.power_off();
            }
        };
        self.devices.log(event::BOOTING, &mut self.kernel);
        self.power = Power::On { stub: layout.stub, unscrubbed: !0 };
        (0..self.config.passthrough_interrupts.len())
            .for_each(|index| self.kernel.unmask_passthrough(index));
        (0..self.config.vcpus).for_each(|vcpu| self.kernel.unmask_timer(vcpu));
        self.start_vcpu(0, layout.kernel, layout.device_tree);
    }

    pub(super) fn power_off(&mut self) {
        self.stop(false);
    }

    fn reboot(&mut self, reason: &str) {
        self.devices.log(reason, &mut self.kernel);
        self.stop(true);
    }

    fn stop(&mut self, reboot: bool) {
        (0..self.config.vcpus).for_each(|vcpu| self.stop_vcpu(vcpu));
        self.devices.stop(&mut self.kernel);
        self.power = Power::Stopping { reboot };
        self.finish_stopping();
    }

    pub(super) fn finish_stopping(&mut self) {
        match self.power {
            Power::Stopping { .. } if !self.devices.have_stopped() => {}
            Power::Stopping { reboot: true } => self.boot(),
            Power::Stopping { reboot: false } => {
                self.power = Power::Off;
                self.devices.log(event::POWERED_OFF, &mut self.kernel);
            }
            Power::Off | Power::On { .. } => {}
        }
    }

    fn start_vcpu(&mut self, vcpu: usize, entry: u64, argument: u64) {
        let mut frame = Frame::ZERO;
        frame.0[Frame::PC] = entry;
        frame.0[Frame::PSTATE] = PSTATE_ENTRY;
        frame.0[Frame::x(0)] = argument;
        if let Power::On { stub, unscrubbed } = &mut self.power
            && *unscrubbed & 1 << vcpu != 0
        {
            *unscrubbed &= !(1 << vcpu);
            frame.0[Frame::PC] = *stub;
            frame.0[Frame::x(1)] = self.config.map.cpu_interface();
            frame.0[Frame::x(2)] = entry;
            for (slot, line) in self.gic.listed(vcpu).into_iter().enumerate() {
                frame.0[Frame::x(3 + slot)] = line.map_or(NO_INTERRUPT, u64::from);
            }
        }
        for (register, value) in [
            (SystemRegister::Sctlr, SCTLR_AT_RESET),
            (SystemRegister::Mpidr, MPIDR_RES1 | vcpu as u64),
            (SystemRegister::Vbar, 0),
            (SystemRegister::TimerControl, 0),
        ] {
            self.kernel.write_system_register(vcpu, register, value);
        }
        self.vcpus[vcpu] = Vcpu::Running;
        self.kernel.write_registers(vcpu, &frame.0, true);
    }

    fn stop_vcpu(&mut self, vcpu: usize) {
        self.kernel.suspend(vcpu);
        self.resume_at = None;
        self.gic.withdraw(vcpu, !0, |slot, irq| self.kernel.inject(vcpu, slot, irq));
        self.vcpus[vcpu] = Vcpu::Off;
    }

    pub(super) fn secure_call(&mut self, vcpu: usize) {
        let mut registers = [0; Frame::x(3) + 1];
        self.kernel.read_registers(vcpu, &mut registers);
        let exists = |&index: &usize| index < self.config.vcpus;
        let find = |mpidr: u64| usize::try_from(mpidr).ok().filter(exists);
        let result = match Call::decode([0, 1, 2, 3].map(|x| registers[Frame::x(x)])) {
            Call::Answer(result) => result,
            Call::AffinityInfo { target } => match find(target).map(|index| self.vcpus[index]) {
                None => psci::INVALID_PARAMETERS,
                Some(Vcpu::Off) => psci::AFFINITY_OFF,
                Some(_) => psci::AFFINITY_ON,
            },
            Call::CpuOn { target, entry, context } => match find(target) {
                None => psci::INVALID_PARAMETERS,
                Some(index) if self.vcpus[index] != Vcpu::Off => psci::ALREADY_ON,
                Some(_) if entry.wrapping_sub(self.config.ram.base) >= self.config.ram.size => {
                    psci::INVALID_ADDRESS
                }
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
            Call::SystemReset => return self.reboot(event::REBOOTING),
            Call::WarmReset => return self.reboot(event::CRASHED),
        };
        // A trapped SMC reports its own address, not the next.
        registers[Frame::PC] = registers[Frame::PC].wrapping_add(4);
        registers[Frame::x(0)] = result.cast_unsigned();
        self.kernel.write_registers(vcpu, &registers[..=Frame::x(0)], true);
    }
}
