//! Starts a VMM again when it faults.

use microkit_rt::{Fault, Invocations, cpu};
use vm_config::MAX_PEERS;

/// A VMM that faults this often, each time within `PROVEN_SECONDS` of the last, is left stopped.
const ATTEMPTS: u32 = 3;
const PROVEN_SECONDS: u64 = 10;

#[derive(Clone, Copy, Default)]
struct Child {
    entry: Option<u64>,
    faults: u32,
    last_fault: u64,
}

#[derive(Default)]
pub struct Supervisor([Child; MAX_PEERS]);

impl Supervisor {
    /// True if the VMM has run before.
    pub fn adopt(&mut self, vmm: usize, entry: u64) -> bool {
        self.0[vmm].entry.replace(entry).is_some()
    }

    pub fn restart(&mut self, vmm: usize, name: &str, fault: Fault, labels: &Invocations) {
        let (child, now) = (&mut self.0[vmm], cpu::counter());
        let is_recent = now - child.last_fault < PROVEN_SECONDS * cpu::counter_frequency();
        (child.faults, child.last_fault) = (if is_recent { child.faults + 1 } else { 1 }, now);
        pds::log(format_args!("the VMM of {name} has stopped: {fault:x?}"));
        match child.entry.filter(|_| child.faults <= ATTEMPTS) {
            Some(entry) => microkit_rt::restart_child(vmm, entry, labels),
            None => pds::log(format_args!("the VMM of {name} keeps stopping, and is left so")),
        }
    }
}
