//! What the PD programs have in common. On any target but seL4's it is empty.
#![no_std]
#![cfg(target_os = "none")]

pub mod mapped;
pub mod timer_page;

use core::panic::PanicInfo;

use console_wire::{Event, Stream, Text};
use microkit_rt::{Channel, Invocations, cpu};
use serde::de::DeserializeOwned;
use vm_config::pd::{RegisterWrite, Setup, Width, channel};

/// Starts the heap and reads what the planner wrote for this PD.
pub fn start<T: DeserializeOwned>() -> (Invocations, T) {
    mapped::start_heap();
    start_without_heap()
}

pub fn start_without_heap<T: DeserializeOwned>() -> (Invocations, T) {
    let Setup { invocations, program } =
        postcard::from_bytes(mapped::setup()).expect("the planner and the PDs are built together");
    (invocations, program)
}

/// A full log loses the event.
pub fn log(event: &Event) {
    event.push_to(&mapped::port(0)[Stream::Log].output);
    Channel(channel::CONSOLE).notify();
}

pub fn write_registers(steps: &[RegisterWrite]) {
    for &RegisterWrite { address, value, width, microseconds } in steps {
        let (register, [low, high, ..]) = (mapped::device(address), value.to_le_bytes());
        match width {
            Width::Byte => register.write_as(0, low),
            Width::Half => register.write_as(0, u16::from_le_bytes([low, high])),
            Width::Word => register.write(0, value),
        }
        let done = cpu::counter() + microseconds * cpu::counter_frequency() / 1_000_000;
        while cpu::counter() < done {}
    }
}

/// Says where, through the console PD, as a release kernel prints nothing.
pub fn report_panic(info: &PanicInfo) -> ! {
    log(&panic_event(info));
    cpu::abort()
}

pub fn panic_event(info: &PanicInfo) -> Event {
    Event::Panicked(match info.location() {
        Some(location) => Text::of(format_args!("{location}: {}", info.message())),
        None => Text::of(info.message()),
    })
}

/// The first field of this PD's setup, read without the heap.
pub fn first_field<T: DeserializeOwned>() -> Option<T> {
    postcard::from_bytes(mapped::setup()).ok().map(|setup: Setup<T>| setup.program)
}
