//! The serial connections to a running system.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use anyhow::Result;
use console_wire::{Decoded, Decoder, Encoder, HELLO, StreamId};

use nix::libc::O_NOCTTY;
use nix::sys::termios::{
    BaudRate, ControlFlags, SetArg, cfmakeraw, cfsetspeed, tcgetattr, tcsetattr,
};

use super::machine::Event;

/// How the console PD starts a log line when it is not framing.
const PLAIN_LOG: &[u8; 9] = b"trestle: ";

/// Connections that QEMU has yet to be started on.
#[derive(Default)]
pub struct Wiring {
    /// Each carries one stream, or else all of them framed.
    ours: Vec<(Option<StreamId>, File)>,
    theirs: Vec<OwnedFd>,
}

/// Sends to any stream, and never blocks.
pub(super) struct Line(Vec<(Option<StreamId>, Sender<Outgoing>)>);

enum Outgoing {
    Hello,
    Data(StreamId, Vec<u8>),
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
        let mut line = if path.metadata()?.file_type().is_socket() {
            File::from(OwnedFd::from(UnixStream::connect(path)?))
        } else {
            let port = File::options().read(true).write(true).custom_flags(O_NOCTTY).open(path)?;
            let mut settings = tcgetattr(&port)?;
            cfmakeraw(&mut settings);
            cfsetspeed(&mut settings, BaudRate::B115200)?;
            settings.control_flags.insert(ControlFlags::CLOCAL);
            settings.control_flags.remove(ControlFlags::CRTSCTS);
            tcsetattr(&port, SetArg::TCSANOW, &settings)?;
            port
        };
        line.write_all(&HELLO)?;
        Ok(Self { ours: vec![(None, line)], theirs: Vec::new() })
    }

    pub(super) fn open(self, events: &Sender<Event>) -> Result<Line> {
        let senders = self.ours.into_iter().map(|(stream, file)| {
            let (sender, outgoing) = channel();
            let (mut writer, events) = (file.try_clone()?, events.clone());
            thread::spawn(move || {
                let mut encoder = Encoder::default();
                outgoing
                    .iter()
                    .try_for_each(|item| writer.write_all(&encode(item, stream, &mut encoder)))
            });
            let greeter = sender.clone();
            thread::spawn(move || receive(file, stream, &greeter, &events));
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
            _ = sender.send(Outgoing::Data(id, bytes));
        }
    }
}

fn encode(item: Outgoing, stream: Option<StreamId>, encoder: &mut Encoder) -> Vec<u8> {
    match item {
        Outgoing::Hello => {
            *encoder = Encoder::default();
            HELLO.into()
        }
        Outgoing::Data(_, bytes) if stream.is_some() => bytes,
        Outgoing::Data(id, bytes) => {
            let mut framed = Vec::new();
            bytes.into_iter().for_each(|byte| encoder.encode(id, byte, |byte| framed.push(byte)));
            framed
        }
    }
}

fn receive(
    mut line: impl Read,
    stream: Option<StreamId>,
    greeter: &Sender<Outgoing>,
    events: &Sender<Event>,
) {
    let mut recent = [0; PLAIN_LOG.len()];
    let (mut decoder, mut buffer) = (Decoder::default(), [0; 4096]);
    while let Ok(len @ 1..) = line.read(&mut buffer) {
        let decoded = buffer[..len].iter().filter_map(|&byte| match stream {
            Some(_) => Some((stream, byte)),
            None => match decoder.decode(byte)? {
                Decoded::Data(id, byte) => Some((Some(id), byte)),
                Decoded::Unframed(byte) => Some((None, byte)),
                Decoded::Hello => None,
            },
        });
        for run in decoded.collect::<Vec<_>>().chunk_by(|a, b| a.0 == b.0) {
            let bytes: Vec<u8> = run.iter().map(|(_, byte)| *byte).collect();
            // A board that has restarted needs a new greeting, but a boot loader would stop at one.
            for &byte in bytes.iter().filter(|_| run[0].0.is_none()) {
                recent.rotate_left(1);
                recent[PLAIN_LOG.len() - 1] = byte;
                if recent == *PLAIN_LOG {
                    _ = greeter.send(Outgoing::Hello);
                }
            }
            _ = events.send(Event::Received(run[0].0, bytes));
        }
    }
    _ = events.send(Event::LineClosed);
}
