//! seL4's priorities. Each of the system file's has a band, in which a VMM is above all vCPUs, so
//! nothing that a VM does holds up a VM in a higher band.

use crate::system::{Schedule, System, Vm};

/// A PD can call only one of higher priority.
pub const TIMER: u8 = 254;
pub const TICK: u8 = 253;

/// The one below it is for a vCPU that has had more than its share.
pub fn vcpu(schedule: &Schedule) -> u8 {
    10 + 10 * schedule.priority
}

pub fn vmm(vm: &Vm) -> u8 {
    vcpu(&vm.schedule) + 3 + u8::from(vm.is_service)
}

/// Above every vCPU, as Linux spins until its console has room.
pub fn console(system: &System) -> u8 {
    system.vms.iter().map(|vm| vcpu(&vm.schedule)).max().unwrap_or(0) + 2
}
