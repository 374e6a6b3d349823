//! Logs that outlast a reset. The console PD copies all output to the logbook, in RAM, and the
//! caretaker appends that to files.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use console_wire::{Event, Record, Records, event};
use post::Access;
use serde::{Deserialize, Serialize};
use store::Store;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Board, lasting, lock, make_folder_of, read_json, replace};

/// A stream has two files of about this size. When the newer is full, it replaces the older.
const FILE_BYTES: u64 = 256 << 10;
/// Each save takes a credit, which spares the card. They come back one at a time.
const CREDITS: u32 = 30;
const CREDIT_PAUSE: Duration = Duration::from_secs(60);
/// Only an event may take these, so a VM that talks all the time delays no report of a crash.
const CREDITS_FOR_EVENTS: u32 = 10;
const START_FILE: &str = "start.json";

/// The board's latest.
#[derive(Serialize, Deserialize)]
pub struct Start {
    time: String,
    pub cause: String,
}

impl Start {
    pub fn read() -> Option<Self> {
        read_json(lasting(START_FILE)).ok().flatten()
    }
}

/// One word, so that a crash in the middle of a save leaves it as it was. It is zero at first.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Bookmark {
    /// In the journal.
    position: u32,
    /// The length of the file that has all before that, plus one.
    file_end: u32,
}

/// One port's console, or its events.
struct Stream {
    record: &'static Record,
    has_events: bool,
    file: PathBuf,
}

fn timestamp() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

impl Stream {
    fn older_file(&self) -> PathBuf {
        self.file.with_added_extension("old")
    }

    fn bookmark(&self) -> Bookmark {
        zerocopy::transmute!(self.record.bookmark.load(Relaxed))
    }

    fn set_bookmark(&self, position: u32, file: &File) -> Result<()> {
        let file_end = u32::try_from(file.metadata()?.len() + 1)?;
        self.record.bookmark.store(zerocopy::transmute!(Bookmark { position, file_end }), Relaxed);
        Ok(())
    }

    /// Drops what an unfinished save has written, as the journal still has that.
    fn drop_torn_end(&self) -> Result<()> {
        let len = self.file.metadata().map_or(0, |found| found.len());
        match u64::from(self.bookmark().file_end).checked_sub(1) {
            Some(whole) if whole < len => {
                Ok(File::options().write(true).open(&self.file)?.set_len(whole)?)
            }
            _ => Ok(()),
        }
    }

    fn has_news(&self) -> bool {
        self.record.journal.written() != self.bookmark().position
    }

    /// The text that is not in the files yet, and the position of its end.
    fn unsaved(&self) -> Result<(Vec<u8>, u32)> {
        let (start, mut text) = (self.bookmark().position, Vec::new());
        let mut end = start;
        let mut bytes = Vec::from_iter(self.record.journal.read(&mut end));
        if start == 0 && end != 0 && !self.has_events {
            let time = Start::read().map_or_else(timestamp, |start| start.time);
            writeln!(text, "\n--- the board started at {time} ---")?;
        }
        if let lost @ 1.. = end.wrapping_sub(start) - u32::try_from(bytes.len())? {
            writeln!(text, "\n--- {lost} bytes came too fast to be kept ---")?;
        }
        if !self.has_events {
            return Ok(([text, bytes].concat(), end));
        }
        // A zero ends each event.
        let unfinished = bytes.iter().rev().take_while(|&&byte| byte != 0).count();
        bytes.truncate(bytes.len() - unfinished);
        let mut reader = event::Reader::default();
        let events = bytes.into_iter().filter_map(|byte| reader.feed(byte));
        for event in events.filter(|event| !matches!(event, Event::Counters(_))) {
            writeln!(text, "{} {event}", timestamp())?;
        }
        Ok((text, end.wrapping_sub(unfinished.try_into()?)))
    }

    /// `end` is the journal's position after `text`.
    fn append(&self, text: &[u8], end: u32) -> Result<()> {
        self.drop_torn_end()?;
        if self.file.metadata().is_ok_and(|found| found.len() >= FILE_BYTES) {
            fs::rename(&self.file, self.older_file())?;
        }
        ensure!(Store::default().free_bytes()? >= text.len() as u64, "the disk is full");
        make_folder_of(&self.file)?;
        let mut file = File::options().create(true).append(true).open(&self.file)?;
        self.set_bookmark(self.bookmark().position, &file)?;
        file.write_all(text).and_then(|()| file.sync_all())?;
        self.set_bookmark(end, &file)
    }

