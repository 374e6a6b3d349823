//! The kernel's vsock backend, which joins the guest to the service VM's own `AF_VSOCK`.

use std::sync::Arc;

use anyhow::{Context, Result};
use vhost::VhostBackend;
use vhost::vhost_kern::vsock::Vsock;
use vhost::vsock::VhostVsock as _;
use vm_memory::GuestMemoryMmap;

use super::{Backend, Config, Queue};
use crate::memory::Memory;

pub struct VhostVsock {
    device: Vsock<Arc<GuestMemoryMmap>>,
    cid: u64,
    features: u64,
    /// The kernel runs the two data queues only together. It has no use for the event queue.
    is_described: [bool; 2],
}

impl VhostVsock {
    pub fn open(cid: u64, memory: &Memory) -> Result<Box<dyn Backend>> {
        let device = Vsock::new(memory.guest.clone()).context("cannot open /dev/vhost-vsock")?;
        device.set_owner().context("vhost-vsock refused SET_OWNER")?;
        device.set_guest_cid(cid).with_context(|| format!("cannot take the CID {cid}"))?;
        let features = device.get_features().context("vhost-vsock refused GET_FEATURES")?;
        Ok(Box::new(Self { device, cid, features, is_described: [false; 2] }))
    }
}

impl Backend for VhostVsock {
    fn features(&self) -> u64 {
        self.features
    }

    fn read_config(&mut self) -> Result<Config> {
        let mut config = [0; _];
        config[..8].copy_from_slice(&self.cid.to_le_bytes());
        Ok(config)
    }

    fn start(&mut self, features: u64, memory: &Memory) -> Result<()> {
        self.device.set_features(features).context("vhost-vsock refused SET_FEATURES")?;
        self.device.set_mem_table(&memory.regions).context("vhost-vsock refused SET_MEM_TABLE")?;
        Ok(())
    }

    fn start_ring(&mut self, queue: &Queue, _memory: &Memory) -> Result<()> {
        let Some(is_described) = self.is_described.get_mut(queue.index) else { return Ok(()) };
        queue.describe(&self.device, |address| address)?;
        *is_described = true;
        if self.is_described == [true; 2] {
            self.device.start().context("vhost-vsock failed to start")?;
        }
        Ok(())
    }

    fn stop_ring(&mut self, index: usize) -> Result<()> {
        let Some(is_described) = self.is_described.get_mut(index) else { return Ok(()) };
        *is_described = false;
        self.device.stop().context("vhost-vsock failed to stop")
    }
}

impl Drop for VhostVsock {
    /// As for vhost-net, closing is not enough.
    fn drop(&mut self) {
        let _ = self.device.stop();
    }
}
