//! What serves a device's rings: a vhost-user daemon, or the kernel.

mod daemon;
mod display;
mod late_call;
mod requests;
pub mod storage_daemon;
mod vhost_net;
mod vhost_vsock;
mod watchdog;

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use sel4_virt_sys::{CONFIG_BYTES, Memo, Ring};
use service_manifest::ServedDevice;
use vhost::{VhostBackend, VringConfigData};

pub use daemon::Daemon;
pub use vhost_net::VhostNet;
pub use vhost_vsock::VhostVsock;

use crate::memory::Memory;
use crate::sandbox::Sandbox;
use crate::signals::Signal;
use crate::{Port, Settings};

pub type Config = [u8; CONFIG_BYTES];

/// A backend that has shaken hands. Once it is dropped, it no longer touches the window.
pub trait Backend {
    fn features(&self) -> u64;

    fn read_config(&mut self) -> Result<Config>;

    /// Ignores a write that lies outside what the backend lets a driver change.
    fn write_config(&mut self, _offset: u32, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    fn start(&mut self, features: u64, memory: &Memory) -> Result<()>;

    fn start_ring(&mut self, queue: &Queue, memory: &Memory) -> Result<()>;

    fn stop_ring(&mut self, index: usize) -> Result<()>;

    /// Fails unless the backend shows that it is running. The kernel always is.
    fn ping(&mut self, _patience: Duration) -> Result<()> {
        Ok(())
    }

    /// Does what the bridge itself has to for a running device.
    fn attend(&mut self, _memo: &mut Memo) -> Result<()> {
        Ok(())
    }

    /// Descriptors that become readable when [`poll`](Self::poll) or [`attend`](Self::attend) has work.
    fn watched(&self) -> Vec<RawFd> {
        Vec::new()
    }

    /// Fails if the backend has gone. True if its config space has changed.
    fn poll(&mut self) -> Result<bool> {
        Ok(false)
    }
}

/// What a backend is started for.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub device: &'a ServedDevice,
    pub settings: &'a Settings,
    pub memory: &'a Memory,
    pub sandbox: &'a Sandbox,
    pub port: &'a dyn Port,
}

impl Site<'_> {
    /// A folder that is the backend's own.
    pub fn folder(&self) -> PathBuf {
        self.sandbox.folder.clone()
    }

    pub fn socket(&self) -> PathBuf {
        self.folder().join("vhost-user")
    }
}

/// A ring that has been checked.
pub struct Queue<'a> {
    pub index: usize,
    pub ring: Ring,
    pub size: u16,
    /// The first available entry to serve.
    pub base: u16,
    pub signal: &'a Signal,
}

impl Queue<'_> {
    /// Backends start a ring when they get its kick, so that comes last.
    fn describe(&self, backend: &impl VhostBackend, address: impl Fn(u64) -> u64) -> Result<()> {
        let addresses = VringConfigData {
            queue_max_size: self.size,
            queue_size: self.size,
            desc_table_addr: address(self.ring.descriptors),
            avail_ring_addr: address(self.ring.available),
            used_ring_addr: address(self.ring.used),
            ..VringConfigData::default()
        };
        backend.set_vring_num(self.index, self.size).context("SET_VRING_NUM")?;
        backend.set_vring_base(self.index, self.base).context("SET_VRING_BASE")?;
        backend.set_vring_addr(self.index, &addresses).context("SET_VRING_ADDR")?;
        backend.set_vring_call(self.index, &self.signal.call).context("SET_VRING_CALL")?;
        backend.set_vring_kick(self.index, &self.signal.kick).context("SET_VRING_KICK")
    }
}
