//! The kernel's network backend.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use vhost::VhostBackend;
use vhost::net::VhostNet as _;
use vhost::vhost_kern::net::Net;
use vm_memory::GuestMemoryMmap;

use super::{Backend, Config, Queue};
use crate::memory::Memory;

const QUEUES: usize = 2;

pub struct VhostNet {
    device: Net<Arc<GuestMemoryMmap>>,
    tap: File,
    features: u64,
}

impl VhostNet {
    pub fn open(tap: File, memory: &Memory) -> Result<Box<dyn Backend>> {
        let device = Net::new(memory.guest.clone()).context("cannot open /dev/vhost-net")?;
        device.set_owner().context("vhost-net refused SET_OWNER")?;
        let features = device.get_features().context("vhost-net refused GET_FEATURES")?;
        Ok(Box::new(Self { device, tap, features }))
    }
}

impl Backend for VhostNet {
    fn features(&self) -> u64 {
        self.features
    }

    fn read_config(&mut self) -> Result<Config> {
        Ok([0; _])
    }

    fn start(&mut self, features: u64, memory: &Memory) -> Result<()> {
        self.device.set_features(features).context("vhost-net refused SET_FEATURES")?;
        self.device.set_mem_table(&memory.regions).context("vhost-net refused SET_MEM_TABLE")?;
        Ok(())
    }

    fn start_ring(&mut self, queue: &Queue, _memory: &Memory) -> Result<()> {
        // For the kernel, the `vhost` crate translates guest addresses itself.
        queue
            .describe(&self.device, |address| address)
            .and_then(|()| Ok(self.device.set_backend(queue.index, Some(&self.tap))?))
            .with_context(|| format!("vhost-net failed to start queue {}", queue.index))
    }

    fn stop_ring(&mut self, index: usize) -> Result<()> {
        let stopped = self.device.set_backend(index, None);
        stopped.with_context(|| format!("vhost-net failed to stop queue {index}"))
    }
}

impl Drop for VhostNet {
    /// Closing is not enough: another thread's child holds the descriptor until it has exec'd.
    fn drop(&mut self) {
        for index in 0..QUEUES {
            let _ = self.stop_ring(index);
        }
    }
}
