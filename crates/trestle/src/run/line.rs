//! The serial connections to a running system.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use anyhow::Result;
use console_wire::{Decoded, Decoder, Encoder, HELLO, StreamId};

use super::machine::Event;

/// Connections that QEMU has yet to be started on.
#[derive(Default)]
pub struct Wiring {
    /// Each carries one stream, or else all of them framed.
    ours: Vec<(Option<StreamId>, std::fs::File)>,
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

    /// A line that exists already and carries all streams.
    pub fn framed(line: impl Into<OwnedFd>) -> Self {
        Self { ours: vec![(None, line.into().into())], theirs: Vec::new() }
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
    let greet = || _ = greeter.send(Outgoing::Hello);
    if stream.is_none() {
        greet();
    }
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
            // A boot loader may have eaten the last greeting.
            if run[0].0.is_none() && bytes.contains(&b'\n') {
                greet();
            }
            _ = events.send(Event::Received(run[0].0, bytes));
        }
    }
    _ = events.send(Event::LineClosed);
}
