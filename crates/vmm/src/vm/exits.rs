//! What the VMM does when a vCPU stops.

use sel4_virt_sys::module::{HYPERCALL_DOORBELL, HYPERCALL_WAIT};
use virtio_mmio_front::register::QUEUE_NOTIFY;
use vm_config::{Line, MAX_VCPUS, Trigger};

use super::{Errand, Resume, Vcpu, Vm};
use crate::counters::Counter;
use crate::devices::{Target, Written};
use crate::exit::{self, Access, Exception, Trap};
use crate::life_cycle::LifeCycle;
use crate::{Events, Exit, Frame, InterruptController, Kernel, SystemRegister};

const TIMER_ENABLED: u64 = 1;
const TIMER_MASKED: u64 = 2;
/// A vCPU that spins on a lock steps aside for a 20,000th of a second, so that the holder runs.
const YIELDS_PER_SECOND: u64 = 20_000;

impl<'a, K: Kernel, I: InterruptController> Vm<'a, K, I> {
    pub fn handle_exit(&mut self, vcpu: usize, exit: Exit) -> Resume {
        let (began, mut resume) = (self.begin(), Resume::Handled);
        if let Some(owner) = vcpu.checked_sub(MAX_VCPUS) {
            self.counters.add(Counter::OtherExits, 1);
            self.note_spare(owner);
        } else if self.share.demoted_until.is_some() && self.config.is_remote(vcpu) {
            self.undertake(vcpu, Errand::Serve(exit));
        } else {
            resume = self.serve(vcpu, exit);
        }
        self.settle(began);
        resume
    }

    pub(super) fn serve(&mut self, vcpu: usize, exit: Exit) -> Resume {
        let mut resume = Resume::Handled;
        let cause = match exit {
            Exit::Abort { pc, address, syndrome } => {
                if self.access(vcpu, pc, address, syndrome).is_none() {
                    let line = format_args!("bad access to {address:#x} at pc {pc:#x}");
                    self.devices.log.complain(line, &mut self.kernel);
                    let abort = Exception::ExternalAbort { address, syndrome };
                    self.undertake(vcpu, Errand::Raise(abort));
                }
                Counter::MmioExits
            }
            Exit::Trap { syndrome } => self.trap(vcpu, syndrome),
            Exit::Hypercall { pc, number } => {
                self.hypercall(vcpu, pc, number);
                Counter::HypercallExits
            }
            Exit::Undefined => {
                self.undertake(vcpu, Errand::Raise(Exception::Undefined));
                Counter::OtherExits
            }
            Exit::Timer => {
                self.interrupts.forward(vcpu, Line::Timer);
                self.upcall_if(Events::tick);
                resume = Resume::Reply;
                Counter::TimerExits
            }
            Exit::Completed { list_register } => {
                self.complete(vcpu, list_register);
                resume = Resume::Reply;
                Counter::CompletionExits
            }
        };
        self.counters.add(cause, 1);
        if let Some(events) = &mut self.events {
            events.flush(&mut self.kernel);
        }
        resume
    }

    fn hypercall(&mut self, vcpu: usize, pc: u64, number: u64) {
        let sleeps_until = match (&mut self.events, number) {
            (Some(_), HYPERCALL_DOORBELL) => None,
            (Some(events), HYPERCALL_WAIT) if self.config.vcpus == 1 => {
                let waits = !self.interrupts.has_outstanding(vcpu) && events.wait(&self.kernel);
                let has_fired = self.interrupts.is_forwarded(vcpu, Line::Timer);
                waits.then(|| if has_fired { u64::MAX } else { events.wake_at() })
            }
            _ => return self.undertake(vcpu, Errand::Raise(Exception::Undefined)),
        };
        if let Some(until) = sleeps_until {
            self.resume_at = Some(pc.wrapping_add(4));
            self.park(vcpu, until);
        } else {
            self.kernel.write_registers(vcpu, &[pc.wrapping_add(4)], true);
        }
    }

