//! A client of the QEMU Machine Protocol.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::host::process::hand_over;

/// Gives QEMU one more monitor, and returns the socket for [`Monitor::open`].
pub fn attach(qemu: &mut Command, id: &str) -> Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let descriptor = hand_over(qemu, theirs);
    qemu.args(["-chardev", &format!("socket,id={id},fd={descriptor}")]);
    qemu.args(["-mon", &format!("chardev={id},mode=control")]);
    Ok(ours)
}

/// Each method's error is an [`io::Error`] if QEMU has ended.
pub struct Monitor {
    socket: BufReader<UnixStream>,
    /// What came while a command was awaited.
    events: VecDeque<Value>,
}

impl Monitor {
    pub fn open(socket: UnixStream) -> Result<Self> {
        let mut monitor = Self { socket: BufReader::new(socket), events: VecDeque::new() };
        monitor.execute("qmp_capabilities", json!({})).map(|_| monitor)
    }

    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments });
        writeln!(self.socket.get_mut(), "{request}")?;
        loop {
            let message = self.read()?;
            ensure!(message.get("error").is_none(), "QEMU says {}", message["error"]["desc"]);
            match message.get("return") {
                Some(value) => return Ok(value.clone()),
                None => self.events.push_back(message),
            }
        }
    }

    /// Returns the data of the next event that has this name.
    pub fn await_event(&mut self, name: &str) -> Result<Value> {
        loop {
            let mut message = self.events.pop_front().map_or_else(|| self.read(), Ok)?;
            if message["event"] == name {
                return Ok(message["data"].take());
            }
        }
    }

    fn read(&mut self) -> Result<Value> {
        let line = (&mut self.socket).lines().next();
        Ok(serde_json::from_str(&line.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))??)?)
    }
}
