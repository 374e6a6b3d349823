//! What differs between types of device.

mod attachment;
mod block;
mod custom;
mod image;
mod net;
mod share;
mod tap;

use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::{Result, bail};
use backends::relay::Traffic;
use sel4_virt_sys::Memo;
use service_manifest::{Device, DiskChange, Kind as Manifest, Limits};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_RNG, VIRTIO_ID_SCSI};

use crate::backend::{Backend, Config, Site, VhostVsock};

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

    fn recovery(&self, device: &Device) -> Recovery {
        match device.virtio_id {
            VIRTIO_ID_RNG => Recovery::InOrder,
            VIRTIO_ID_BLOCK | VIRTIO_ID_SCSI => Recovery::Relayed,
            _ => Recovery::Impossible,
        }
    }

    /// Whether a backend that leaves this queue's buffers unused has hung.
    fn owes_answers(&self, _queue: usize) -> bool {
        false
    }

    fn traffic(&self, _queue: usize, _features: u64) -> Traffic {
        Traffic::Other
    }

    /// Descriptors that become readable when [`attend`](Self::attend) has work.
    fn watched(&self) -> Vec<RawFd> {
        Vec::new()
    }

    /// Looks after what it has set up beside the backend. Returns anything to log.
    fn attend(&mut self, _memo: &mut Memo) -> Result<Option<String>> {
        Ok(None)
    }

    /// Returns once no I/O of a backend that has exited is left in the kernel.
    fn wait_until_idle(&self, _site: Site) {}

    /// The file that it serves now.
    fn image(&self, _site: Site) -> Option<PathBuf> {
        None
    }

    fn check_change(&self, _change: &DiskChange) -> Result<()> {
        bail!("it is not a block device")
    }

    /// Makes a change that has been checked, while there is no backend.
    fn change(&self, change: &DiskChange, _site: Site) -> Result<()> {
        self.check_change(change)
    }
}

/// How a new backend can take over a running device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recovery {
    /// The backend completes in order, so the used index says which requests are outstanding.
    InOrder,
    /// A relay makes that so.
    Relayed,
    /// The backend holds state that the rings do not, such as open files or connections.
    Impossible,
}

pub fn is_relayed(device: &Device) -> bool {
    of(device).recovery(device) == Recovery::Relayed || device.limits != Limits::default()
}

pub fn is_disk(device: &Device) -> bool {
    device.virtio_id == VIRTIO_ID_BLOCK
}

pub fn of(device: &Device) -> Box<dyn Kind + '_> {
    match &device.kind {
        Manifest::Block(block) => Box::new(block.clone()),
        Manifest::Net(net) => Box::new(net::Nic::new(net)),
        Manifest::Custom(custom) => Box::new(custom.clone()),
        &Manifest::KernelVsock { cid } => Box::new(KernelVsock { cid }),
    }
}

struct KernelVsock {
    cid: u32,
}

impl Kind for KernelVsock {
    fn launch(&mut self, site: Site) -> Result<Box<dyn Backend>> {
        VhostVsock::open(self.cid.into(), site.memory)
    }
}
