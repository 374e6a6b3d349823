//! One PCM stream: its states, and the clock by which its buffers complete.

use std::io;
use std::time::{Duration, Instant};

use zerocopy::little_endian::U32;

use super::alsa::Alsa;
use super::format::Format;
use super::{Direction, Status};
use crate::events::{Events, would_block};
use crate::message::{Message, MessageQueue};

/// A buffer is a stream's number, the samples, and then a status and a latency.
const HEADER_LEN: usize = 4;
const STATUS_LEN: usize = 8;
const MAX_SAMPLES_LEN: usize = 1 << 20;

/// Our clock is a little fast, so that a real card's is the one that governs.
const BRISK: f64 = 0.998;
/// With more than `MAX_LAG` unplayed it is slow. A full stop would be an I/O error in the guest.
const HELD_BACK: f64 = 1.02;
const MAX_LAG: Duration = Duration::from_millis(100);
/// A driver recovers from an underrun by releasing and preparing, which need not restart `aplay`.
const LINGER: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Released,
    Prepared,
    Running,
    Stopped,
}

pub struct Stream {
    pub queue: MessageQueue,
    direction: Direction,
    state: State,
    format: Option<Format>,
    alsa: Alsa,
    close_at: Option<Instant>,
    /// When the previous buffer was due, and when the current one is.
    previous_due: Instant,
    due: Option<Instant>,
    has_captured: bool,
}

impl Stream {
    pub fn new(direction: Direction, pcm: &str) -> Self {
        Self {
            queue: MessageQueue::default(),
            direction,
            state: State::Released,
            format: None,
            alsa: Alsa::new(direction, pcm),
            close_at: None,
            previous_due: Instant::now(),
            due: None,
            has_captured: false,
        }
    }

    pub fn set_format(&mut self, format: Format) -> Result<(), Status> {
        self.require(&[State::Released, State::Prepared])?;
        self.release()?;
        self.format = Some(format);
        Ok(())
    }

    pub fn prepare(&mut self, events: &Events) -> Result<(), Status> {
        self.require(&[State::Released, State::Prepared])?;
        let format = self.format.ok_or(Status::BadMessage)?;
        if self.direction == Direction::Playback {
            self.alsa.open(format, events).or(Err(Status::IoError))?;
        }
        (self.state, self.close_at) = (State::Prepared, None);
        Ok(())
    }

    pub fn start(&mut self, events: &Events) -> Result<(), Status> {
        self.require(&[State::Prepared, State::Stopped])?;
        let format = self.format.ok_or(Status::BadMessage)?;
        self.alsa.open(format, events).or(Err(Status::IoError))?;
        (self.state, self.has_captured) = (State::Running, false);
        (self.previous_due, self.due) = (Instant::now(), None);
        Ok(())
    }

    pub fn stop(&mut self) -> Result<(), Status> {
        self.require(&[State::Running])?;
        self.state = State::Stopped;
        if self.direction == Direction::Capture {
            self.alsa.close();
        }
        Ok(())
    }

    /// Gives back every pending buffer.
    pub fn release(&mut self) -> Result<(), Status> {
        self.require(&[State::Released, State::Prepared, State::Stopped])?;
        while let Some(buffer) = self.queue.pop_with_room(STATUS_LEN) {
            // The pipe may end in part of a frame, which would shift all that follows.
            if (1..self.samples_len(&buffer)).contains(&buffer.progress) {
                self.alsa.close();
            }
            self.finish(buffer, Status::Ok);
        }
        self.state = State::Released;
        self.close_at.get_or_insert(Instant::now() + LINGER);
        Ok(())
    }

    fn require(&self, states: &[State]) -> Result<(), Status> {
        states.contains(&self.state).then_some(()).ok_or(Status::BadMessage)
    }

    pub fn work(&mut self, events: &mut Events) -> io::Result<()> {
        self.serve_buffers(events)?;
        if self.close_at.take_if(|time| *time <= Instant::now()).is_some() {
            self.alsa.close();
        }
        self.close_at.into_iter().try_for_each(|time| events.wake_by(time))
    }

