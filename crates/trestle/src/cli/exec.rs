use std::ffi::OsString;
use std::io::ErrorKind::BrokenPipe;
use std::io::{self, stderr, stdin, stdout};
use std::os::unix::ffi::OsStringExt;

use anyhow::Result;
use console_wire::agent::Program;
use nix::sys::signal::Signal::SIGPIPE;

use super::{StateArgument, SystemArgument};
use crate::run::control::{Remote, Route};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    system: SystemArgument,
    #[command(flatten)]
    state: StateArgument,
    vm: String,
    /// A program and its arguments, or one line for the VM's shell
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let words: Vec<Vec<u8>> = self.command.into_iter().map(OsString::into_vec).collect();
        // A container need not have a shell.
        let is_path = |word: &[u8]| word.starts_with(b"/") && word.iter().all(is_plain);
        let program = match &words[..] {
            [line] if !is_path(line) => Program::Shell(line.clone()),
            _ => Program::Words(words),
        };
        let remote = Remote { state_folder: &self.state.folder(&self.system), vm: &self.vm };
        match remote.run((program, Route::SerialLine), stdin(), &mut stdout(), &mut stderr()) {
            // A reader that has seen enough, as `head` does.
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(BrokenPipe) => {
                Ok(128 + SIGPIPE as u8)
            }
            outcome => outcome,
        }
    }
}

fn is_plain(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"/._-".contains(byte)
}
