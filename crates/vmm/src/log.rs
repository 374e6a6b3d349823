//! What a VMM reports to the host tool and to the VM's manager.

use core::fmt::{self, Write};

use console_wire::{Duplex, Event, Text};
use vm_control::Desk;

use crate::Signals;

/// How many remarks a guest can cause in each boot, so that it cannot flood the serial line.
const COMPLAINTS: u32 = 16;

pub struct Log<'a> {
    rings: &'a Duplex,
    desk: Option<&'a Desk>,
    complaints: u32,
    /// One bit for each device whose unused window has been reported in this boot.
    unused_windows: u32,
    /// The same for a failed backend.
    failed_devices: u32,
}

impl<'a> Log<'a> {
    pub(crate) fn new(rings: &'a Duplex, desk: Option<&'a Desk>) -> Self {
        Self { rings, desk, complaints: 0, unused_windows: 0, failed_devices: 0 }
    }

    pub(crate) fn begin_boot(&mut self) {
        (self.complaints, self.unused_windows, self.failed_devices) = (0, 0, 0);
    }

    pub fn report(&self, event: Event, host: &mut impl Signals) {
        // A full log loses the event, as the VM must not wait for the serial line.
        event.push_to(&self.rings.output);
        self.desk.map(|desk| writeln!(&desk.log, "{event}"));
        host.wake_console();
    }

    /// Out of line, as an event is large and the callers are on the path of every exit.
    #[cold]
    pub fn remark(&self, words: impl fmt::Display, host: &mut impl Signals) {
        self.report(Event::remark(words), host);
    }

    /// Remarks on something that a guest can cause at will.
    pub(crate) fn complain(&mut self, words: impl fmt::Display, host: &mut impl Signals) {
        if self.complaints < COMPLAINTS {
            self.complaints += 1;
            self.remark(words, host);
        }
    }

    /// The tool acts on this, so it does not count among the complaints.
    #[cold]
    pub(crate) fn report_unused_window(&mut self, device: usize, host: &mut impl Signals) {
        if self.unused_windows >> device & 1 == 0 {
            self.unused_windows |= 1 << device;
            self.report(Event::WindowUnused { device }, host);
        }
    }

    /// The tool acts on a device's first failure. A guest can bring on more with resets.
    #[cold]
    pub(crate) fn report_failed_device(
        &mut self,
        device: usize,
        cause: impl fmt::Display,
        host: &mut impl Signals,
    ) {
        let event = Event::DeviceFailed { device, cause: Text::of(cause) };
        if self.failed_devices >> device & 1 == 0 {
            self.failed_devices |= 1 << device;
            self.report(event, host);
        } else {
            self.complain(event, host);
        }
    }

    /// The next byte that the host tool has sent to the VMM itself.
    pub(crate) fn next_request(&self) -> Option<u8> {
        self.rings.input.pop()
    }
}
