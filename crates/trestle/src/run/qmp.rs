//! A client of the QEMU Machine Protocol.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    pub fn open(socket: UnixStream) -> Result<Self> {
        let mut monitor = Self(BufReader::new(socket));
        monitor.execute("qmp_capabilities", json!({})).map(|_| monitor)
    }

    /// The error is an [`io::Error`] if QEMU has ended.
    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        writeln!(self.0.get_mut(), "{}", json!({ "execute": command, "arguments": arguments }))?;
        for line in (&mut self.0).lines() {
            let message: Value = serde_json::from_str(&line?)?;
            ensure!(message.get("error").is_none(), "QEMU says {}", message["error"]["desc"]);
            if let Some(value) = message.get("return") {
                return Ok(value.clone());
            }
        }
        Err(io::Error::from(io::ErrorKind::UnexpectedEof).into())
    }
}
