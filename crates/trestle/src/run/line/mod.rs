//! The serial connections to a running system.

mod exchange;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use console_wire::{Stream, StreamId, agent};
use exchange::{Exchange, Heard, TICK};
use nix::libc::O_NOCTTY;
use nix::sys::termios::{
    BaudRate, ControlFlags, SetArg, cfmakeraw, cfsetspeed, tcgetattr, tcsetattr,
};

use super::machine::Event;

/// Connections that QEMU has yet to be started on.
#[derive(Default)]
pub struct Wiring {
    /// Each carries one stream, or else all of them framed.
    ours: Vec<(Option<StreamId>, File)>,
    theirs: Vec<OwnedFd>,
    is_real: bool,
}

/// Sends to any stream, and never blocks.
pub(super) struct Line(Vec<(Option<StreamId>, Sender<Traffic>)>);

enum Traffic {
    Outgoing(StreamId, Vec<u8>),
    Incoming(Vec<u8>),
    Closed,
}

impl Wiring {
    /// Adds a character device to QEMU, and returns its id.
    pub fn connect(&mut self, qemu: &mut Command, stream: Option<StreamId>) -> Result<String> {
        let (ours, theirs) = UnixStream::pair()?;
        let id = format!("line{}", self.ours.len());
        let descriptor = crate::host::process::inherit(qemu, &theirs);
        qemu.args(["-chardev", &format!("socket,id={id},fd={descriptor}")]);
        self.ours.push((stream, OwnedFd::from(ours).into()));
        self.theirs.push(theirs.into());
        Ok(id)
    }

    /// Adds QEMU's next serial port.
    pub fn serial(&mut self, qemu: &mut Command, stream: Option<StreamId>) -> Result<()> {
        let id = self.connect(qemu, stream)?;
        qemu.args(["-serial", &format!("chardev:{id}")]);
        Ok(())
    }

    /// A line to a board, which may be in the middle of anything.
    pub fn serial_port(path: &Path) -> Result<Self> {
        let line = if path.metadata()?.file_type().is_socket() {
            File::from(OwnedFd::from(UnixStream::connect(path)?))
        } else {
            let port = File::options().read(true).write(true).custom_flags(O_NOCTTY).open(path)?;
            let mut settings = tcgetattr(&port)?;
            cfmakeraw(&mut settings);
            cfsetspeed(&mut settings, BaudRate::B115200)?;
            settings.control_flags.insert(ControlFlags::CLOCAL);
            settings.control_flags.remove(ControlFlags::CRTSCTS);
            // What an earlier program left unread is not for us.
            tcsetattr(&port, SetArg::TCSAFLUSH, &settings)?;
            port
        };
        Ok(Self { ours: vec![(None, line)], theirs: Vec::new(), is_real: true })
    }

    pub(super) fn open(self, events: &Sender<Event>) -> Result<Line> {
        let senders = self.ours.into_iter().map(|(stream, file)| {
            let (sender, traffic) = channel();
            let (writer, events) = (file.try_clone()?, events.clone());
            if let Some(id) = stream {
                thread::spawn(move || write_raw(writer, &traffic));
                thread::spawn(move || {
                    read_direct(file, id, &events);
                    events.send(Event::LineClosed).is_ok()
                });
            } else {
                let exchange =
                    if self.is_real { Exchange::on_real_line() } else { Exchange::with_emulator() };
                let inbox = sender.clone();
                thread::spawn(move || {
                    exchange_packets(exchange, writer, &traffic, &events);
                    events.send(Event::LineClosed).is_ok()
                });
                thread::spawn(move || {
                    read_all(file, |bytes| _ = inbox.send(Traffic::Incoming(bytes)));
                    inbox.send(Traffic::Closed).is_ok()
                });
            }
            Ok((stream, sender))
        });
        senders.collect::<Result<_>>().map(Line)
    }
}

impl Line {
    pub fn send(&self, id: StreamId, bytes: Vec<u8>) {
        let carries = |(stream, _): &&(Option<StreamId>, _)| stream.is_none_or(|own| own == id);
        if let Some((_, sender)) = self.0.iter().find(carries) {
            // The reader reports a closed line.
            _ = sender.send(Traffic::Outgoing(id, bytes));
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.0.iter().for_each(|(_, sender)| _ = sender.send(Traffic::Closed));
    }
}

fn read_all(mut line: File, mut deliver: impl FnMut(Vec<u8>)) {
    let mut buffer = [0; 4096];
    while let Ok(len @ 1..) = line.read(&mut buffer) {
        deliver(buffer[..len].into());
    }
}

/// Separate connections keep no order among them. So a VMM on KVM sends all of its streams through
/// its log's, each piece with the name of its stream.
fn read_direct(line: File, id: StreamId, events: &Sender<Event>) {
    let deliver =
        |(stream, bytes)| _ = events.send(Event::Received(Some(StreamId { stream, ..id }), bytes));
    let mut pieces = agent::Reader::default();
    read_all(line, |bytes| match id.stream {
        Stream::Log => bytes.into_iter().filter_map(|byte| pieces.feed(byte)).for_each(deliver),
        stream => deliver((stream, bytes)),
    });
}

fn write_raw(mut line: File, traffic: &Receiver<Traffic>) {
    while let Ok(Traffic::Outgoing(_, bytes)) = traffic.recv() {
        _ = line.write_all(&bytes);
    }
}

fn exchange_packets(
    mut exchange: Exchange,
    mut line: File,
    traffic: &Receiver<Traffic>,
    events: &Sender<Event>,
) {
    let mut last_tick = Instant::now();
    loop {
        // The reader reports a closed line.
        _ = line.write_all(&exchange.outgoing());
        match traffic.recv_timeout(TICK.saturating_sub(last_tick.elapsed())) {
            Ok(Traffic::Outgoing(id, bytes)) => exchange.send(id, &bytes),
            Ok(Traffic::Incoming(bytes)) => {
                for heard in exchange.hear(&bytes) {
                    _ = events.send(match heard {
                        Heard::Bytes(id, bytes) => Event::Received(id, bytes),
                        Heard::Loss => Event::OutputLost,
                        Heard::Restart => Event::BoardRestarted,
                    });
                }
            }
            Ok(Traffic::Closed) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        if last_tick.elapsed() >= TICK {
            exchange.tick();
            last_tick = Instant::now();
        }
    }
}
