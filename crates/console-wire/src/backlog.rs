//! Keeps a port's events behind the output that came before them, so that a guest's last words are
//! seen before the news of its end.

use crate::{Port, Stream};

/// How many bytes each stream had queued when an event was noticed, less what has been sent since.
#[derive(Clone, Copy, Default)]
pub struct Backlog([u32; Stream::ALL.len()]);

impl Backlog {
    /// Notices new events, once the earlier ones have gone.
    pub fn update(&mut self, port: &Port) {
        let is_new = self.of(Stream::Log) == 0;
        if is_new && port[Stream::Log].output.is_empty() {
            return;
        }
        // The log first, as all that came before its events is then in the other rings.
        for stream in [Stream::Log, Stream::Console, Stream::Agent] {
            let queued = port[stream].output.len();
            // A faulty PD may have shortened a ring.
            self.0[stream as usize] = if is_new { queued } else { queued.min(self.of(stream)) };
        }
    }

    /// How many bytes of `stream` may be sent now.
    pub fn allowance(&self, stream: Stream, is_wanted: fn(Stream) -> bool) -> u32 {
        let is_ahead = |other| is_wanted(other) && self.of(other) != 0;
        match stream {
            _ if !is_wanted(stream) => 0,
            Stream::Log if is_ahead(Stream::Console) || is_ahead(Stream::Agent) => 0,
            Stream::Console | Stream::Agent if self.of(Stream::Log) == 0 => u32::MAX,
            _ => self.of(stream),
        }
    }

    pub fn note_sent(&mut self, stream: Stream, bytes: u32) {
        self.0[stream as usize] = self.of(stream).saturating_sub(bytes);
    }

    fn of(&self, stream: Stream) -> u32 {
        self.0[stream as usize]
    }
}
