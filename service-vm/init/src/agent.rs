//! Runs the host tool's commands, over a serial port of its own so that their output is not mixed
//! with the kernel's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufReader, ErrorKind, PipeReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use console_wire::agent::{
    self, CHUNK_BYTES, MAIN_SESSION, Program, Reader, Reply, Request, Session,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::termios::{SetArg, cfmakeraw, tcdrain, tcgetattr, tcsetattr};
use nix::unistd::Pid;

use crate::{Vm, copy, own_init, sys};

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const NO_SHELL: &str =
    "this VM has no `sh`; run a program with `trestle exec VM /PATH ARGUMENT...`\n";
const TERMINATED: u8 = 128 + Signal::SIGTERM as u8;

/// One of a command's outputs, and the message that carries it.
type Output = (PipeReader, fn(Vec<u8>) -> Reply);

struct Running {
    group: Pid,
    ends_vm: bool,
    input: Option<Sender<Vec<u8>>>,
    outputs: [Arc<Output>; 2],
}

pub struct Agent {
    port: File,
    vm: &'static Vm,
    is_ready: AtomicBool,
    /// The lock also keeps messages whole and in order.
    running: Mutex<BTreeMap<Session, Running>>,
}

impl Agent {
    pub fn open(path: &str, vm: &'static Vm) -> Result<Arc<Self>> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(nix::libc::O_NOCTTY);
        let port = options.open(path).with_context(|| path.to_owned())?;
        if let Ok(mut settings) = tcgetattr(&port) {
            cfmakeraw(&mut settings);
            tcsetattr(&port, SetArg::TCSANOW, &settings)?;
        }
        Ok(Arc::new(Self { port, vm, is_ready: false.into(), running: Mutex::default() }))
    }

