//! The VM's end of `trestle cp`. It is this program again, as a root need not have any other.

use std::ffi::OsStr;
use std::io::{stdin, stdout};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use crate::children::Children;

const NAME: &str = "trestle-cp";

/// One path is a source to send. Two are the source's and the target's, to receive.
pub fn command(paths: &[&[u8]], children: &Children) -> Command {
    let mut command = children.command(&["/proc/self/exe"]);
    command.arg0(NAME).args(paths.iter().map(|path| OsStr::from_bytes(path)));
    command
}

/// Returns only if this process was not started by [`command`].
pub fn run_if_asked() {
    let outcome = match &Vec::from_iter(std::env::args_os().map(PathBuf::from))[..] {
        [name, source] if name == NAME => file_copy::send(source, stdout().lock()),
        [name, source, target] if name == NAME => file_copy::destination(source, target)
            .and_then(|target| file_copy::receive(stdin().lock(), &target)),
        _ => return,
    };
    std::process::exit(outcome.inspect_err(|error| eprint!("{error:#}")).is_err().into())
}
