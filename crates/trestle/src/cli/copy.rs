use std::ffi::OsStr;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use console_wire::agent::Program;

use super::{StateArgument, SystemArgument};
use crate::run::control::{Remote, Route};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    system: SystemArgument,
    #[command(flatten)]
    state: StateArgument,
    /// A file or a folder: PATH, or VM:PATH
    source: PathBuf,
    /// Its new path, or a folder to put it in: PATH, or VM:PATH
    target: PathBuf,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let state_folder = &self.state.folder(&self.system);
        let remote = |vm| Remote { state_folder, vm };
        let (from, to) = (in_vm(&self.source), in_vm(&self.target));
        if from.is_none() && to.is_none() {
            bail!("write the source or the target as VM:PATH");
        }
        // Nothing is written until all has been read.
        let mut stream = tempfile::tempfile()?;
        match &from {
            Some((vm, path)) => {
                run(remote(vm), Program::Send(bytes(path)), io::empty(), &mut stream)?
            }
            None => file_copy::send(&self.source, &mut stream)?,
        }
        stream.rewind()?;
        let source = from.as_ref().map_or(&self.source, |(_, path)| path);
        match to {
            Some((vm, target)) => {
                let receive = Program::Receive { source: bytes(source), target: bytes(&target) };
                run(remote(vm), receive, stream, &mut io::sink())
            }
            None => file_copy::receive(stream, &file_copy::destination(source, &self.target)?),
        }
    }
}

/// As with scp, a `/` before the colon makes it a path here. One there is from root's home.
fn in_vm(place: &Path) -> Option<(&str, PathBuf)> {
    let mut parts = place.as_os_str().as_bytes().splitn(2, |byte| *byte == b':');
    let vm = str::from_utf8(parts.next()?).ok().filter(|vm| !vm.contains('/'))?;
    Some((vm, Path::new("/root").join(OsStr::from_bytes(parts.next()?))))
}

fn bytes(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}

fn run(
    remote: Remote,
    program: Program,
    input: impl Read + Send + 'static,
    output: &mut (dyn Write + Send),
) -> Result<()> {
    let mut errors = Vec::new();
    let status = remote.run((program, Route::Network), input, output, &mut errors)?;
    ensure!(
        status == 0,
        "{}: {}",
        remote.vm,
        String::from_utf8_lossy(&errors).replace(char::is_control, " ")
    );
    Ok(())
}