    pub fn tend_program(&mut self, events: &mut Events) -> io::Result<()> {
        self.alsa.tend(events)
    }

    fn serve_buffers(&mut self, events: &mut Events) -> io::Result<()> {
        while matches!(self.state, State::Released | State::Running)
            && let Some(mut buffer) = self.queue.pop_with_room(STATUS_LEN)
        {
            let len = self.samples_len(&buffer);
            let is_valid = self.state == State::Running
                && buffer.header().map(U32::get) == Some(self.direction as u32)
                && len <= MAX_SAMPLES_LEN;
            let Some(format) = self.format.filter(|_| is_valid) else {
                self.finish(buffer, Status::BadMessage);
                continue;
            };
            let due = self.due.unwrap_or_else(|| self.schedule(format, len));
            self.due = Some(due);
            let outcome = self.transfer(&mut buffer, len);
            let is_early = Instant::now() < due;
            let Some(status) = outcome.filter(|_| !is_early) else {
                self.queue.hold(buffer);
                return if is_early { events.wake_by(due) } else { Ok(()) };
            };
            if self.direction == Direction::Capture {
                buffer.reply_at(buffer.progress, &vec![format.silence(); len - buffer.progress]);
                buffer.progress = len;
            }
            (self.previous_due, self.due) = (due, None);
            self.finish(buffer, status);
        }
        Ok(())
    }

    fn schedule(&self, format: Format, len: usize) -> Instant {
        let is_lagging = self.direction == Direction::Playback
            && format.duration_of(self.bytes_in_pipe() as usize) > MAX_LAG;
        let duration = format.duration_of(len).mul_f64(if is_lagging { HELD_BACK } else { BRISK });
        // Lost time is made up gradually. Linux sees no progress if all buffers return at once.
        (self.previous_due + duration).max(Instant::now() + duration / 2)
    }

    /// Moves samples through the pipe. `None` means that the buffer must wait for the pipe.
    fn transfer(&mut self, buffer: &mut Message, len: usize) -> Option<Status> {
        while buffer.progress < len {
            let Some(pipe) = self.alsa.pipe() else { return Some(Status::IoError) };
            let result = match self.direction {
                Direction::Playback => {
                    buffer.send_request(pipe, HEADER_LEN + buffer.progress..HEADER_LEN + len)
                }
                Direction::Capture => buffer.receive_reply(pipe, buffer.progress..len),
            };
            let is_capture = self.direction == Direction::Capture;
            match result {
                Ok(moved @ 1..) => {
                    buffer.progress += moved;
                    self.has_captured = is_capture;
                }
                // The guest records silence until `arecord` has started.
                Err(error) if would_block(&error) => {
                    return (is_capture && !self.has_captured).then_some(Status::Ok);
                }
                _ => self.alsa.close(),
            }
        }
        Some(Status::Ok)
    }

    fn samples_len(&self, buffer: &Message) -> usize {
        match self.direction {
            Direction::Playback => buffer.request_len.saturating_sub(HEADER_LEN),
            Direction::Capture => buffer.reply_room - STATUS_LEN,
        }
    }

    fn bytes_in_pipe(&self) -> u32 {
        let len = self.alsa.pipe().and_then(|pipe| rustix::io::ioctl_fionread(pipe).ok());
        len.and_then(|len| len.try_into().ok()).unwrap_or(0)
    }

    fn finish(&mut self, buffer: Message, status: Status) {
        let (captured, latency) = match self.direction {
            Direction::Playback => (0, self.bytes_in_pipe()),
            Direction::Capture => (buffer.progress, 0),
        };
        let status = [status as u32, latency].map(u32::to_le_bytes);
        buffer.reply_at(buffer.reply_room - STATUS_LEN, status.as_flattened());
        self.queue.finish(buffer, captured + STATUS_LEN);
    }
}
