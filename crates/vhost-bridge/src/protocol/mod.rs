//! The little that the bridge knows of each part of the virtio specification.

mod block;
mod net;
mod tap;

use std::fs::File;
use std::os::fd::RawFd;

use anyhow::Result;
use sel4_virt_sys::Memo;
use service_manifest::{self as manifest, ServedDevice};

use crate::backend::{Backend, Config};

/// What a guest's requests have to fit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    pub page_bytes: u32,
    pub queue_entries: u16,
}

/// The defaults pass everything between the driver and the backend.
pub trait Protocol {
    /// Readies what outlasts each backend. Returns the queues of the tap that the next is to use.
    fn prepare(&mut self) -> Result<Vec<File>> {
        Ok(Vec::new())
    }

    /// What to offer the driver, given what the backend has.
    fn features(&self, backend: u64) -> u64 {
        backend
    }

    fn patch_config(&self, _config: &mut Config, _geometry: Geometry) {}

    fn has_writable_config(&self) -> bool {
        true
    }

    /// Acts on the driver's features, before the backend gets any queue.
    fn accept(&self, _features: u64, _backend: &mut dyn Backend) -> Result<()> {
        Ok(())
    }

    /// Descriptors that become readable when [`attend`](Self::attend) has work.
    fn watched(&self) -> Vec<RawFd> {
        Vec::new()
    }

    /// Looks after what it has set up beside the backend. Returns anything to log.
    fn attend(&mut self, _memo: &mut Memo) -> Result<Option<String>> {
        Ok(None)
    }
}

struct Plain;

impl Protocol for Plain {}

pub fn of(device: &ServedDevice) -> Box<dyn Protocol + '_> {
    match &device.protocol {
        manifest::Protocol::Plain => Box::new(Plain),
        &manifest::Protocol::Block { request_bytes } => Box::new(block::Block { request_bytes }),
        manifest::Protocol::Net(net) => Box::new(net::Nic::new(net, &device.label)),
    }
}
