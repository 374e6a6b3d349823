//! Prints the median time, in microseconds, from the register write that makes a PL061 interrupt
//! to the timestamp that Linux takes in its handler.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anyhow::{Context, Result};
use gpiocdev::Request;
use gpiocdev::line::EdgeDetection;
use nix::time::{ClockId, clock_gettime};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

const SENSE: usize = 0x404;
const EVENT: usize = 0x40c;
const ENABLE: usize = 0x410;
const SAMPLES: usize = 2000;

fn main() -> Result<()> {
    let address = std::env::args().nth(1).context("usage: irq-latency ADDRESS")?.parse()?;
    let mut request = Request::builder();
    request.on_chip("/dev/gpiochip0").with_line(0).with_edge_detection(EdgeDetection::RisingEdge);
    let line = request.request()?;
    let memory =
        File::options().read(true).write(true).custom_flags(nix::libc::O_SYNC).open("/dev/mem")?;
    let page = MmapRegion::<()>::from_file(FileOffset::new(memory, address), 4096)?;
    let write = |offset, value: u32| page.get_ref(offset).map(|register| register.store(value));

    let mut samples = Vec::new();
    for _ in 0..SAMPLES {
        // The input is low. Sensing that for a moment, while masked, latches an interrupt.
        for (offset, value) in [(ENABLE, 0), (EVENT, 0), (SENSE, 1), (SENSE, 0)] {
            write(offset, value)?;
        }
        let caused = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?);
        write(ENABLE, 1)?;
        samples.push(
            Duration::from_nanos(line.read_edge_event()?.timestamp_ns).saturating_sub(caused),
        );
    }
    samples.sort_unstable();
    println!("{}", samples[SAMPLES / 2].as_secs_f64() * 1e6);
    Ok(())
}
