//! What a PD reports on its log stream, and the requests that the host tool may send back.

use alloc::vec::Vec;
use core::fmt;

use serde::{Deserialize, Serialize};

use crate::{Ring, Text};

pub const REQUEST_COUNTERS: u8 = b'c';
/// Presses the power button. The VM then stays off, whatever its restart policy.
pub const REQUEST_SHUTDOWN: u8 = b'q';

/// What a VMM counts, in the order in which it reports them.
pub const COUNTERS: [&str; 13] = [
    "mmio-exits",
    "wait-exits",
    "timer-exits",
    "completion-exits",
    "hypercall-exits",
    "other-exits",
    "kicks",
    "interrupts",
    "alarms",
    "boots",
    "crashes",
    "awake-ticks",
    "vmm-ticks",
];

/// The longest text, with its tag, its length and its framing.
const FRAME_BYTES: usize = Text::CAPACITY + 16;
/// Remarks leave this much of a ring to the events that the tool acts on.
const RESERVED_BYTES: u32 = Ring::CAPACITY / 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Booting,
    Rebooting,
    /// Its watchdog ran out, or it made a warm reset, which is how Linux ends a panic.
    Crashed,
    PoweredOff,
    LostDevice,
    /// It did not shut down in time.
    Forced,
    /// The driver of this virtio device keeps its rings or buffers outside the device's window.
    WindowUnused {
        device: usize,
    },
    /// This virtio device's backend could not start, or has failed for good. Once in each boot.
    DeviceFailed {
        device: usize,
        cause: Text,
    },
    Counters([u64; COUNTERS.len()]),
    /// The PD cannot go on. The text says where and why.
    Panicked(Text),
    /// From a supervisor, with the fault.
    VmmStopped(Text),
    VmmLeftStopped,
    /// From the components' supervisor, with the fault.
    ComponentStopped(Text),
    /// For a person. No program acts on it.
    Remark(Text),
    /// From the timer PD, which now shuts the VMs down.
    BoardStopping {
        restarts: bool,
        reason: Text,
    },
}

impl Event {
    pub fn remark(words: impl fmt::Display) -> Self {
        Self::Remark(Text::of(words))
    }

    /// Queues the whole event. False, with nothing queued, if there is no room for it.
    pub fn push_to(&self, ring: &Ring) -> bool {
        if matches!(self, Self::Remark(_)) && ring.space() < RESERVED_BYTES {
            return false;
        }
        // It starts with a zero, so that a reader that began in mid-event finds this one.
        let mut frame = [0; FRAME_BYTES];
        let len = postcard::to_slice_cobs(self, &mut frame[1..]).map(|encoded| encoded.len());
        len.is_ok_and(|len| ring.push_all(&frame[..=len]))
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Booting => f.write_str("booting"),
            Self::Rebooting => f.write_str("rebooting"),
            Self::Crashed => f.write_str("crashed"),
            Self::PoweredOff => f.write_str("powered off"),
            Self::LostDevice => f.write_str("has lost a device, and is restarted"),
            Self::Forced => f.write_str("stopping it by force"),
            Self::WindowUnused { device } => write!(
                f,
                "virtio device {device}: this guest does not use its window: build its kernel \
                 with CONFIG_DMA_RESTRICTED_POOL, or set shared_memory = \"all\""
            ),
            Self::DeviceFailed { device, cause } => write!(f, "virtio device {device}: {cause}"),
            Self::Counters(counts) => {
                f.write_str("counters:")?;
                COUNTERS
                    .iter()
                    .zip(counts)
                    .try_for_each(|(name, count)| write!(f, " {name}={count}"))
            }
            Self::Panicked(report) => write!(f, "panicked at {report}"),
            Self::VmmStopped(fault) => write!(f, "its VMM has stopped: {fault}"),
            Self::VmmLeftStopped => f.write_str("its VMM keeps stopping, and is left so"),
            Self::ComponentStopped(fault) => write!(f, "faulted, and stays stopped: {fault}"),
            Self::Remark(words) | Self::BoardStopping { reason: words, .. } => words.fmt(f),
        }
    }
}

/// Finds the events in one log stream.
#[derive(Default)]
pub struct Reader(Vec<u8>);

impl Reader {
    /// Returns an event when `byte` completes one. Garbage is skipped.
    pub fn feed(&mut self, byte: u8) -> Option<Event> {
        if byte != 0 {
            if self.0.len() < FRAME_BYTES {
                self.0.push(byte);
            }
            return None;
        }
        let len = cobs::decode_in_place(&mut self.0).unwrap_or(0);
        let decoded = postcard::take_from_bytes(&self.0[..len]).ok();
        let event = decoded.and_then(|(event, rest)| rest.is_empty().then_some(event));
        self.0.clear();
        event
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    fn drain(ring: &Ring) -> Vec<Event> {
        let mut reader = Reader::default();
        core::iter::from_fn(|| ring.pop()).filter_map(|byte| reader.feed(byte)).collect()
    }

    #[test]
    fn the_largest_events_arrive() {
        let (ring, long) = (Ring::new_zeroed(), Text::of(format_args!("a{}", "é".repeat(500))));
        assert_eq!(long.as_str().len(), Text::CAPACITY - 1);
        let events = [Event::Panicked(long), Event::Counters([u64::MAX; _]), Event::Booting];
        assert!(events.iter().all(|event| event.push_to(&ring)));
        assert_eq!(drain(&ring), events);
    }

    #[test]
    fn remarks_leave_room_for_a_crash() {
        let ring = Ring::new_zeroed();
        while Event::remark("").push_to(&ring) {}
        let panic = Event::Panicked(Text::of("x".repeat(500)));
        assert!(panic.push_to(&ring) && Event::Crashed.push_to(&ring));
        assert!(drain(&ring).ends_with(&[panic, Event::Crashed]));
    }

    #[test]
    fn an_event_that_does_not_fit_leaves_nothing_behind() {
        let ring = Ring::new_zeroed();
        while ring.space() > 2 {
            ring.push(0);
        }
        assert_eq!((Event::Crashed.push_to(&ring), ring.space()), (false, 2));
    }

    #[test]
    fn an_event_after_a_cut_one_is_read() {
        let ring = Ring::new_zeroed();
        ring.push_all(&[40, 1, 2]);
        Event::PoweredOff.push_to(&ring);
        assert_eq!(drain(&ring), [Event::PoweredOff]);
    }
}
