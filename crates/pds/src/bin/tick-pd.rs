//! A periodic signal that needs no device: yielding gives up the budget until the next period.
//! It makes the timer PD look at its deadlines even if the board's alarm fails to ring.
#![no_std]
#![no_main]

use microkit_rt::{Channel, Handler};
use vm_config::pd::channel;

microkit_rt::protection_domain!(start());

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    microkit_rt::cpu::abort()
}

/// A tick that starts only when it is signalled.
struct Spare;

impl Handler for Spare {
    fn notified(&mut self, _: u64) {
        tick()
    }
}

fn start() -> Spare {
    let (_, is_spare) = pds::start::<bool>();
    if is_spare { Spare } else { tick() }
}

fn tick() -> ! {
    loop {
        microkit_rt::yield_budget();
        Channel(channel::TIMER).notify();
    }
}
