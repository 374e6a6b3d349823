//! Noticing that this machine cannot read or write the board's disk, before the board does.
//!
//! The request that failed is never answered. So the board takes no lost write for a stored one,
//! and ending QEMU then leaves the disk as a power cut would.

use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use anyhow::{Context, Result};
use serde_json::json;

use super::nbd::{Connection, Request};
use super::qmp::{self, Monitor};
use crate::host::process::hand_over;

#[derive(Clone, Debug)]
pub struct DiskFault {
    file: PathBuf,
    cause: Cause,
}

#[derive(Clone, Debug)]
enum Cause {
    Full,
    Other { operation: String, reason: String },
}

impl fmt::Display for DiskFault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let remedy = match &self.cause {
            Cause::Full => {
                let folder = self.file.parent().unwrap_or(&self.file);
                write!(f, "this machine's disk that holds {} is full", folder.display())?;
                "make room"
            }
            Cause::Other { operation, reason } => {
                write!(f, "this machine cannot {operation} {}: {reason}", self.file.display())?;
                "put that right"
            }
        };
        write!(f, ". The board has stopped as in a power cut, and keeps what was flushed; ")?;
        write!(f, "{remedy}, and run again")
    }
}

impl std::error::Error for DiskFault {}

pub struct DiskWatch(Receiver<DiskFault>);

impl DiskWatch {
    /// For the disk of [`super::qemu::virt`], at whose first error QEMU pauses the board.
    pub fn on_virtio_disk(qemu: &mut Command, file: &Path) -> Result<Self> {
        let (socket, file) = (qmp::attach(qemu, "disk-watch")?, file.to_owned());
        let (sender, faults) = channel();
        thread::spawn(move || {
            // An error means that QEMU has ended.
            if let Ok(cause) = await_pause(socket) {
                _ = sender.send(DiskFault { file, cause });
            }
        });
        Ok(Self(faults))
    }

    /// Gives QEMU an SD card, and serves it from `file`. QEMU's own card would tell the board that
    /// a failed write had worked, and would go on to store the writes that depend on that one.
    pub fn on_new_card(qemu: &mut Command, file: &Path) -> Result<Self> {
        let card = File::options().read(true).write(true).open(file);
        let card = card.with_context(|| format!("cannot open {}", file.display()))?;
        let (len, file) = (card.metadata()?.len(), file.to_owned());
        let (ours, theirs) = UnixStream::pair()?;
        let server = format!("file.server.type=fd,file.server.str={}", hand_over(qemu, theirs));
        qemu.args(["-drive", &format!("if=sd,format=raw,file.driver=nbd,{server}")]);
        let (sender, faults) = channel();
        thread::spawn(move || -> io::Result<()> {
            let mut connection = Connection::open(ours, len)?;
            loop {
                let request = connection.request()?;
                match perform(&request, &card) {
                    Ok(data) => connection.answer(&data)?,
                    Err(error) => {
                        _ = sender.send(DiskFault { file, cause: Cause::of(&request, &error) });
                        connection.fall_silent();
                        return Ok(());
                    }
                }
            }
        });
        Ok(Self(faults))
    }

    /// None once QEMU has ended without a fault.
    pub(super) fn wait(self) -> Option<DiskFault> {
        self.0.recv().ok()
    }
}

fn await_pause(socket: UnixStream) -> Result<Cause> {
    let mut monitor = Monitor::open(socket)?;
    // QEMU sends no event for what happened before the monitor was open.
    let disks = monitor.execute("query-block", json!({}))?;
    for disk in disks.as_array().into_iter().flatten() {
        match disk["io-status"].as_str() {
            Some("nospace") => return Ok(Cause::Full),
            Some("failed") => return Ok(Cause::other("use", "QEMU reports an I/O error")),
            _ => {}
        }
    }
    let error = monitor.await_event("BLOCK_IO_ERROR")?;
    let text = |key| error[key].as_str().unwrap_or_default();
    Ok(match error["nospace"] == true {
        true => Cause::Full,
        false => Cause::other(text("operation"), text("reason")),
    })
}

fn perform(request: &Request, file: &File) -> io::Result<Vec<u8>> {
    let mut data = Vec::new();
    match request {
        Request::Read { offset, len } => {
            data = vec![0; *len];
            file.read_exact_at(&mut data, *offset)?;
        }
        Request::Change { change, is_durable } => {
            change.apply(file)?;
            if *is_durable {
                file.sync_data()?;
            }
        }
        Request::Flush => file.sync_data()?,
    }
    Ok(data)
}

impl Cause {
    fn other(operation: &str, reason: &str) -> Self {
        Self::Other { operation: operation.into(), reason: reason.into() }
    }

    fn of(request: &Request, error: &io::Error) -> Self {
        match (error.kind(), request) {
            (ErrorKind::StorageFull, _) => Self::Full,
            (_, Request::Read { .. }) => Self::other("read", &error.to_string()),
            _ => Self::other("write", &error.to_string()),
        }
    }
}
