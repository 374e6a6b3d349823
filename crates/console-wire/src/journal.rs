//! Copies of a port's output, for a VM to read at its own pace.

use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use crate::Stream;

/// One stream in the *logbook*, which the console PD writes for the board's caretaker.
#[derive(FromBytes)]
#[repr(C)]
pub struct Record {
    pub journal: Journal,
    /// The caretaker's own note of how far it has saved this. It outlasts a crash of that VM.
    pub bookmark: AtomicU64,
}

/// The logbook has these for each port.
#[derive(FromBytes)]
#[repr(C)]
pub struct Records {
    pub console: Record,
    pub log: Record,
}

impl Records {
    pub const SIZE: u64 = 33 << 12;

    pub(crate) fn note(&self, stream: Stream, bytes: &[u8]) {
        let record = match stream {
            Stream::Console => &self.console,
            Stream::Log => &self.log,
            Stream::Agent => return,
        };
        bytes.iter().for_each(|&byte| record.journal.push(byte));
    }
}

const _: () = assert!(size_of::<Records>() as u64 <= Records::SIZE);

/// The latest bytes of a stream. Its writer never waits.
#[derive(FromBytes)]
#[repr(C)]
pub struct Journal {
    written: AtomicU32,
    bytes: [AtomicU8; Journal::CAPACITY as usize],
}

impl Journal {
    const CAPACITY: u32 = 1 << 16;

    pub fn push(&self, byte: u8) {
        let written = self.written.load(Relaxed);
        self.bytes[(written % Self::CAPACITY) as usize].store(byte, Relaxed);
        self.written.store(written.wrapping_add(1), Release);
    }

    /// The position of its end.
    pub fn written(&self) -> u32 {
        self.written.load(Acquire)
    }

    /// What is left of the bytes since `position`, which moves to their end.
    pub fn read(&self, position: &mut u32) -> impl Iterator<Item = u8> + use<'_> {
        let end = self.written();
        let len = end.wrapping_sub(core::mem::replace(position, end)).min(Self::CAPACITY);
        let byte =
            move |age| self.bytes[(end.wrapping_sub(age) % Self::CAPACITY) as usize].load(Relaxed);
        (1..=len).rev().map(byte)
    }
}

impl fmt::Write for &Journal {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| self.push(byte));
        Ok(())
    }
}
