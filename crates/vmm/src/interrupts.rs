//! The seam between a VM and its interrupt controller.

use vm_config::{Line, VmConfig};

use crate::Kernel;

pub trait InterruptController {
    fn new(config: &VmConfig) -> Self;
    /// Returns to the power-on state, for a new boot.
    fn reset(&mut self);
    /// Removes whatever an earlier VMM left for the vCPU to take.
    fn take_over(&mut self, vcpu: usize, kernel: &mut impl Kernel);

    /// The offset of a guest-physical address among the controller's emulated registers.
    fn find(&self, address: u64) -> Option<usize>;
    fn read(&self, vcpu: usize, offset: usize, size: usize) -> u64;
    fn write(&mut self, vcpu: usize, offset: usize, size: usize, value: u64);

    fn pulse(&mut self, line: Line);
    /// Holds `line` high until the guest has ended the interrupt.
    fn forward(&mut self, vcpu: usize, line: Line);
    fn is_forwarded(&self, vcpu: usize, line: Line) -> bool;
    /// Sets the lines of all emulated devices, and returns those that fell.
    fn set_levels(&mut self, levels: u128) -> u128;

    /// Gives the vCPU what it should take, most urgent first. Returns how many.
    fn deliver(&mut self, vcpu: usize, kernel: &mut impl Kernel) -> u64;
    /// True if the vCPU has been given an interrupt that it has yet to end.
    fn has_outstanding(&self, vcpu: usize) -> bool;
    /// The guest has ended the interrupt in `list_register`. Returns its number if it was
    /// forwarded, and so has hardware to unmask.
    fn complete(&mut self, vcpu: usize, list_register: usize) -> Option<u8>;
    /// Takes `lines` back from the vCPU, where the kernel allows.
    fn withdraw(&mut self, vcpu: usize, lines: u128, kernel: &mut impl Kernel);
    /// Takes back all that the vCPU may or may not have ended, to deliver it again.
    fn recall(&mut self, vcpu: usize, kernel: &mut impl Kernel);
}
