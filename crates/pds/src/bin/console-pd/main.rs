//! Owns the board's UART, and shares it among the VMs and the other PDs.
#![no_std]
#![no_main]

mod uart;

use core::fmt::Write;

use console_wire::{Mux, Serial};
use microkit_rt::{Channel, Handler, Invocations, cpu};
use pds::mapped;
use uart::Driver;
use vm_config::pd::{ConsoleSetup, channel};

microkit_rt::protection_domain!(Console::new());

/// Nobody else can print for this PD, so it writes to the UART itself.
#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    struct Blocking(Driver);

    impl Write for Blocking {
        fn write_str(&mut self, text: &str) -> core::fmt::Result {
            text.bytes().for_each(|byte| while !self.0.send(byte) {});
            Ok(())
        }
    }

    if let Some(uart) = pds::first_field() {
        let mut uart = Blocking(Driver::new(uart));
        _ = writeln!(uart, "\r\ntrestle: console: {}", pds::panic_event(info));
    }
    cpu::abort()
}

struct Console {
    labels: Invocations,
    uart: Driver,
    mux: Mux<'static>,
    /// The components' ports follow it.
    timers_port: usize,
}

impl Console {
    fn new() -> Self {
        let (labels, setup) = pds::start::<ConsoleSetup>();
        let recorded = 0..if setup.has_logbook { setup.ports.len() } else { 0 };
        let ports = setup.ports.into_iter().zip((0..).map(mapped::port)).collect();
        let mut mux = Mux::new(ports, setup.vms, setup.attached);
        mux.keep_logbook(recorded.map(mapped::records).collect());
        if setup.starts_framed {
            mux.start_framing();
        }
        let mut console =
            Self { labels, uart: Driver::new(setup.uart), mux, timers_port: setup.vms.into() };
        console.notified(1 << channel::INTERRUPT);
        console
    }
}

impl Handler for Console {
    fn notified(&mut self, channels: u64) {
        let changed = self.mux.pump(&mut self.uart);
        self.uart.interrupt_on(self.mux.wants_to_receive(), self.mux.wants_to_send());
        if channels >> channel::INTERRUPT & 1 != 0 {
            Channel(channel::INTERRUPT).ack_irq(&self.labels);
        }
        for port in vmm::set_bits(changed) {
            Channel(if port > self.timers_port { channel::COMPONENTS } else { port }).notify();
        }
    }
}
