//! In place of seL4's notifications, the timer PD and the console PD.

use std::fs::File;
use std::io::Write;
use std::time::Instant;

use console_wire::{Port, Stream, agent};
use vhost_bridge::LocalFront;
use vmm::{Clock, Signals};

const NANOSECONDS_PER_SECOND: u128 = 1_000_000_000;

pub struct Surroundings {
    started: Instant,
    ticks_per_second: u64,
    pub fronts: Vec<LocalFront>,
    pub port: &'static Port,
    /// The log's serial port. All streams leave through it, so that they stay in order.
    serial: File,
}

impl Surroundings {
    pub fn new(fronts: Vec<LocalFront>, port: &'static Port, serial: File) -> Self {
        let ticks_per_second = crate::kvm::counter_frequency();
        Self { started: Instant::now(), ticks_per_second, fronts, port, serial }
    }
}

impl Clock for Surroundings {
    fn now(&self) -> u64 {
        let scaled = self.started.elapsed().as_nanos() * u128::from(self.ticks_per_second);
        (scaled / NANOSECONDS_PER_SECOND).try_into().unwrap_or(u64::MAX)
    }

    fn ticks_per_second(&self) -> u64 {
        self.ticks_per_second
    }
}

impl Signals for Surroundings {
    fn wake_peer(&mut self, _: usize) {
        self.fronts.iter().for_each(|front| front.wake().expect("an eventfd takes a write"));
    }

    fn wake_console(&mut self) {
        // The log is the last, so a guest's last words come before the news of its end.
        for stream in Stream::ALL {
            let bytes: Vec<u8> = std::iter::from_fn(|| self.port[stream].output.pop()).collect();
            if !bytes.is_empty() {
                // It fails only once the host tool has gone.
                _ = self.serial.write_all(&agent::encode(&(stream, bytes)));
            }
        }
    }
}
