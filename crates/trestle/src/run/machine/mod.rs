//! A running system: what state each VM is in, and running commands in them.

mod clients;
mod port;
mod process;
mod shutdown;

use std::collections::{BTreeMap, VecDeque};
use std::io::{Read, Write};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use console_wire::agent::{
    self, CHUNK_BYTES, MAIN_SESSION, MAX_COMMAND_BYTES, Program, Reply, Request, Session,
};
use console_wire::{Stream, StreamId, event};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};

use self::clients::{Client, ClientEvent};
use self::port::{Phase, Port, WINDOW_UNUSED};
use self::process::QemuProcess;
use super::Launch;
use super::console_shell::{self, ConsoleShell, Heard, NeedsPassword};
use super::line::{Line, Wiring};
use super::screen::Screen;

pub(super) enum Event {
    /// Bytes of a stream, or of the board's firmware.
    Received(Option<StreamId>, Vec<u8>),
    LineClosed,
    OutputLost,
    BoardRestarted,
    /// Empty at its end.
    Input(Vec<u8>),
    Signal(i32),
    Client(Session, ClientEvent),
}

/// Why a wait ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stopped {
    TimedOut,
    Signal(i32),
}

impl std::fmt::Display for Stopped {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(if *self == Self::TimedOut { "timed out" } else { "interrupted" })
    }
}

impl std::error::Error for Stopped {}

/// One of the serial line's ports.
#[derive(Clone, Debug, Default)]
pub struct Member {
    pub name: String,
    pub is_vm: bool,
    pub is_service: bool,
    pub has_agent: bool,
    pub is_managed: bool,
    /// It has a NIC on QEMU's network, where this machine is the gateway.
    pub reaches_host: bool,
}

/// What a command wrote, and how it ended.
#[derive(Debug, Default)]
pub struct Capture {
    pub status: u8,
    pub output: String,
    pub errors: String,
}

pub struct Machine {
    qemu: Option<QemuProcess>,
    line: Line,
    is_line_closed: bool,
    /// The board is shutting its VMs down, and will then reset.
    is_restarting: bool,
    events: Receiver<Event>,
    sender: Sender<Event>,
    ports: Vec<Port>,
    clients: BTreeMap<Session, Client>,
    /// The consoles have the size of the terminal on standard input.
    pub(super) follows_terminal: bool,
    pub(super) screen: Screen,
    pub(super) input: VecDeque<Vec<u8>>,
    /// When every wait gives up.
    pub deadline: Option<Instant>,
}

impl Machine {
    pub(super) fn start(launch: Launch, screen: Screen) -> Result<Self> {
        let qemu = QemuProcess::start(launch.qemu, launch.output, launch.disk)?;
        let mut machine = Self::connect(launch.wiring, launch.members, screen)?;
        machine.qemu = Some(qemu);
        for port in machine.ports.iter_mut().filter(|port| port.member.is_vm) {
            port.shell = (!port.member.has_agent).then(ConsoleShell::default);
        }
        Ok(machine)
    }

    /// Talks to a board that is running already.
    pub fn connect(wiring: Wiring, members: Vec<Member>, screen: Screen) -> Result<Self> {
        let (sender, events) = channel();
        Ok(Self {
            qemu: None,
            line: wiring.open(&sender)?,
            is_line_closed: false,
            is_restarting: false,
            events,
            sender,
            ports: members.into_iter().map(Port::new).collect(),
            clients: BTreeMap::new(),
            follows_terminal: false,
            screen,
            input: VecDeque::new(),
            deadline: None,
        })
    }

    pub fn qemu_id(&self) -> Option<u32> {
        self.qemu.as_ref().and_then(QemuProcess::id)
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.ports.iter().map(|port| &port.member)
    }

