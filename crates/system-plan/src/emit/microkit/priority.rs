//! seL4's priorities. Each of the system file's has a band, in which a VMM is above all vCPUs, so
//! nothing that a VM does holds up a VM in a higher band.

use crate::system::{Schedule, System, Vm};

/// Above every band, as each of them waits for its alarms.
pub const TIMER: u8 = 254;
pub const TICK: u8 = 253;

/// The two below it are for a VM that has had more than its share.
pub fn vcpu(schedule: &Schedule) -> u8 {
    10 + 10 * schedule.priority
}

pub fn vmm(vm: &Vm) -> u8 {
    vcpu(&vm.schedule) + 3 + u8::from(vm.is_service)
}

pub fn supervisor(vm: &Vm) -> u8 {
    vcpu(&vm.schedule) + 5
}

/// Above every VMM, as one can run for longer than a UART's FIFO holds its input.
pub fn console(system: &System) -> u8 {
    system.vms.iter().map(supervisor).max().unwrap_or(0) + 1
}
