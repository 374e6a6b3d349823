//! The memory that one PD shares with the console PD.

use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU32};

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    /// The VM's first UART.
    Console,
    /// Its second UART, which carries [`crate::agent`] messages.
    Agent,
    /// The [events](crate::event) of the PD itself. The VM cannot write here.
    Log,
}

impl Stream {
    pub const ALL: [Self; 3] = [Self::Console, Self::Agent, Self::Log];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StreamId {
    /// The VMs in the layout's order, then the other PDs. Below 64.
    pub port: u8,
    pub stream: Stream,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Port([Duplex; 3]);

impl core::ops::Index<Stream> for Port {
    type Output = Duplex;

    fn index(&self, stream: Stream) -> &Duplex {
        &self.0[stream as usize]
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Duplex {
    /// Towards the serial line.
    pub output: Ring,
    pub input: Ring,
}

/// A byte queue with one producer and one consumer.
#[derive(FromBytes)]
#[repr(C)]
pub struct Ring {
    pushed: AtomicU32,
    popped: AtomicU32,
    bytes: [AtomicU8; Ring::CAPACITY as usize],
}

impl Ring {
    pub const CAPACITY: u32 = 1 << 14;

    pub fn len(&self) -> u32 {
        self.pushed.load(Acquire).wrapping_sub(self.popped.load(Acquire)).min(Self::CAPACITY)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn space(&self) -> u32 {
        Self::CAPACITY - self.len()
    }

    /// False, with the byte dropped, if the ring is full.
    pub fn push(&self, byte: u8) -> bool {
        if self.space() == 0 {
            return false;
        }
        let pushed = self.pushed.load(Relaxed);
        self.bytes[(pushed % Self::CAPACITY) as usize].store(byte, Relaxed);
        self.pushed.store(pushed.wrapping_add(1), Release);
        true
    }

    /// The consumer sees all of `bytes` at once. False, with none queued, if they do not fit.
    pub fn push_all(&self, bytes: &[u8]) -> bool {
        if (self.space() as usize) < bytes.len() {
            return false;
        }
        let mut pushed = self.pushed.load(Relaxed);
        for &byte in bytes {
            self.bytes[(pushed % Self::CAPACITY) as usize].store(byte, Relaxed);
            pushed = pushed.wrapping_add(1);
        }
        self.pushed.store(pushed, Release);
        true
    }

    pub fn pop(&self) -> Option<u8> {
        if self.is_empty() {
            return None;
        }
        let popped = self.popped.load(Relaxed);
        let byte = self.bytes[(popped % Self::CAPACITY) as usize].load(Relaxed);
        self.popped.store(popped.wrapping_add(1), Release);
        Some(byte)
    }

    /// Drops all that is queued. Only the consumer may call this.
    pub fn discard(&self) {
        self.popped.store(self.pushed.load(Acquire), Release);
    }
}

impl fmt::Write for &Ring {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().all(|byte| self.push(byte)).then_some(()).ok_or(fmt::Error)
    }
}
