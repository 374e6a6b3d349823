//! Runs `aplay` or `arecord` on a pipe. They load ALSA's plugins, which a static program cannot.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use vmm_sys_util::epoll::EventSet;

use super::Direction;
use super::format::Format;
use crate::events::{ANONYMOUS, Events};
use crate::log;

/// Room for what the guest plays while `aplay` starts.
const PLAYBACK_PIPE_LEN: usize = 1 << 20;
const MAX_WAITING: usize = 4;
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a program may go on after its pipe is closed.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

/// One program runs at a time, as a sound card may admit only one.
pub struct Alsa {
    direction: Direction,
    pcm: String,
    /// Our end of the newest program's pipe. Closing it ends that program.
    pipe: Option<(OwnedFd, Format)>,
    /// The other end, if no program has it.
    silent_end: Option<io::PipeWriter>,
    waiting: VecDeque<Command>,
    running: Option<Child>,
    exit_deadline: Option<Instant>,
}

impl Alsa {
    pub fn new(direction: Direction, pcm: &str) -> Self {
        let pcm = if direction == Direction::Capture { without_file(pcm) } else { pcm };
        let (pcm, waiting) = (pcm.into(), VecDeque::new());
        Self {
            direction,
            pcm,
            pipe: None,
            silent_end: None,
            waiting,
            running: None,
            exit_deadline: None,
        }
    }

    pub fn pipe(&self) -> Option<&OwnedFd> {
        self.pipe.as_ref().map(|(pipe, _)| pipe)
    }

    /// Keeps the pipe if it has that format already. A new one can be used before its program runs.
    pub fn open(&mut self, format: Format, events: &Events) -> io::Result<()> {
        if self.pipe.as_ref().is_some_and(|(_, current)| *current == format) {
            return Ok(());
        }
        let (reader, writer) = io::pipe()?;
        if self.direction == Direction::Capture && self.pcm == "null" {
            // `arecord` would pass on whatever was in its buffer. An empty pipe gives silence.
            rustix::io::ioctl_fionbio(&reader, true)?;
            (self.pipe, self.silent_end) = (Some((reader.into(), format)), Some(writer));
            return Ok(());
        }
        let mut command;
        let pipe: OwnedFd = match self.direction {
            Direction::Playback => {
                // If the system allows no more, the default size does for a quick start.
                let _ = rustix::pipe::fcntl_setpipe_size(&writer, PLAYBACK_PIPE_LEN);
                command = Command::new("aplay");
                command.stdin(reader).stdout(Stdio::null());
                writer.into()
            }
            Direction::Capture => {
                command = Command::new("arecord");
                command.stdin(Stdio::null()).stdout(writer);
                reader.into()
            }
        };
        command.args(["--quiet", "--file-type=raw", "--buffer-time=200000", "--period-time=25000"]);
        command.arg(format!("--device=plug:\"{}\"", self.pcm)).args(format.arguments());
        rustix::io::ioctl_fionbio(&pipe, true)?;
        events.watch(&pipe, EventSet::IN | EventSet::OUT, ANONYMOUS)?;
        if self.waiting.len() == MAX_WAITING {
            self.waiting.pop_front();
        }
        self.waiting.push_back(command);
        self.pipe = Some((pipe, format));
        Ok(())
    }

    /// What is in the pipe is still played.
    pub fn close(&mut self) {
        self.pipe = None;
        if self.direction == Direction::Capture {
            self.waiting.clear();
            self.exit_deadline = self.running.as_ref().map(|_| Instant::now());
        }
    }

    /// Collects a program whose pipe is closed, and starts the next. It waits for neither.
    pub fn tend(&mut self, events: &mut Events) -> io::Result<()> {
        if self.is_superseded()
            && let Some(child) = &mut self.running
        {
            if child.try_wait()?.is_some() {
                (self.running, self.exit_deadline) = (None, None);
            } else if *self.exit_deadline.get_or_insert(Instant::now() + EXIT_DEADLINE)
                <= Instant::now()
            {
                child.kill()?;
            }
        }
        while self.running.is_none()
            && let Some(mut command) = self.waiting.pop_front()
        {
            match command.spawn() {
                Ok(child) => self.running = Some(child),
                Err(error) => log(format_args!("cannot run {:?}: {error}", command.get_program())),
            }
        }
        if self.running.is_some() && self.is_superseded() {
            events.wake_by(Instant::now() + EXIT_POLL_INTERVAL)?;
        }
        Ok(())
    }

    fn is_superseded(&self) -> bool {
        self.pipe.is_none() || !self.waiting.is_empty()
    }
}

/// The PCM to capture from. ALSA's `file` and `tee` would write what is captured over what was
/// played, so this is the PCM behind them, which for `file` is `null`.
fn without_file(pcm: &str) -> &str {
    let has_file = |pcm: &str| pcm.contains("file:") || pcm.contains("tee:");
    if !has_file(pcm) {
        return pcm;
    }
    slave_of_tee(pcm).filter(|slave| !has_file(slave)).unwrap_or("null")
}

/// The first argument of `tee:SLAVE,FILE,FORMAT`, which is in quotes if it has a comma.
fn slave_of_tee(pcm: &str) -> Option<&str> {
    let arguments = pcm.strip_prefix("tee:")?;
    let arguments = arguments.strip_prefix("SLAVE=").unwrap_or(arguments);
    let (slave, _) = match arguments.strip_prefix('\'') {
        Some(quoted) => quoted.split_once('\'')?,
        None => arguments.split_once(',').filter(|(first, _)| !first.contains('='))?,
    };
    Some(slave)
}
