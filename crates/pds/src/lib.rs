//! What the PD programs have in common. On any target but seL4's it is empty.
#![no_std]
#![cfg(target_os = "none")]

pub mod mapped;
pub mod timer_page;

use core::fmt::Write;
use core::panic::PanicInfo;

use console_wire::Stream;
use microkit_rt::{Channel, Invocations, cpu};
use serde::de::DeserializeOwned;
use vm_config::pd::{Setup, channel};

/// Starts the heap and reads what the plan wrote for this PD.
pub fn start<T: DeserializeOwned>() -> (Invocations, T) {
    mapped::start_heap();
    start_without_heap()
}

pub fn start_without_heap<T: DeserializeOwned>() -> (Invocations, T) {
    let Setup { invocations, program } =
        postcard::from_bytes(mapped::setup()).expect("the plan and the PDs are built together");
    (invocations, program)
}

/// A full log loses the line.
pub fn log(line: impl core::fmt::Display) {
    _ = writeln!(&mapped::port(0)[Stream::Log].output, "{line}");
    Channel(channel::CONSOLE).notify();
}

/// Says where, through the console PD, as a release kernel prints nothing.
pub fn report_panic(info: &PanicInfo) -> ! {
    _ = write_panic(&mut &mapped::port(0)[Stream::Log].output, info);
    Channel(channel::CONSOLE).notify();
    cpu::abort()
}

pub fn write_panic(log: &mut impl Write, info: &PanicInfo) -> core::fmt::Result {
    log.write_str(console_wire::event::PANICKED)?;
    info.location().map_or(Ok(()), |location| write!(log, "{location}: "))?;
    writeln!(log, "{}", info.message())
}

/// The first field of this PD's setup, read without the heap.
pub fn first_field<T: DeserializeOwned>() -> Option<T> {
    postcard::from_bytes(mapped::setup()).ok().map(|setup: Setup<T>| setup.program)
}
