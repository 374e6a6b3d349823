//! A periodic signal that needs no device: yielding gives up the budget until the next period.
//! It makes the timer PD look at its deadlines even if the board's alarm fails to ring.
#![no_std]
#![no_main]

use microkit_rt::{Channel, Handler};
use vm_config::pd::channel;

microkit_rt::protection_domain!(tick());

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    microkit_rt::cpu::abort()
}

enum Never {}

impl Handler for Never {
    fn notified(&mut self, _: u64) {}
}

fn tick() -> Never {
    // Links the runtime that every PD has.
    pds::start::<()>();
    loop {
        microkit_rt::yield_budget();
        Channel(channel::TIMER).notify();
    }
}
