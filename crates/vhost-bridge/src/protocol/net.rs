//! Network interfaces.

use std::fs::{self, File};
use std::os::fd::RawFd;

use anyhow::{Context, Result};
use sel4_virt_sys::{Memo, feature};
use service_manifest::{Mac, Net};
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_ECN, VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6, VIRTIO_NET_F_HOST_ECN, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MTU,
};

use super::{Geometry, Protocol, tap};
use crate::backend::{Backend, Config, VhostNet};
use crate::guard::Guard;
use crate::sys;

/// What the tap does, given the header.
const OFFLOADS: u64 = 1 << VIRTIO_NET_F_CSUM
    | 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_HOST_ECN
    | 1 << VIRTIO_NET_F_GUEST_CSUM
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6
    | 1 << VIRTIO_NET_F_GUEST_ECN;
/// Any other bit needs a control queue, a config field or a setting of the tap.
const ALLOWED: u64 = OFFLOADS
    | 1 << VIRTIO_NET_F_MRG_RXBUF
    | feature::INDIRECT_DESC
    | feature::EVENT_IDX
    | feature::VERSION_1;

const QUEUE_PAIRS_OFFSET: usize = 8;
const MTU_OFFSET: usize = 10;

pub struct Nic<'a> {
    net: &'a Net,
    label: &'a str,
    mac: [u8; 6],
    /// Its queues. Kept across backends, so that the Linux bridge never sees the port go.
    tap: Vec<File>,
    guard: Option<Guard<'a>>,
}

impl<'a> Nic<'a> {
    pub fn new(net: &'a Net, label: &'a str) -> Self {
        Self { net, label, mac: [0; 6], tap: Vec::new(), guard: None }
    }
}

impl Protocol for Nic<'_> {
    fn prepare(&mut self) -> Result<Vec<File>> {
        self.mac = address(&self.net.mac, self.label)?;
        if self.net.has_tap && self.tap.is_empty() {
            let tap = tap::create(self.net, self.mac);
            let tap = tap.with_context(|| format!("tap {}", self.net.tap))?;
            self.guard =
                Some(Guard::new(self.net, self.mac).context("cannot guard its addresses")?);
            self.tap = tap;
        }
        Ok(self.tap.iter().map(File::try_clone).collect::<Result<_, _>>()?)
    }

    fn features(&self, backend: u64) -> u64 {
        // A backend passes the header to its tap unread, so it need not claim these.
        let of_tap = if self.net.has_tap { OFFLOADS } else { 0 };
        let of_queues = if self.net.queue_pairs > 1 { VhostNet::SEVERAL_PAIRS } else { 0 };
        backend & (ALLOWED | of_queues) | of_tap | 1 << VIRTIO_NET_F_MAC | 1 << VIRTIO_NET_F_MTU
    }

    fn patch_config(&self, config: &mut Config, _: Geometry) {
        config[..self.mac.len()].copy_from_slice(&self.mac);
        config[QUEUE_PAIRS_OFFSET..][..2].copy_from_slice(&self.net.queue_pairs.to_le_bytes());
        config[MTU_OFFSET..][..2].copy_from_slice(&self.net.mtu.to_le_bytes());
    }

    fn accept(&self, features: u64, _: &mut dyn Backend) -> Result<()> {
        let Some(tap) = self.tap.first() else { return Ok(()) };
        sys::set_tap_offload(tap, tap_offloads(features)).context("cannot set the tap's offloads")
    }

    fn watched(&self) -> Vec<RawFd> {
        self.guard.iter().flat_map(Guard::watched).collect()
    }

    fn attend(&mut self, memo: &mut Memo) -> Result<Option<String>> {
        self.guard.as_mut().map_or(Ok(None), |guard| guard.attend(memo))
    }
}

/// What the tap may leave for the guest to finish. It refuses a flag without those it depends on.
fn tap_offloads(features: u64) -> u32 {
    let flag = |bit: u32, flag| if features & 1 << bit != 0 { flag } else { 0 };
    let segmentation = flag(VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4)
        | flag(VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6);
    let ecn = if segmentation == 0 { 0 } else { flag(VIRTIO_NET_F_GUEST_ECN, libc::TUN_F_TSO_ECN) };
    flag(VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM | segmentation | ecn)
}

fn address(mac: &Mac, label: &str) -> Result<[u8; 6]> {
    let identity = match mac {
        Mac::Fixed(address) => return Ok(*address),
        Mac::Derived { board_identity: None } => Vec::new(),
        Mac::Derived { board_identity: Some(path) } => fs::read(path)
            .with_context(|| format!("cannot derive a MAC address from {}", path.display()))?,
    };
    Ok(Mac::derive(label, &identity))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCALLY_ADMINISTERED: u8 = 2;

    fn derived(label: &str, identity: &str) -> [u8; 6] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, identity).unwrap();
        address(&Mac::Derived { board_identity: Some(file.path().into()) }, label).unwrap()
    }

    #[test]
    fn derived_addresses_are_local_unicast() {
        for index in 0..32 {
            assert_eq!(derived(&format!("guest.{index}"), "board")[0] & 3, LOCALLY_ADMINISTERED);
        }
    }

    #[test]
    fn a_derived_address_depends_only_on_label_and_board() {
        assert_eq!(derived("a", "one"), derived("a", "one"));
        assert_ne!(derived("a", "one"), derived("b", "one"));
        assert_ne!(derived("a", "one"), derived("a", "two"));
    }

    #[test]
    fn offloads_that_lack_a_prerequisite_stay_off() {
        assert_eq!(tap_offloads(1 << VIRTIO_NET_F_GUEST_TSO4), 0);
        let features = 1 << VIRTIO_NET_F_GUEST_CSUM | 1 << VIRTIO_NET_F_GUEST_ECN;
        assert_eq!(tap_offloads(features), libc::TUN_F_CSUM);
    }
}
