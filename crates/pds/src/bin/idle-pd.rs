//! Sleeps on a core that has nothing else to run. seL4 16's own idle thread would take the kernel's
//! lock every 5 ms, to renew its time slice.
#![no_std]
#![no_main]

use microkit_rt::{Handler, cpu};

microkit_rt::protection_domain!(Idler::new());

struct Idler;

impl Idler {
    fn new() -> Self {
        pds::start_without_heap::<()>();
        loop {
            cpu::wait_for_interrupt();
        }
    }
}

impl Handler for Idler {
    fn notified(&mut self, _: u64) {}
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    cpu::abort()
}
