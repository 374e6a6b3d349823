//! A vhost-user daemon, and our connection to it.

use std::fs;
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sel4_virt_sys::{CONFIG_BYTES, MAX_QUEUES};
use service_manifest::{self as manifest, ConfigWrites, Quirks};
use vhost::VhostBackend;
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag};
use vhost::vhost_user::{
    Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures,
};

use volumes::Kind;

use super::display::Display;
use super::late_call::LateCall;
use super::requests::Requests;
use super::{Backend, Config, Queue, Site, watchdog};
use crate::memory::Memory;
use crate::process::Process;
use crate::sys;

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
/// The manifest says how many queues there are. Daemons disagree on whether GET_QUEUE_NUM counts
/// queues or pairs, so MQ is taken but that is never asked.
const IMPLEMENTED: Protocol =
    Protocol::MQ.union(Protocol::REPLY_ACK).union(Protocol::BACKEND_REQ).union(Protocol::CONFIG);
const CONNECT_INTERVAL: Duration = Duration::from_millis(10);
/// A dying process closes its socket just before its exit status can be had.
const EXIT_LAG: Duration = Duration::from_millis(20);

pub struct Daemon {
    frontend: Frontend,
    socket: UnixStream,
    requests: Option<Requests>,
    process: Process,
    deadline: Duration,
    features: u64,
    protocol: Protocol,
    config_len: u32,
    quirks: Quirks,
    /// All that the driver has written to config space.
    written_config: Config,
    display: Option<Display>,
    late_call: Option<LateCall>,
}

impl Daemon {
    /// `command` stands in for the one in `described`.
    pub fn launch(
        mut command: Command,
        input: Stdio,
        described: manifest::Daemon,
        site: Site,
    ) -> Result<Box<dyn Backend>> {
        let manifest::Daemon {
            socket_suffix,
            config_size: config_len,
            quirks,
            confines_itself,
            ..
        } = described;
        let mut path = site.socket().into_os_string();
        path.push(socket_suffix);
        let path = PathBuf::from(path);
        let settings = site.settings;
        ensure!(
            config_len as usize <= CONFIG_BYTES,
            "config space is at most {CONFIG_BYTES} bytes"
        );
        site.sandbox.limit(&mut command)?;
        if !confines_itself {
            let kind = site.device.storage.as_ref().map(|storage| storage.volume.kind);
            site.sandbox.confine(&mut command, site.device, kind == Some(Kind::Folder))?;
        }
        // If a stale socket cannot be removed, the daemon says so when it binds.
        let _ = fs::remove_file(&path);
        let process = Process::spawn(command, input, settings)?;
        let socket = connect(&path, &process, settings.reply_deadline)?;
        let mut daemon = Self {
            frontend: Frontend::from_stream(socket.try_clone()?, MAX_QUEUES as u64),
            socket,
            requests: None,
            process,
            deadline: settings.reply_deadline,
            features: 0,
            protocol: Protocol::empty(),
            config_len,
            quirks,
            written_config: [0; CONFIG_BYTES],
            display: None,
            late_call: None,
        };
        daemon.shake_hands()?;
        if let Some(path) = &daemon.quirks.display {
            daemon.display = Some(Display::open(path.as_ref(), daemon.socket.try_clone()?)?);
        }
        Ok(Box::new(daemon))
    }

    fn shake_hands(&mut self) -> Result<()> {
        let connection = self.socket.try_clone()?;
        (self.features, self.protocol, self.requests) = self.ask("shake hands", |frontend| {
            frontend.set_owner().context("SET_OWNER")?;
            let features = frontend.get_features().context("GET_FEATURES")?;
            if features & PROTOCOL_FEATURES == 0 {
                return Ok((features, Protocol::empty(), None));
            }
            let protocol =
                frontend.get_protocol_features().context("GET_PROTOCOL_FEATURES")? & IMPLEMENTED;
            frontend.set_protocol_features(protocol).context("SET_PROTOCOL_FEATURES")?;
            let acks = protocol.contains(Protocol::REPLY_ACK);
            if acks {
                frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
            }
            let requests = protocol
                .contains(Protocol::BACKEND_REQ)
                .then(|| Requests::open(frontend, connection, acks));
            Ok((features, protocol, requests.transpose()?))
        })?;
        ensure!(
            self.config_len == 0 || self.protocol.contains(Protocol::CONFIG),
            "{} has no config space to fetch",
            self.process.name
        );
        Ok(())
    }

    fn ask<T>(&mut self, goal: &str, talk: impl FnOnce(&mut Frontend) -> Result<T>) -> Result<T> {
        watchdog::guard(&self.socket, self.deadline, || talk(&mut self.frontend))
            .with_context(|| format!("{} failed to {goal}", self.process.name))
    }