    pub fn greet(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Ordering::Relaxed);
        if !self.vm.children.is_closed() {
            self.send(MAIN_SESSION, &if is_ready { Reply::Ready } else { Reply::StartFailed });
        }
    }

    pub fn serve(self: Arc<Self>) {
        let (mut reader, mut connections) = (Reader::default(), BTreeMap::new());
        let bytes = BufReader::new(&self.port).bytes().map_while(Result::ok);
        for (session, request) in bytes.filter_map(|byte| reader.feed(byte)) {
            match request {
                _ if self.vm.children.is_closed() => return,
                Request::Hello => self.greet(self.is_ready.load(Ordering::Relaxed)),
                Request::Offer { host, port, token } => {
                    let connection =
                        TcpStream::connect_timeout(&(host, port).into(), CONNECT_LIMIT);
                    let connection =
                        connection.and_then(|mut it| it.write_all(&token).map(|()| it));
                    connections.extend(connection.map(|it| (session, OwnedFd::from(it))));
                }
                Request::Run(program) => {
                    if let Err(error) = self.run(session, &program, connections.remove(&session)) {
                        self.refuse(session, &program, &error);
                    }
                }
                Request::Input(bytes) => {
                    self.with(session, |it| _ = it.input.as_ref().map(|input| input.send(bytes)))
                }
                Request::EndOfInput => self.with(session, |it| it.input = None),
                Request::Cancel => self.with(session, |it| _ = killpg(it.group, Signal::SIGKILL)),
                Request::Resize { rows, columns } => _ = sys::resize_console(rows, columns),
                Request::PowerOff => _ = kill(Pid::this(), Signal::SIGUSR2),
            }
        }
    }

    /// With the status that a shell would give.
    fn refuse(&self, session: Session, program: &Program, error: &anyhow::Error) {
        let is_missing = error
            .downcast_ref()
            .is_some_and(|it: &std::io::Error| it.kind() == ErrorKind::NotFound);
        let message = match program {
            Program::Shell(_) if is_missing => NO_SHELL.into(),
            _ => format!("{error:#}\n"),
        };
        self.send(session, &Reply::Errors(message.into()));
        self.send(session, &Reply::Exited(if is_missing { NOT_FOUND } else { CANNOT_RUN }));
    }

    fn with(&self, session: Session, act: impl FnOnce(&mut Running)) {
        self.running.lock().unwrap().get_mut(&session).map(act);
    }

    pub fn going_down(&self) {
        self.finish(MAIN_SESSION, &Reply::GoingDown);
        _ = tcdrain(&self.port);
    }

    /// The root's own init is going down. A command that has not asked for that has failed.
    pub fn cut_short(&self) {
        let running = self.running.lock().unwrap();
        let sessions =
            Vec::from_iter(running.iter().filter(|(_, it)| !it.ends_vm).map(|(id, _)| *id));
        drop(running);
        sessions.into_iter().for_each(|session| self.finish(session, &Reply::Exited(TERMINATED)));
        self.going_down();
    }

    fn send(&self, session: Session, reply: &Reply) {
        let _order = self.running.lock().unwrap();
        self.write(session, reply);
    }

    fn write(&self, session: Session, reply: &Reply) {
        // If nobody is listening, there is nobody to tell.
        _ = (&self.port).write_all(&agent::encode(&(session, reply)));
    }

    fn command(&self, program: &Program) -> Result<Command> {
        fn words(all: &[Vec<u8>]) -> Vec<&OsStr> {
            all.iter().map(|word| OsStr::from_bytes(word)).collect()
        }
        let children = &self.vm.children;
        Ok(match program {
            Program::Shell(line) => {
                children.command(&["sh".as_ref(), "-c".as_ref(), OsStr::from_bytes(line)])
            }
            Program::Words(argv) => {
                ensure!(!argv.is_empty(), "the command is empty");
                children.command(&words(argv))
            }
            Program::Send(source) => copy::command(&[source], children),
            Program::Receive { source, target } => copy::command(&[source, target], children),
        })
    }

    fn run(
        self: &Arc<Self>,
        session: Session,
        program: &Program,
        connection: Option<OwnedFd>,
    ) -> Result<()> {
        let ((stdout, stdout_end), (stderr, stderr_end)) = (std::io::pipe()?, std::io::pipe()?);
        let mut command = self.command(program)?;
        command.current_dir("/root").process_group(0);
        command.stdin(Stdio::piped()).stdout(stdout_end).stderr(stderr_end);
        if let Some(connection) = &connection {
            command.stdin(connection.try_clone()?).stdout(connection.try_clone()?);
        }
        let (mut child, status) = self.vm.children.spawn(&mut command)?;
        self.send(session, &Reply::Started { is_connected: connection.is_some() });

        let outputs: [Output; 2] = [(stdout, Reply::Output), (stderr, Reply::Errors)];
        let (outputs, (input, chunks)) = (outputs.map(Arc::new), channel::<Vec<u8>>());
        let group = Pid::from_raw(child.id().cast_signed());
        let ends_vm = matches!(program, Program::Shell(script) if own_init::ends_vm(script));
        let running = Running { group, ends_vm, input: Some(input), outputs: outputs.clone() };
        self.running.lock().unwrap().insert(session, running);
        for output in outputs {
            let agent = self.clone();
            thread::spawn(move || agent.forward(session, &output));
        }
        if let Some(mut stdin) = child.stdin.take() {
            let agent = self.clone();
            thread::spawn(move || {
                let taken = chunks.iter().take_while(|chunk| stdin.write_all(chunk).is_ok());
                taken.for_each(|_| agent.send(session, &Reply::InputTaken));
            });
        }
        let agent = self.clone();
        thread::spawn(move || {
            status.recv().map(|status| agent.report_end(session, status, ends_vm))
        });
        Ok(())
    }

    fn report_end(&self, session: Session, status: u8, ends_vm: bool) {
        // The next command must wait for the VM to come back.
        let own_init = self.vm.own_init.as_ref().filter(|_| session == MAIN_SESSION);
        if let Some(own_init) = own_init {
            let may_be_ending = ends_vm && [0, TERMINATED].contains(&status);
            if own_init.is_stopping(may_be_ending, &self.vm.children) {
                return self.going_down();
            }
        }
        self.finish(session, &Reply::Exited(status));
    }

    /// Runs until every writer has closed the pipe. What a background process writes after its
    /// command has ended is dropped, so that it neither blocks nor joins another's output.
    fn forward(&self, session: Session, output: &Arc<Output>) {
        let mut waited = [PollFd::new(output.0.as_fd(), PollFlags::POLLIN)];
        while poll(&mut waited, PollTimeout::NONE).is_ok() {
            let running = self.running.lock().unwrap();
            let mut current = running.get(&session).into_iter().flat_map(|it| &it.outputs);
            let is_current = current.any(|current| Arc::ptr_eq(current, output));
            let is_closed =
                waited[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP));
            if self.drain(is_current.then_some(session), output) == 0 && is_closed {
                return;
            }
        }
    }

    /// Empties the pipe of what it holds now, for `session` if any, and returns how much that was.
    fn drain(&self, session: Option<Session>, (pipe, message): &Output) -> usize {
        let mut bytes = vec![0; sys::readable_bytes(pipe.as_fd())];
        if let (Ok(()), Some(session)) = ({ pipe }.read_exact(&mut bytes), session) {
            bytes.chunks(CHUNK_BYTES).for_each(|chunk| self.write(session, &message(chunk.into())));
        }
        bytes.len()
    }

    /// Sends the rest of the session's output, then `last`.
    fn finish(&self, session: Session, last: &Reply) {
        let mut running = self.running.lock().unwrap();
        let outputs = running.remove(&session).into_iter().flat_map(|it| it.outputs);
        outputs.for_each(|output| _ = self.drain(Some(session), &output));
        self.write(session, last);
    }
}
