//! What differs between types of device.

mod block;
mod custom;
mod image;
mod net;
mod share;
mod tap;

use anyhow::Result;
use service_manifest::{Device, Kind as Manifest};

use crate::backend::{Backend, Config, Site};

/// The defaults suit a backend that needs no help, and of which nothing is known.
pub trait Kind {
    /// Readies what the backend serves from, and starts one.
    fn launch(&mut self, site: Site) -> Result<Box<dyn Backend>>;

    /// What to offer the driver, given what the backend has.
    fn features(&self, backend: u64) -> u64 {
        backend
    }

    fn patch_config(&self, _config: &mut Config) {}

    fn has_writable_config(&self) -> bool {
        true
    }

    /// Acts on the driver's features, before the backend hears of them.
    fn accept(&self, _features: u64) -> Result<()> {
        Ok(())
    }

    /// If so, the used index says exactly which requests are outstanding.
    fn completes_in_order(&self) -> bool {
        false
    }
}

pub fn of(device: &Device) -> Box<dyn Kind + '_> {
    match &device.kind {
        Manifest::Block(block) => Box::new(block.clone()),
        Manifest::Net(net) => Box::new(net::Nic::new(net)),
        Manifest::Custom(custom) => Box::new(custom.clone()),
    }
}
