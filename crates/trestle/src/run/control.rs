//! The socket through which other commands reach the run that holds a state folder.
//!
//! A client sends a VM's name and then the agent's requests. The socket has no file, and each end
//! talks only to its own user.

use std::io::{self, BufReader, Bytes, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use console_wire::agent::{self, CHUNK_BYTES, MAX_COMMAND_BYTES, Program, Reply, Request};
use serde::de::DeserializeOwned;

use super::qemu::USER_NETWORK;
use super::state::random;

/// An error ends the session.
pub(super) type Answer = Result<Reply, String>;

/// How many chunks of input may be on their way, so that the line is never idle.
const CHUNKS_AHEAD: usize = 2;
/// The last byte of this machine's address on QEMU's network.
const GATEWAY: u8 = 2;
const TOKEN_LIMIT: Duration = Duration::from_secs(10);

fn address(state_folder: &Path) -> io::Result<SocketAddr> {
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

/// How a command's input and output may travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    SerialLine,
    /// If the VM has one that leads here. The command must leave nothing running.
    Network,
}

impl Remote<'_> {
    /// Runs `program` once the VM is up, and returns its status.
    pub fn run(
        self,
        (program, route): (Program, Route),
        input: impl Read + Send + 'static,
        output: &mut (dyn Write + Send),
        errors: &mut dyn Write,
    ) -> Result<u8> {
        let request = agent::encode(&Request::Run(program));
        ensure!(
            request.len() <= MAX_COMMAND_BYTES,
            "a command is at most {MAX_COMMAND_BYTES} bytes"
        );
        let offer = (route == Route::Network).then(Offer::new).transpose()?;
        let offered = offer.as_ref().map(Offer::request).transpose()?.unwrap_or_default();
        let mut stream = self.connect()?;
        stream.write_all(&[agent::encode(&self.vm), offered, request].concat())?;

        let mut answers = Messages::new(&stream);
        match (answers.reply()?, offer) {
            (Reply::Started { is_connected: true }, Some(offer)) => {
                over_network(offer.accept()?, input, output, || {
                    answers.hear_out(&mut io::sink(), errors, || ())
                })
            }
            // It could not be started.
            (Reply::Errors(bytes), _) => {
                errors.write_all(&bytes)?;
                answers.hear_out(output, errors, || ())
            }
            _ => {
                let allow_chunk = send_input(input, stream.try_clone()?);
                answers.hear_out(output, errors, || _ = allow_chunk.send(()))
            }
        }
    }

    fn connect(self) -> Result<UnixStream> {
        let stream =
            address(self.state_folder).and_then(|address| UnixStream::connect_addr(&address));
        stream.ok().filter(is_own_users).with_context(|| {
            format!(
                "no run holds {}; start one with `trestle run-qemu`",
                self.state_folder.display()
            )
        })
    }
}

impl Messages<'_> {
    fn reply(&mut self) -> Result<Reply> {
        self.next::<Answer>().context("the run has ended")?.map_err(Error::msg)
    }

    /// Returns the command's status.
    fn hear_out(
        &mut self,
        output: &mut dyn Write,
        errors: &mut dyn Write,
        on_input_taken: impl Fn(),
    ) -> Result<u8> {
        loop {
            match self.reply()? {
                Reply::Output(bytes) => output.write_all(&bytes).and_then(|()| output.flush())?,
                Reply::Errors(bytes) => errors.write_all(&bytes)?,
                Reply::InputTaken => on_input_taken(),
                Reply::Exited(status) => return Ok(status),
                Reply::Ready | Reply::StartFailed | Reply::GoingDown | Reply::Started { .. } => {}
            }
        }
    }
}

/// Each message to the sender lets one more chunk go. The thread is not waited for, as the command
/// may end while the input has nothing to read.
fn send_input(mut input: impl Read + Send + 'static, mut requests: UnixStream) -> Sender<()> {
    let (allow_chunk, allowed) = channel();
    (0..CHUNKS_AHEAD).for_each(|_| _ = allow_chunk.send(()));
    thread::spawn(move || {
        let mut chunk = [0; CHUNK_BYTES];
        while let Ok(Ok(len @ 1..)) = allowed.recv().map(|()| input.read(&mut chunk)) {
            requests.write_all(&agent::encode(&Request::Input(chunk[..len].into())))?;
        }
        requests.write_all(&agent::encode(&Request::EndOfInput))
    });
    allow_chunk
}

fn over_network(
    connection: TcpStream,
    mut input: impl Read + Send,
    output: &mut (dyn Write + Send),
    await_status: impl FnOnce() -> Result<u8>,
) -> Result<u8> {
    let connection = &connection;
    thread::scope(|scope| {
        scope.spawn(move || {
            io::copy(&mut input, &mut { connection }).and(connection.shutdown(Shutdown::Write))
        });
        let receiver = scope.spawn(move || {
            // Or the command would wait for ever to write the rest.
            io::copy(&mut { connection }, output)
                .inspect_err(|_| _ = io::copy(&mut { connection }, &mut io::sink()))
        });
        let status = await_status();
        if !matches!(status, Ok(0)) {
            _ = connection.shutdown(Shutdown::Both);
            return status;
        }
        receiver.join().expect("it does not panic")?;
        status
    })
}

/// A port of this machine's, for one connection from the VM.
struct Offer {
    listener: TcpListener,
    token: [u8; 16],
}

impl Offer {
    fn new() -> Result<Self> {
        Ok(Self { listener: TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, token: random()? })
    }

    fn request(&self) -> Result<Vec<u8>> {
        let ([a, b, c], port) = (USER_NETWORK, self.listener.local_addr()?.port());
        Ok(agent::encode(&Request::Offer { host: [a, b, c, GATEWAY], port, token: self.token }))
    }

    /// Any user of this machine, and any other VM, can connect too.
    fn accept(self) -> Result<TcpStream> {
        self.listener.set_nonblocking(true)?;
        loop {
            let (mut connection, _) =
                self.listener.accept().context("the VM's connection has not arrived")?;
            let mut token = [0; 16];
            connection.set_read_timeout(Some(TOKEN_LIMIT))?;
            if connection.read_exact(&mut token).is_ok() && token == self.token {
                return Ok(connection.set_read_timeout(None).map(|()| connection)?);
            }
        }
    }
}
