//! `trestlectl put`. Input that has been cut off ends just as whole input does, so this looks for
//! other signs.

use std::io::{self, Read, stdin, stdout};
use std::os::fd::AsFd;

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use sha2::{Digest, Sha256};
use store::Store;

/// The ssh server closes our input and our output together, when it loses its client.
const HANG_UP_MILLISECONDS: u16 = 250;

#[derive(clap::Args)]
pub struct Arguments {
    name: String,
    /// Keep the file only if it has this many bytes
    #[arg(long, value_name = "N")]
    bytes: Option<u64>,
    /// Keep the file only if it has this hash
    #[arg(long, value_name = "HEX")]
    sha256: Option<String>,
}

struct Input {
    len: u64,
    hash: Option<Sha256>,
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = stdin().read(buffer)?;
        self.hash.iter_mut().for_each(|hash| hash.update(&buffer[..len]));
        self.len += len as u64;
        Ok(len)
    }
}

impl Arguments {
    pub fn run(self, store: &Store) -> Result<()> {
        let mut input = Input { len: 0, hash: self.sha256.as_ref().map(|_| Sha256::new()) };
        let upload = store.receive(&self.name, &mut input)?;
        let Input { len, hash } = input;
        if let Some(bytes) = self.bytes {
            ensure!(len == bytes, "{len} bytes came, and not {bytes}, so nothing is kept");
        }
        if let Some((wanted, hash)) = self.sha256.zip(hash) {
            let hash = format!("{:x}", hash.finalize());
            let is_right = hash.eq_ignore_ascii_case(wanted.trim());
            ensure!(is_right, "what came has the hash {hash}, so nothing is kept");
        }
        ensure!(!has_caller_gone()?, "the connection has ended, so nothing is kept");
        upload.keep()
    }
}

fn has_caller_gone() -> Result<bool> {
    // Asked for nothing, `poll` reports only an error or a hang-up.
    Ok(poll(&mut [PollFd::new(stdout().as_fd(), PollFlags::empty())], HANG_UP_MILLISECONDS)? > 0)
}