    /// From now on, these signals end a wait and not the process.
    pub fn catch_signals(&self) -> Result<()> {
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP, SIGWINCH])?;
        let sender = self.sender.clone();
        std::thread::spawn(move || {
            signals.forever().try_for_each(|signal| sender.send(Event::Signal(signal)))
        });
        Ok(())
    }

    /// Makes `source` the input of the next command, or of the attached console.
    pub fn take_input_from(&self, mut source: impl Read + Send + 'static) {
        let sender = self.sender.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; CHUNK_BYTES];
            loop {
                let len = source.read(&mut buffer).unwrap_or(0);
                if sender.send(Event::Input(buffer[..len].into())).is_err() || len == 0 {
                    return;
                }
            }
        });
    }

    fn index(&self, name: &str) -> Result<usize> {
        let index = self.members().position(|member| member.is_vm && member.name == name);
        index.with_context(|| format!("there is no VM named {name}"))
    }

    fn send(&self, index: usize, stream: Stream, bytes: Vec<u8>) {
        self.line.send(StreamId { port: index.to_le_bytes()[0], stream }, bytes);
    }

    fn request(&self, index: usize, request: &Request) {
        self.request_in(MAIN_SESSION, index, request);
    }

    fn request_in(&self, session: Session, index: usize, request: &Request) {
        self.send(index, Stream::Agent, agent::encode(&(session, request)));
    }

    fn resize_console(&self, index: usize) {
        let port = &self.ports[index];
        if self.follows_terminal
            && port.member.has_agent
            && port.phase == Phase::Up
            && let Ok(size) = rustix::termios::tcgetwinsize(std::io::stdin())
        {
            self.request(index, &Request::Resize { rows: size.ws_row, columns: size.ws_col });
        }
    }

    pub fn type_on_console(&self, vm: &str, bytes: &[u8]) -> Result<()> {
        self.index(vm).map(|index| self.send(index, Stream::Console, bytes.into()))
    }

    /// Whether every guest has powered off. With no guest, or one that a manager could start
    /// again, the service VMs have to be off too.
    pub fn has_ended(&self) -> bool {
        let vms = || self.ports.iter().filter(|port| port.member.is_vm);
        let only_guests_count =
            vms().any(|port| !port.member.is_service) && !vms().any(|port| port.member.is_managed);
        let is_done =
            |port: &Port| port.phase == Phase::Off || port.member.is_service && only_guests_count;
        !self.is_restarting && vms().all(is_done)
    }

    /// Fails if the VM will wait for ever for a device that it cannot use.
    pub(super) fn check_window(&self, vm: &str) -> Result<()> {
        match self.ports[self.index(vm)?].phase {
            phase @ Phase::Broken(how) if phase == WINDOW_UNUSED => bail!("{vm} {how}"),
            _ => Ok(()),
        }
    }

    /// Fails if a guest runs without a device that the system file gives it.
    pub fn check_devices(&self) -> Result<()> {
        for port in &self.ports {
            if let Some(device) = port.failed_device {
                bail!("the backend of {}.{device} has failed", port.member.name);
            }
        }
        Ok(())
    }

    /// Waits for one event, and acts on it.
    pub fn step(&mut self) -> Result<()> {
        self.step_within(Duration::MAX)
    }

    fn step_within(&mut self, patience: Duration) -> Result<()> {
        if self.is_line_closed {
            return Err(self.reason_for_stop());
        }
        let left = self
            .deadline
            .map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
        let event = self.events.recv_timeout(left.min(patience)).ok().filter(|_| !left.is_zero());
        if event.is_none() && patience < left {
            return Ok(());
        }
        match event.ok_or(Stopped::TimedOut)? {
            Event::Received(None, bytes) => self.screen.console("board", &bytes),
            Event::Received(Some(id), bytes) => self.receive(id, &bytes)?,
            Event::Input(bytes) => self.input.push_back(bytes),
            Event::Client(session, event) => self.hear_client(session, event),
            Event::Signal(SIGWINCH) => (0..self.ports.len()).for_each(|it| self.resize_console(it)),
            Event::Signal(signal) => return Err(Stopped::Signal(signal).into()),
            Event::OutputLost => bail!("the serial line was down for too long, and output is lost"),
            Event::BoardRestarted => {
                self.is_restarting = false;
                self.ports.iter_mut().for_each(Port::start_again);
            }
            Event::LineClosed => {
                self.ports.iter_mut().for_each(|port| port.phase = Phase::Off);
                self.is_line_closed = true;
                return Err(self.reason_for_stop());
            }
        }
        self.attend_clients();
        Ok(())
    }

    fn reason_for_stop(&mut self) -> Error {
        let Some(ending) = self.qemu.as_mut().map(QemuProcess::end) else {
            return anyhow!("the board has stopped");
        };
        match &ending.disk_fault {
            Some(fault) => fault.clone().into(),
            None => anyhow!("the board has stopped\n{}", ending.complaints),
        }
    }

    fn receive(&mut self, id: StreamId, bytes: &[u8]) -> Result<()> {
        let Some(port) = self.ports.get_mut(usize::from(id.port)) else { return Ok(()) };
        let name = port.member.name.clone();
        match id.stream {
            Stream::Console => match port.hear_console(bytes) {
                Some(Heard { text, to_type, .. }) => {
                    self.screen.console(&name, &text);
                    self.send(id.port.into(), Stream::Console, to_type.into());
                }
                None => self.screen.console(&name, bytes),
            },
            Stream::Agent => {
                for heard in Vec::from_iter(bytes.iter().filter_map(|&byte| port.hear_agent(byte)))
                {
                    match heard {
                        (MAIN_SESSION, _greeting) => self.resize_console(id.port.into()),
                        (session, reply) => self.answer_client(id.port.into(), session, reply),
                    }
                }
            }
            Stream::Log => {
                for event in
                    bytes.iter().filter_map(|&byte| port.hear_log(byte)).collect::<Vec<_>>()
                {
                    self.show(usize::from(id.port), &event)?;
                }
            }
        }
        Ok(())
    }

    fn show(&mut self, index: usize, event: &event::Event) -> Result<()> {
        self.is_restarting |= matches!(event, event::Event::BoardStopping { restarts: true, .. });
        let Member { name, is_vm, .. } = &self.ports[index].member;
        if !matches!(event, event::Event::Counters(_)) {
            self.screen.report(name, event);
        }
        ensure!(*is_vm || !matches!(event, event::Event::Panicked(_)), "{name} has failed");
        Ok(())
    }

    /// Asks each agent whether it is up, as it may have said so before we were listening.
    pub fn greet(&self) {
        (0..self.ports.len()).for_each(|index| self.request(index, &Request::Hello));
    }

    fn sit_out_restart(&mut self) -> Result<()> {
        while self.is_restarting {
            self.step()?;
        }
        Ok(())
    }

    pub fn wait_until_up(&mut self, vm: &str) -> Result<()> {
        let index = self.index(vm)?;
        let has_agent = self.ports[index].member.has_agent;
        ensure!(
            has_agent || self.ports[index].shell.is_some(),
            "{vm} has no agent to run commands"
        );
        loop {
            self.sit_out_restart()?;
            // A guest would wait minutes for the devices of a service VM that has failed.
            for (other, port) in self.ports.iter().enumerate() {
                if let (Some(how), true) =
                    (port.trouble(), other == index || port.member.is_service)
                {
                    bail!("{} {how}", port.member.name);
                }
            }
            match self.ports[index].phase {
                Phase::Up => return Ok(()),
                // A manager's start-up commands may yet start it.
                Phase::Off
                    if self
                        .ports
                        .iter()
                        .any(|port| port.member.is_service && port.phase == Phase::Starting) =>
                {
                    self.step()?
                }
                Phase::Off => bail!("{vm} is powered off"),
                _ if has_agent => self.step()?,
                _ => {
                    self.approach_shell(index);
                    self.step_within(console_shell::QUIET)?;
                }
            }
        }
    }

    /// Answers the prompt at which a guest without an agent is waiting, if it is.
    fn approach_shell(&mut self, index: usize) {
        let port = &mut self.ports[index];
        let is_waiting =
            port.phase == Phase::Starting && port.stirred.elapsed() >= console_shell::QUIET;
        let Some(shell) = port.shell.as_mut().filter(|_| is_waiting) else { return };
        port.stirred = Instant::now();
        match shell.answer_prompt() {
            Ok(keys) => self.send(index, Stream::Console, keys.into()),
            Err(NeedsPassword) => port.phase = Phase::Broken("asks for root's password"),
        }
    }

    /// Runs a shell command once the VM is up, and returns its status. One that shuts the VM down
    /// or reboots it has succeeded.
    pub fn exec(
        &mut self,
        (vm, script): (&str, &[u8]),
        has_input: bool,
        output: &mut dyn Write,
        errors: &mut dyn Write,
    ) -> Result<u8> {
        ensure!(
            script.len() <= MAX_COMMAND_BYTES,
            "a command is at most {MAX_COMMAND_BYTES} bytes"
        );
        self.wait_until_up(vm)?;
        let index = self.index(vm)?;
        self.ports[index].replies.clear();
        self.ports[index].failure = None;
        if let Some(shell) = &mut self.ports[index].shell {
            ensure!(!has_input, "{vm} has no agent, so a command there can have no input");
            let keys = shell.run(script);
            self.send(index, Stream::Console, keys.into());
        } else {
            self.request(index, &Request::Run(Program::Shell(script.into())));
            if !has_input {
                self.request(index, &Request::EndOfInput);
            }
        }
        let (mut may_send, mut has_begun) = (has_input, false);
        loop {
            has_begun |= self.ports[index].shell.as_ref().is_none_or(ConsoleShell::has_begun);
            while let Some(reply) = self.ports[index].replies.pop_front() {
                match reply {
                    Reply::Output(bytes) => {
                        output.write_all(&bytes).and_then(|()| output.flush())?
                    }
                    Reply::Errors(bytes) => errors.write_all(&bytes)?,
                    Reply::InputTaken => may_send = true,
                    Reply::Exited(status) => return Ok(status),
                    Reply::Ready
                    | Reply::StartFailed
                    | Reply::GoingDown
                    | Reply::Started { .. } => {}
                }
            }
            if let Some(how) = self.ports[index].failure {
                bail!("{vm} {how}");
            }
            match self.ports[index].phase {
                Phase::Up => {}
                Phase::Broken(how) => bail!("{vm} {how}"),
                // An earlier command's reboot has overtaken this one.
                _ if !has_begun => return self.exec((vm, script), has_input, output, errors),
                Phase::Starting | Phase::GoingDown | Phase::Off => return Ok(0),
            }
            if may_send && let Some(bytes) = self.input.pop_front() {
                may_send = false;
                self.request(
                    index,
                    &if bytes.is_empty() { Request::EndOfInput } else { Request::Input(bytes) },
                );
            }
            self.step()?;
        }
    }

    pub fn capture(&mut self, vm: &str, script: &str) -> Result<Capture> {
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        let status = self.exec((vm, script.as_bytes()), false, &mut output, &mut errors)?;
        let [output, errors] =
            [output, errors].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ok(Capture { status, output, errors })
    }

    /// The output of a command that must succeed.
    pub fn run(&mut self, vm: &str, script: &str) -> Result<String> {
        let context = || format!("{vm}: {script}");
        let Capture { status, output, errors } = self.capture(vm, script).with_context(context)?;
        ensure!(status == 0, "{}\nended with status {status}:\n{output}{errors}", context());
        Ok(output)
    }

    /// What the VM's VMM has counted since the board started.
    pub fn counters(&mut self, vm: &str) -> Result<Vec<(String, u64)>> {
        let index = self.index(vm)?;
        self.send(index, Stream::Log, vec![event::REQUEST_COUNTERS]);
        loop {
            if let Some(counts) = self.ports[index].counters.take() {
                return Ok(event::COUNTERS.map(String::from).into_iter().zip(counts).collect());
            }
            self.step()?;
        }
    }
}
