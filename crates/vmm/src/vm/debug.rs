//! Trapped system registers, and stepping a program for a debugger in the guest.
//!
//! The processor's own stepping would outlast the vCPU's turn, so the VMM stands in for it. When the
//! guest's kernel switches stepping on, the VMM follows it to its return into the program, lets the
//! program run one instruction, and raises the step exception. It carries out branches itself, and
//! stops all other code with a *tripwire*: an instruction that traps, put in RAM for that moment.

use vm_config::PAGE;

use super::Vm;
use crate::exit::{self, Exception};
use crate::translation::Code;
use crate::trapped_register::{Register, RegisterAccess};
use crate::{Frame, InterruptController, Kernel, SystemRegister, branch, low32};

/// In `MDSCR_EL1`.
const STEPPING: u32 = 1;
const BREAKPOINT_REGISTERS: u32 = 1 << 15;
/// In a saved state: the instruction has yet to be run.
const STEP_IS_DUE: u64 = 1 << 21;
/// `mrs xzr, mdccsr_el0`, which traps from a program as from a kernel.
const TRIPWIRE: u32 = 0xd533_011f;
/// A kernel that takes this many branches in a row is looping, and is left to it.
const MOST_BRANCHES: usize = 64;

/// The VM's other vCPUs wait while there is one of these, so that none meets the tripwire.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub vcpu: usize,
    tripwire: Option<Tripwire>,
    /// The program's instruction, once the kernel has returned to it.
    program_pc: Option<u64>,
}

#[derive(Clone, Copy)]
struct Tripwire {
    pc: u64,
    address: u64,
    replaced: u32,
}

impl<K: Kernel, I: InterruptController> Vm<'_, K, I> {
    pub(super) fn access_register(&mut self, vcpu: usize, access: RegisterAccess) {
        let mut frame = Frame::ZERO;
        self.kernel.read_registers(vcpu, &mut frame.0);
        let (pc, is_program) = (frame.0[Frame::PC], exit::is_program(frame.0[Frame::PSTATE]));
        if let Some(step) = self.step.filter(|step| step.tripwire.is_some_and(|it| it.pc == pc)) {
            self.end_step();
            return match step.program_pc {
                Some(_) => self.raise(vcpu, Exception::Step),
                None => self.follow_kernel(vcpu, frame),
            };
        }
        let value = match (access.register, is_program) {
            (Register::DebugControl, false) => self.debug_controls[vcpu],
            (Register::Monitor, _) | (Register::Blank, false) => 0,
            _ => return self.raise(vcpu, Exception::Undefined),
        };
        frame.0[Frame::PC] = pc.wrapping_add(4);
        if access.is_read {
            access.operand.into_iter().for_each(|index| frame.0[index] = value.into());
        } else if access.register == Register::DebugControl {
            let written = access.operand.map_or(0, |index| low32(frame.0[index]));
            return self.write_debug_control(vcpu, written, frame);
        }
        self.kernel.write_registers(vcpu, &frame.0, true);
    }

    fn write_debug_control(&mut self, vcpu: usize, value: u32, frame: Frame) {
        self.debug_controls[vcpu] = value;
        if value & BREAKPOINT_REGISTERS != 0 && !core::mem::replace(&mut self.has_warned, true) {
            self.devices
                .log
                .remark("its hardware breakpoints and watchpoints never fire", &mut self.kernel);
        }
        // An interrupt or a fault may have come before the program's instruction.
        if let Some(pc) = self.end_step().and_then(|step| step.program_pc)
            && self.kernel.read_system_register(vcpu, SystemRegister::Elr) == pc
        {
            let saved = self.kernel.read_system_register(vcpu, SystemRegister::Spsr);
            self.kernel.write_system_register(vcpu, SystemRegister::Spsr, saved | STEP_IS_DUE);
        }
        if value & STEPPING != 0 {
            self.follow_kernel(vcpu, frame);
        } else {
            self.kernel.write_registers(vcpu, &frame.0, true);
        }
    }

    fn code(&mut self, vcpu: usize, is_program: bool) -> Code<'_, K> {
        Code { kernel: &mut self.kernel, vcpu, ram: self.occupant.ram, is_program }
    }

    /// Takes the kernel through its branches, and lets it run as far as the next.
    fn follow_kernel(&mut self, vcpu: usize, mut frame: Frame) {
        for _ in 0..MOST_BRANCHES {
            let (pc, mut code) = (frame.0[Frame::PC], self.code(vcpu, false));
            let Some(address) = code.locate(pc) else { break };
            let Some(instruction) = code.read(address) else { break };
            if instruction == branch::EXCEPTION_RETURN {
                return self.enter_program(vcpu, frame);
            } else if let Some(after) = branch::follow(instruction, &frame) {
                frame = after;
                continue;
            }
            let leaves = |instruction| {
                instruction == branch::EXCEPTION_RETURN
                    || branch::follow(instruction, &frame).is_some()
            };
            let rest_of_page = PAGE - address % PAGE;
            let mut offsets = (4..rest_of_page).step_by(4);
            let stretch = offsets.find(|offset| code.read(address + offset).is_none_or(leaves));
            self.begin_step(vcpu, pc.wrapping_add(stretch.unwrap_or(rest_of_page)), None);
            break;
        }
        self.kernel.write_registers(vcpu, &frame.0, true);
    }

    /// The kernel is about to return from an exception.
    fn enter_program(&mut self, vcpu: usize, mut frame: Frame) {
        let saved = self.kernel.read_system_register(vcpu, SystemRegister::Spsr);
        if !exit::is_program(saved) {
            return self.kernel.write_registers(vcpu, &frame.0, true);
        }
        let pc = self.kernel.read_system_register(vcpu, SystemRegister::Elr);
        (frame.0[Frame::PC], frame.0[Frame::PSTATE]) = (pc, saved & !STEP_IS_DUE);
        let mut code = self.code(vcpu, true);
        let instruction = code.locate(pc).and_then(|address| code.read(address));
        let finished = match saved & STEP_IS_DUE {
            0 => Some(frame),
            _ => instruction.and_then(|instruction| branch::follow(instruction, &frame)),
        };
        if let Some(frame) = finished {
            self.kernel.write_registers(vcpu, &frame.0, false);
            self.raise(vcpu, Exception::Step);
        } else {
            self.begin_step(vcpu, pc.wrapping_add(4), Some(pc));
            self.kernel.write_registers(vcpu, &frame.0, true);
        }
    }

    /// Where no tripwire can go, the vCPU faults instead, and its kernel then switches stepping off.
    fn begin_step(&mut self, vcpu: usize, stop_at: u64, program_pc: Option<u64>) {
        let mut code = self.code(vcpu, program_pc.is_some());
        let tripwire = code.locate(stop_at).and_then(|address| {
            Some(Tripwire { pc: stop_at, address, replaced: code.read(address)? })
        });
        (0..self.config.vcpus).filter(|&other| other != vcpu).for_each(|other| self.halt(other));
        tripwire.inspect(|tripwire| self.kernel.patch(tripwire.address, TRIPWIRE));
        self.step = Some(Step { vcpu, tripwire, program_pc });
    }

    pub(super) fn end_step(&mut self) -> Option<Step> {
        let step = self.step.take()?;
        // The instruction that ran may have stored another there.
        if let Some(Tripwire { address, replaced, .. }) = step.tripwire
            && self.code(step.vcpu, false).read(address) == Some(TRIPWIRE)
        {
            self.kernel.patch(address, replaced);
        }
        Some(step)
    }
}
