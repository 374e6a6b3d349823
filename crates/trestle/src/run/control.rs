//! The socket through which other commands reach the run that holds a state folder.
//!
//! A client sends a VM's name and then the agent's requests. The socket has no file, and each end
//! talks only to its own user.

use std::io::{BufReader, Bytes, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::channel;

use anyhow::{Context, Error, Result, ensure};
use console_wire::agent::{self, CHUNK_BYTES, MAX_COMMAND_BYTES, Program, Reply, Request};
use serde::de::DeserializeOwned;

/// An error ends the session.
pub(super) type Answer = Result<Reply, String>;

/// How many chunks of input may be on their way, so that the line is never idle.
const CHUNKS_AHEAD: usize = 8;

fn address(state_folder: &Path) -> std::io::Result<SocketAddr> {
    let folder = state_folder.metadata()?;
    let user = nix::unistd::geteuid();
    SocketAddr::from_abstract_name(format!("trestle/{user}/{}/{}", folder.dev(), folder.ino()))
}

fn is_own_users(stream: &UnixStream) -> bool {
    let peer = rustix::net::sockopt::socket_peercred(stream);
    peer.is_ok_and(|peer| peer.uid.as_raw() == nix::unistd::geteuid().as_raw())
}

pub struct Listener(UnixListener);

impl Listener {
    /// Clients wait from now on, while the system is built.
    pub fn bind(state_folder: &Path) -> Result<Self> {
        let listener = address(state_folder).and_then(|address| UnixListener::bind_addr(&address));
        listener.map(Self).context("cannot listen for `trestle exec`")
    }

    pub(super) fn own_users_connections(&self) -> impl Iterator<Item = UnixStream> {
        self.0.incoming().map_while(Result::ok).filter(is_own_users)
    }
}

pub(super) struct Messages<'a> {
    bytes: Bytes<BufReader<&'a UnixStream>>,
    reader: agent::Reader,
}

impl<'a> Messages<'a> {
    pub fn new(stream: &'a UnixStream) -> Self {
        Self { bytes: BufReader::new(stream).bytes(), reader: agent::Reader::default() }
    }

    /// None once the other end has gone.
    pub fn next<T: DeserializeOwned>(&mut self) -> Option<T> {
        self.bytes.by_ref().map_while(Result::ok).find_map(|byte| self.reader.feed(byte))
    }
}

/// A VM of a running system.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub state_folder: &'a Path,
    pub vm: &'a str,
}

impl Remote<'_> {
    /// Runs `program` once the VM is up, and returns its status.
    pub fn run(
        self,
        program: Program,
        mut input: impl Read + Send + 'static,
        output: &mut dyn Write,
        errors: &mut dyn Write,
    ) -> Result<u8> {
        let request = agent::encode(&Request::Run(program));
        ensure!(
            request.len() <= MAX_COMMAND_BYTES,
            "a command is at most {MAX_COMMAND_BYTES} bytes"
        );
        let stream =
            address(self.state_folder).and_then(|address| UnixStream::connect_addr(&address));
        let mut stream = stream.ok().filter(is_own_users).with_context(|| {
            format!(
                "no run holds {}; start one with `trestle run-qemu`",
                self.state_folder.display()
            )
        })?;
        stream.write_all(&[agent::encode(&self.vm), request].concat())?;

        let (mut requests, (allow_chunk, allowed)) = (stream.try_clone()?, channel());
        (0..CHUNKS_AHEAD).try_for_each(|_| allow_chunk.send(()))?;
        // Not waited for, as the command may end while the input has nothing to read.
        std::thread::spawn(move || {
            let mut chunk = [0; CHUNK_BYTES];
            while let Ok(Ok(len @ 1..)) = allowed.recv().map(|()| input.read(&mut chunk)) {
                requests.write_all(&agent::encode(&Request::Input(chunk[..len].into())))?;
            }
            requests.write_all(&agent::encode(&Request::EndOfInput))
        });
        let mut answers = Messages::new(&stream);
        loop {
            let answer: Answer = answers.next().context("the run has ended")?;
            match answer.map_err(Error::msg)? {
                Reply::Output(bytes) => output.write_all(&bytes).and_then(|()| output.flush())?,
                Reply::Errors(bytes) => errors.write_all(&bytes)?,
                Reply::InputTaken => _ = allow_chunk.send(()),
                Reply::Exited(status) => return Ok(status),
                Reply::Ready | Reply::StartFailed | Reply::GoingDown => {}
            }
        }
    }
}