    fn upcall_if(&mut self, is_needed: fn(&mut Events<'a>) -> bool) {
        if self.events.as_mut().is_some_and(is_needed) {
            self.interrupts.pulse(Line::Upcall);
        }
    }

    fn park(&mut self, vcpu: usize, until: u64) {
        self.end_step();
        self.vcpus[vcpu] = Vcpu::Parked { until };
        self.devices.flush(&mut self.kernel);
    }

    /// Unmasks only now, as a source whose level is still high would fire again at once.
    fn complete(&mut self, vcpu: usize, list_register: usize) {
        const FIRST_PASSTHROUGH: u8 = Line::Passthrough(0, Trigger::Level).number();
        match self
            .interrupts
            .complete(vcpu, list_register)
            .map(|line| line.checked_sub(FIRST_PASSTHROUGH))
        {
            Some(Some(index)) => self.kernel.unmask_passthrough(index.into()),
            Some(None) => self.kernel.unmask_timer(vcpu),
            None => {}
        }
    }

    pub(super) fn raise(&mut self, vcpu: usize, exception: Exception) {
        if !exit::raise(&mut self.kernel, vcpu, exception) {
            self.devices.log.remark("its exception vector faults", &mut self.kernel);
            self.crash();
        }
    }

    /// Emulates a load or store. None if there is no such device or no such access.
    fn access(&mut self, vcpu: usize, pc: u64, address: u64, syndrome: u32) -> Option<()> {
        let access = Access::decode(syndrome)?;
        let device = self.devices.find(address);
        let offset = device.map(|(_, offset)| offset).or_else(|| self.interrupts.find(address))?;
        let next_pc = pc.wrapping_add(exit::instruction_len(syndrome));
        if access.is_write {
            self.store(vcpu, access, device, offset, next_pc);
        } else {
            self.load(vcpu, access, device, offset, next_pc)?;
        }
        let fallen = self.interrupts.set_levels(self.devices.levels());
        if fallen != 0 {
            self.interrupts.withdraw(vcpu, fallen, &mut self.kernel);
        }
        Some(())
    }

    fn store(
        &mut self,
        vcpu: usize,
        access: Access,
        device: Option<(Target, usize)>,
        offset: usize,
        next_pc: u64,
    ) {
        let value = |kernel: &mut K| {
            let Some(index) = access.register else { return 0 };
            let mut frame = Frame::ZERO;
            kernel.read_registers(vcpu, &mut frame.0[..=index]);
            access.truncate(frame.0[index])
        };
        let Some((target, _)) = device else {
            self.interrupts.write(vcpu, offset, access.size, value(&mut self.kernel));
            return self.kernel.write_registers(vcpu, &[next_pc], true);
        };
        if matches!((target, offset), (Target::Virtio(_), QUEUE_NOTIFY)) {
            self.counters.add(Counter::Kicks, 1);
        }
        let written = self.devices.write((target, offset), access.size, value, &mut self.kernel);
        if written != Written::Done {
            self.vcpus[vcpu] = Vcpu::Held(target);
        }
        if written != Written::Busy {
            self.kernel.write_registers(vcpu, &[next_pc], written == Written::Done);
        }
    }

    fn load(
        &mut self,
        vcpu: usize,
        access: Access,
        device: Option<(Target, usize)>,
        offset: usize,
        next_pc: u64,
    ) -> Option<()> {
        let mut frame = Frame::ZERO;
        let last = access.register.unwrap_or(Frame::PC);
        self.kernel.read_registers(vcpu, &mut frame.0[..=last]);
        // seL4 would turn the state of a 32-bit process that we wrote back into a 64-bit one.
        if exit::is_aarch32(&frame) {
            return None;
        }
        frame.0[last] = access.extend(match device {
            Some((target, _)) => self.devices.read(target, offset, &mut self.kernel).into(),
            None => self.interrupts.read(vcpu, offset, access.size),
        });
        frame.0[Frame::PC] = next_pc;
        self.kernel.write_registers(vcpu, &frame.0[..=last], true);
        Some(())
    }

    fn trap(&mut self, vcpu: usize, syndrome: u32) -> Counter {
        match Trap::decode(syndrome) {
            Trap::WaitForInterrupt if !self.interrupts.has_outstanding(vcpu) => {
                self.upcall_if(Events::stop_polling);
                // The PC stays at the WFI, which completes if the vCPU wakes with an interrupt.
                let until = self.timer_deadline(vcpu);
                self.park(vcpu, until);
            }
            // A listed interrupt may be pending, or its completion about to arrive.
            Trap::WaitForInterrupt => self.step_over(vcpu, syndrome, true),
            Trap::WaitForEvent => {
                let (states, cores) = (self.vcpus.iter(), self.config.cores);
                let running = states.zip(cores).filter(|(state, _)| **state == Vcpu::Running);
                let alone = running.filter(|&(_, core)| core == cores[vcpu]).count() == 1;
                self.step_over(vcpu, syndrome, alone);
                if !alone {
                    let pause = self.kernel.ticks_per_second() / YIELDS_PER_SECOND;
                    self.vcpus[vcpu] = Vcpu::Yielding { until: self.kernel.now() + pause };
                }
            }
            Trap::SystemRegister(access) => {
                self.undertake(vcpu, Errand::Access(access));
                return Counter::OtherExits;
            }
            Trap::SecureCall { immediate } => {
                self.secure_call(vcpu, immediate);
                return Counter::OtherExits;
            }
            Trap::Other => {
                self.undertake(vcpu, Errand::Raise(Exception::Undefined));
                return Counter::OtherExits;
            }
        }
        Counter::WaitExits
    }

    fn step_over(&mut self, vcpu: usize, syndrome: u32, run: bool) {
        let mut pc = [0];
        self.kernel.read_registers(vcpu, &mut pc);
        pc[0] = pc[0].wrapping_add(exit::instruction_len(syndrome));
        self.kernel.write_registers(vcpu, &pc, run);
    }

    /// A stopped vCPU's timer raises nothing, so the VMM wakes the vCPU when it is due.
    fn timer_deadline(&mut self, vcpu: usize) -> u64 {
        let deadline = self.kernel.read_system_register(vcpu, SystemRegister::TimerDeadline);
        // Waking once for a timer that is off costs less than asking every time whether it is.
        if deadline > self.kernel.now() {
            return deadline;
        }
        let control = self.kernel.read_system_register(vcpu, SystemRegister::TimerControl);
        let is_armed = control & (TIMER_ENABLED | TIMER_MASKED) == TIMER_ENABLED;
        if is_armed && !self.interrupts.is_forwarded(vcpu, Line::Timer) {
            deadline
        } else {
            u64::MAX
        }
    }
}
