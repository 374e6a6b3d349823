//! Messages between the host tool and the init of a built-in VM.

use alloc::vec::Vec;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The longest shell command. Linux takes no longer argument.
pub const MAX_COMMAND_BYTES: usize = 128 * 1024 - 1;
/// The most data in one input or output message.
pub const CHUNK_BYTES: usize = 2048;

/// Tells apart commands that run at the same time. Each message travels as a pair, after this.
pub type Session = u32;
/// Has the run's own commands, and all that concerns the VM as a whole.
pub const MAIN_SESSION: Session = 0;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Reply::Ready`] once the VM is up.
    Hello,
    /// The serial line is slow. The session's command is to have a TCP connection to this address
    /// for its input and output, if one can be made. The connection starts with `token`.
    Offer {
        host: [u8; 4],
        port: u16,
        token: [u8; 16],
    },
    Run(Program),
    /// Each is answered by [`Reply::InputTaken`], and a sender keeps only a few ahead of those.
    Input(Vec<u8>),
    EndOfInput,
    /// Kills the command, as nobody waits for it any more.
    Cancel,
    /// The size of the terminal that shows the console.
    Resize {
        rows: u16,
        columns: u16,
    },
    PowerOff,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    /// For `sh -c`.
    Shell(Vec<u8>),
    /// A program and its arguments.
    Words(Vec<Vec<u8>>),
    /// Writes this file or folder to its output, as the `file-copy` crate does.
    Send(Vec<u8>),
    /// Reads a copy of the file or folder that is called `source` from its input.
    Receive { source: Vec<u8>, target: Vec<u8> },
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Ready,
    /// The VM could not finish starting, and says why on its console. It still runs commands.
    StartFailed,
    /// A shutdown or reboot has begun; no more commands will run.
    GoingDown,
    /// The command has begun, with the connection that it was offered or without.
    Started {
        is_connected: bool,
    },
    InputTaken,
    Output(Vec<u8>),
    Errors(Vec<u8>),
    Exited(u8),
}

/// A zero on each side, so that a message cut short by a reboot does not spoil the next.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_allocvec_cobs(message).expect("messages are plain data");
    bytes.insert(0, 0);
    bytes
}

#[derive(Default)]
pub struct Reader(Vec<u8>);

impl Reader {
    /// Returns a message when `byte` completes one. Garbage is skipped.
    pub fn feed<T: DeserializeOwned>(&mut self, byte: u8) -> Option<T> {
        if byte != 0 {
            if self.0.len() < 2 * MAX_COMMAND_BYTES {
                self.0.push(byte);
            }
            return None;
        }
        let message = postcard::from_bytes_cobs(&mut self.0).ok();
        self.0.clear();
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_after_a_cut_one_is_read() {
        let cut = &encode(&Reply::Output([1; 40].into()))[..20];
        let bytes = [cut, &encode(&Reply::Exited(0))].concat();
        let mut reader = Reader::default();
        let read: Vec<Reply> = bytes.into_iter().filter_map(|byte| reader.feed(byte)).collect();
        assert_eq!(read, [Reply::Exited(0)]);
    }
}
