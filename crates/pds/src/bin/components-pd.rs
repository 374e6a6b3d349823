//! The parent of all native components. It reports their faults, and passes their logs on.
//!
//! A component writes only text, in a ring of its own, so it can forge no event.
#![no_std]
#![no_main]

use console_wire::{Event, Stream, Text};
use microkit_rt::{Channel, Fault, Handler, Reply};
use pds::mapped;
use vm_config::pd::channel;

microkit_rt::protection_domain!(Components { count: pds::start_without_heap().1 });

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    pds::report_panic(info)
}

struct Components {
    count: usize,
}

/// Moves as much as the console has room for. True if that was anything.
fn pass_on_log(component: usize) -> bool {
    let console = &mapped::port(component)[Stream::Console].output;
    let bytes = core::iter::from_fn(|| mapped::component_log(component).pop());
    bytes.take(console.space() as usize).filter(|&byte| console.push(byte)).count() != 0
}

impl Handler for Components {
    fn notified(&mut self, _: u64) {
        if (0..self.count).filter(|&component| pass_on_log(component)).count() != 0 {
            Channel(channel::CONSOLE).notify();
        }
    }

    fn faulted(&mut self, component: usize, fault: Fault) -> Reply {
        pass_on_log(component);
        let event = Event::ComponentStopped(Text::of(format_args!("{fault:x?}")));
        event.push_to(&mapped::port(component)[Stream::Log].output);
        Channel(channel::CONSOLE).notify();
        Reply::None
    }
}