    /// Like `ask`, for messages that have no reply. Returns once the daemon has acted on them.
    fn tell(&mut self, goal: &str, talk: impl FnOnce(&mut Frontend) -> Result<()>) -> Result<()> {
        let acks = self.protocol.contains(Protocol::REPLY_ACK);
        self.ask(goal, |frontend| {
            talk(frontend)?;
            if !acks {
                frontend.get_features().context("GET_FEATURES")?;
            }
            Ok(())
        })
    }

    /// Without protocol features, rings are always enabled.
    fn can_enable(&self) -> bool {
        self.features & PROTOCOL_FEATURES != 0
    }
}

fn connect(path: &Path, process: &Process, deadline: Duration) -> Result<UnixStream> {
    let began = Instant::now();
    while began.elapsed() < deadline {
        match UnixStream::connect(path) {
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => {}
            result => return result.with_context(|| format!("cannot reach {}", path.display())),
        }
        process.expect_alive(CONNECT_INTERVAL)?;
    }
    bail!("{} did not listen at {} within {deadline:?}", process.name, path.display())
}

impl Backend for Daemon {
    fn features(&self) -> u64 {
        self.features
    }

    fn read_config(&mut self) -> Result<Config> {
        let mut config = [0; CONFIG_BYTES];
        let len = self.config_len;
        if len != 0 {
            let part = &mut config[..len as usize];
            // Always from the start, as some daemons ignore the offset.
            let (_, bytes) = self.ask("give its config", |frontend| {
                Ok(frontend.get_config(0, len, VhostUserConfigFlags::empty(), part)?)
            })?;
            part.copy_from_slice(&bytes);
        }
        for &(offset, value) in &self.quirks.config_words {
            config[offset.into()..][..4].copy_from_slice(&value.to_le_bytes());
        }
        Ok(config)
    }

    fn write_config(&mut self, offset: u32, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() || bytes.len() > self.config_len.saturating_sub(offset) as usize {
            return Ok(());
        }
        self.written_config[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        let whole = self.written_config;
        let (offset, bytes) = match self.quirks.config_writes {
            ConfigWrites::AsWritten => (offset, bytes),
            ConfigWrites::Whole => (0, &whole[..self.config_len as usize]),
            ConfigWrites::Ignore => return Ok(()),
        };
        self.tell("take a config write", |frontend| {
            Ok(frontend.set_config(offset, VhostUserConfigFlags::empty(), bytes)?)
        })
    }

    fn start(&mut self, features: u64, memory: &Memory) -> Result<()> {
        let features = features | self.features & PROTOCOL_FEATURES;
        self.tell("start", |frontend| {
            frontend.set_features(features).context("SET_FEATURES")?;
            frontend.set_mem_table(&memory.regions).map(drop).context("SET_MEM_TABLE")
        })
    }

    fn start_ring(&mut self, queue: &Queue, memory: &Memory) -> Result<()> {
        let can_enable = self.can_enable();
        let is_late = self.quirks.late_calls == Some(queue.index);
        let late_call = is_late.then(|| LateCall::new(queue.signal)).transpose()?;
        let signal = late_call.as_ref().map_or(queue.signal, |late| &late.signal);
        let queue = Queue { signal, ..*queue };
        self.tell(&format!("start queue {}", queue.index), |frontend| {
            queue.describe(frontend, |address| memory.user_address(address))?;
            if can_enable {
                frontend.set_vring_enable(queue.index, true).context("SET_VRING_ENABLE")?;
            }
            Ok(())
        })?;
        self.late_call = late_call.or(self.late_call.take());
        Ok(())
    }

    fn stop_ring(&mut self, index: usize) -> Result<()> {
        let can_enable = self.can_enable();
        self.ask(&format!("stop queue {index}"), |frontend| {
            if can_enable {
                frontend.set_vring_enable(index, false).context("SET_VRING_ENABLE")?;
            }
            frontend.get_vring_base(index).map(drop).context("GET_VRING_BASE")
        })
    }

    fn ping(&mut self, patience: Duration) -> Result<()> {
        watchdog::guard(&self.socket, patience, || Ok(self.frontend.get_features().map(drop)?))
            .with_context(|| format!("{} does not answer", self.process.name))
    }

    fn watched(&self) -> Vec<RawFd> {
        let requests = self.requests.as_ref().map(Requests::as_raw_fd);
        [self.socket.as_raw_fd(), self.process.as_raw_fd()].into_iter().chain(requests).collect()
    }

    fn poll(&mut self) -> Result<bool> {
        // A daemon never speaks first on this socket.
        let hung_up = sys::wait_readable(&[self.socket.as_raw_fd()], Some(Duration::ZERO))?;
        self.process.expect_alive(if hung_up { EXIT_LAG } else { Duration::ZERO })?;
        ensure!(!hung_up, "{} hung up or broke the protocol", self.process.name);
        Ok(self.requests.as_ref().is_some_and(Requests::take_config_change))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
