//! The parent of one VMM, which it starts again after a fault.
//!
//! Each VMM has its own, because with Microkit 2.3.0 a child can receive its siblings' faults, and
//! send them wherever it likes with its reply.
#![no_std]
#![no_main]

use console_wire::{Event, Text};
use microkit_rt::{Fault, Handler, Invocations, Reply, cpu};

/// A VMM that faults this often, each time within `PROVEN_SECONDS` of the last, is left stopped.
const ATTEMPTS: u32 = 3;
const PROVEN_SECONDS: u64 = 10;
const VMM_ENTRY: u64 = match u64::from_str_radix(env!("VMM_ENTRY"), 10) {
    Ok(address) => address,
    Err(_) => panic!("the build script sets it"),
};

microkit_rt::protection_domain!(Supervisor::new());

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    pds::report_panic(info)
}

struct Supervisor {
    labels: Invocations,
    faults: u32,
    last_fault: u64,
}

impl Supervisor {
    fn new() -> Self {
        let (labels, ()) = pds::start_without_heap();
        Self { labels, faults: 0, last_fault: 0 }
    }
}

impl Handler for Supervisor {
    fn notified(&mut self, _: u64) {}

    fn faulted(&mut self, vmm: usize, fault: Fault) -> Reply {
        let now = cpu::counter();
        let is_recent = now - self.last_fault < PROVEN_SECONDS * cpu::counter_frequency();
        (self.faults, self.last_fault) = (if is_recent { self.faults + 1 } else { 1 }, now);
        pds::log(&Event::VmmStopped(Text::of(format_args!("{fault:x?}"))));
        if self.faults <= ATTEMPTS {
            microkit_rt::restart_child(vmm, VMM_ENTRY, &self.labels);
        } else {
            pds::log(&Event::VmmLeftStopped);
        }
        Reply::None
    }
}