    fn save(&self) -> Result<()> {
        let (text, end) = self.unsaved()?;
        self.append(&text, end)
    }
}

impl Board {
    /// The console, and then the events.
    fn streams_of(&self, port: usize) -> Result<[Stream; 2]> {
        let address = self.manifest.logbook + port as u64 * Records::SIZE;
        let Records { console, log } = post::map(address, Access::Write)?;
        let file = lasting(&format!("logs/{}", self.manifest.ports[port]));
        Ok([
            Stream { record: console, has_events: false, file: file.with_extension("console") },
            Stream { record: log, has_events: true, file: file.with_extension("events") },
        ])
    }

    fn streams(&self) -> Result<Vec<Stream>> {
        let ports = (0..self.manifest.ports.len()).map(|port| self.streams_of(port));
        Ok(ports.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// The timer PD's, as the keeper is a part of that.
    fn own_events(&self) -> Result<Stream> {
        self.streams_of(self.notices.len()).map(|[_, events]| events)
    }

    fn add_event(&self, text: &str) -> Result<()> {
        let _lock = lock("logs")?;
        let stream = self.own_events()?;
        let (earlier, end) = stream.unsaved()?;
        stream.append(&[earlier, format!("{} {text}\n", timestamp()).into()].concat(), end)
    }

    pub(super) fn note_start(&self, cause: &str) -> Result<()> {
        let start = Start { time: timestamp(), cause: cause.into() };
        replace(&lasting(START_FILE), &serde_json::to_vec(&start)?)?;
        self.add_event(&format!("the board has started: {cause}"))
    }

    /// In the board's own log, if that can be written, and on the console.
    pub(super) fn note(&self, text: &str) {
        _ = self.add_event(text);
        store::say(format_args!("trestlectl: {text}"));
    }

    pub(super) fn save_logs(&self) -> Result<()> {
        save(&self.streams()?)
    }

    /// All that is kept of a VM or a component. With no name, the board's own events.
    pub fn history(&self, name: Option<&str>, of_events: bool) -> Result<Vec<u8>> {
        let stream = match name {
            None => self.own_events()?,
            Some(name) => {
                let ports = &self.manifest.ports;
                let port = ports.iter().position(|port| port == name);
                let port = port
                    .with_context(|| format!("there is no `{name}`, only {}", ports.join(", ")))?;
                let [console, events] = self.streams_of(port)?;
                if of_events { events } else { console }
            }
        };
        let _lock = lock("logs")?;
        stream.drop_torn_end()?;
        let files = [stream.older_file(), stream.file.clone()].into_iter().filter(|it| it.exists());
        let saved = files.map(fs::read).collect::<Result<Vec<_>, _>>()?.concat();
        Ok([saved, stream.unsaved()?.0].concat())
    }
}

fn save(streams: &[Stream]) -> Result<()> {
    let _lock = lock("logs")?;
    // One stream's failure must not hold up the rest.
    let outcomes = Vec::from_iter(streams.iter().filter(|it| it.has_news()).map(Stream::save));
    outcomes.into_iter().collect()
}

/// Decides when the logs are saved.
pub struct Saver {
    streams: Vec<Stream>,
    credits: u32,
    credited_at: Instant,
}

impl Default for Saver {
    fn default() -> Self {
        Self { streams: Vec::new(), credits: CREDITS, credited_at: Instant::now() }
    }
}

impl Saver {
    pub fn save_if_due(&mut self, board: &Board) -> Result<()> {
        if self.streams.is_empty() {
            self.streams = board.streams()?;
        }
        if self.credited_at.elapsed() >= CREDIT_PAUSE {
            (self.credits, self.credited_at) = (CREDITS.min(self.credits + 1), Instant::now());
        }
        let kept_back = |stream: &Stream| if stream.has_events { 0 } else { CREDITS_FOR_EVENTS };
        if self.streams.iter().any(|it| it.has_news() && self.credits > kept_back(it)) {
            self.credits -= 1;
            save(&self.streams)?;
        }
        Ok(())
    }
}
