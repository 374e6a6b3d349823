//! Runs the host tool's commands, over a serial port of its own so that their output is not mixed
//! with the kernel's.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufReader, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};
use console_wire::agent::{self, CHUNK_BYTES, Reader, Reply, Request};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{SetArg, cfmakeraw, tcdrain, tcgetattr, tcsetattr};
use nix::unistd::Pid;

use crate::children::{self, Children};

const CANNOT_RUN: u8 = 126;

/// One of a command's outputs, and the message that carries it.
type Output = (PipeReader, fn(Vec<u8>) -> Reply);

pub struct Agent {
    port: File,
    children: &'static Children,
    /// The running command's outputs. The lock also keeps messages whole and in order.
    outputs: Mutex<Vec<Arc<Output>>>,
}

impl Agent {
    pub fn open(path: &str, children: &'static Children) -> Result<Arc<Self>> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(nix::libc::O_NOCTTY);
        let port = options.open(path).with_context(|| path.to_owned())?;
        if let Ok(mut settings) = tcgetattr(&port) {
            cfmakeraw(&mut settings);
            tcsetattr(&port, SetArg::TCSANOW, &settings)?;
        }
        Ok(Arc::new(Self { port, children, outputs: Mutex::default() }))
    }

    pub fn serve(self: Arc<Self>, has_started: bool) {
        let greeting = if has_started { Reply::Ready } else { Reply::StartFailed };
        self.send(&greeting);
        let mut reader = Reader::default();
        let mut input: Option<Sender<Vec<u8>>> = None;
        for byte in BufReader::new(&self.port).bytes().map_while(Result::ok) {
            match reader.feed(byte) {
                _ if self.children.is_closed() => return,
                Some(Request::Hello) => self.send(&greeting),
                Some(Request::Run(script)) => match self.run(&script) {
                    Ok(sender) => input = Some(sender),
                    Err(error) => {
                        self.send(&Reply::Errors(format!("{error:#}\n").into()));
                        self.send(&Reply::Exited(CANNOT_RUN));
                    }
                },
                Some(Request::Input(bytes)) => _ = input.as_ref().map(|input| input.send(bytes)),
                Some(Request::EndOfInput) => input = None,
                Some(Request::PowerOff) => _ = kill(Pid::this(), Signal::SIGUSR2),
                None => {}
            }
        }
    }

    pub fn going_down(&self) {
        self.finish(&Reply::GoingDown);
        _ = tcdrain(&self.port);
    }

    fn send(&self, reply: &Reply) {
        let _order = self.outputs.lock().unwrap();
        self.write(reply);
    }

    fn write(&self, reply: &Reply) {
        // If nobody is listening, there is nobody to tell.
        _ = (&self.port).write_all(&agent::encode(reply));
    }

    /// Returns where to send the command's input.
    fn run(self: &Arc<Self>, script: &[u8]) -> Result<Sender<Vec<u8>>> {
        let ((stdout, stdout_end), (stderr, stderr_end)) = (std::io::pipe()?, std::io::pipe()?);
        let mut command =
            children::command(&["sh".as_ref(), "-c".as_ref(), OsStr::from_bytes(script)]);
        command.current_dir("/root").process_group(0);
        command.stdin(Stdio::piped()).stdout(stdout_end).stderr(stderr_end);
        let outputs: [Output; 2] = [(stdout, Reply::Output), (stderr, Reply::Errors)];
        let outputs = outputs.map(Arc::new);
        *self.outputs.lock().unwrap() = outputs.to_vec();
        let (mut child, status) = self.children.spawn(&mut command)?;

        for output in outputs {
            let agent = self.clone();
            thread::spawn(move || agent.forward(&output));
        }
        let (agent, mut stdin) = (self.clone(), child.stdin.take().context("no input pipe")?);
        let (input, chunks) = channel::<Vec<u8>>();
        thread::spawn(move || {
            let taken = chunks.iter().take_while(|chunk| stdin.write_all(chunk).is_ok());
            taken.for_each(|_| agent.send(&Reply::InputTaken));
        });
        let agent = self.clone();
        thread::spawn(move || status.recv().map(|status| agent.finish(&Reply::Exited(status))));
        Ok(input)
    }

    /// Runs until every writer has closed the pipe. What a background process writes after its
    /// command has ended is dropped, so that it neither blocks nor joins another's output.
    fn forward(&self, output: &Arc<Output>) {
        let mut waited = [PollFd::new(output.0.as_fd(), PollFlags::POLLIN)];
        while poll(&mut waited, PollTimeout::NONE).is_ok() {
            let outputs = self.outputs.lock().unwrap();
            let is_current = outputs.iter().any(|current| Arc::ptr_eq(current, output));
            let is_closed =
                waited[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP));
            if self.drain(output, is_current) == 0 && is_closed {
                return;
            }
        }
    }

    /// Empties the pipe of what it holds now, and returns how much that was.
    fn drain(&self, (pipe, message): &Output, is_wanted: bool) -> usize {
        let mut bytes = vec![0; crate::sys::readable_bytes(pipe.as_fd())];
        if { pipe }.read_exact(&mut bytes).is_ok() && is_wanted {
            bytes.chunks(CHUNK_BYTES).for_each(|chunk| self.write(&message(chunk.into())));
        }
        bytes.len()
    }

    /// Sends the rest of the running command's output, then `last`.
    fn finish(&self, last: &Reply) {
        let mut outputs = self.outputs.lock().unwrap();
        outputs.drain(..).for_each(|output| _ = self.drain(&output, true));
        self.write(last);
    }
}
