//! Network interfaces.

use std::fs::{self, File};
use std::os::fd::RawFd;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use backends::relay::Traffic;
use sel4_virt_sys::{Memo, feature};
use service_manifest::{Device, Mac, Net, NetBackend};
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_ECN, VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6, VIRTIO_NET_F_HOST_ECN, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF,
};

use super::{Kind, Recovery, tap};
use crate::backend::{Backend, Config, Daemon, Launch, Site, VhostNet};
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

const TRANSMIT_QUEUE: usize = 1;

pub struct Nic<'a> {
    net: &'a Net,
    mac: [u8; 6],
    /// Kept across backends, so that the Linux bridge never sees the port go.
    tap: Option<File>,
    guard: Option<Guard<'a>>,
}

impl<'a> Nic<'a> {
    pub fn new(net: &'a Net) -> Self {
        Self { net, mac: [0; 6], tap: None, guard: None }
    }
}

impl Kind for Nic<'_> {
    fn launch(&mut self, site: Site) -> Result<Box<dyn Backend>> {
        let Net { tap: name, mac, backend, .. } = self.net;
        self.mac = address(mac, &site.device.label)?;
        if self.tap.is_none() && *backend != NetBackend::Passt {
            let tap = tap::create(self.net, self.mac).with_context(|| format!("tap {name}"))?;
            self.guard =
                Some(Guard::new(self.net, self.mac).context("cannot guard its addresses")?);
            self.tap = Some(tap);
        }
        let (tap, socket) = (self.tap.as_ref().map(File::try_clone).transpose()?, site.socket());
        match (backend, tap) {
            (_, None) => {
                let mut command = Command::new("passt");
                // Or the gateway's address would lead to the service VM's loopback.
                command.args([
                    "--vhost-user",
                    "--foreground",
                    "--one-off",
                    "--quiet",
                    "--no-map-gw",
                ]);
                command.arg("--socket").arg(&socket);
                Daemon::launch(
                    Launch { command, input: Stdio::null(), socket, config_len: 0 },
                    site,
                )
            }
            (NetBackend::VhostNet, Some(tap)) => VhostNet::open(tap, site.memory),
            (_, Some(tap)) => {
                let mut command = Command::new(site.settings.program_directory.join("trestle-net"));
                command
                    .arg("--socket")
                    .arg(&socket)
                    .args(site.device.is_polled.then_some("--polled"));
                let launch = Launch { command, input: tap.into(), socket, config_len: 0 };
                Daemon::launch(launch, site)
            }
        }
    }

    fn features(&self, backend: u64) -> u64 {
        // vhost-net passes the header through unread, and so claims none of these.
        let implied = if self.net.backend == NetBackend::VhostNet { OFFLOADS } else { 0 };
        backend & ALLOWED | implied | 1 << VIRTIO_NET_F_MAC
    }

    fn patch_config(&self, config: &mut Config) {
        config[..self.mac.len()].copy_from_slice(&self.mac);
    }

    fn accept(&self, features: u64) -> Result<()> {
        let Some(tap) = &self.tap else { return Ok(()) };
        sys::set_tap_offload(tap, tap_offloads(features)).context("cannot set the tap's offloads")
    }

    fn recovery(&self, _device: &Device) -> Recovery {
        Recovery::InOrder
    }

    fn owes_answers(&self, queue: usize) -> bool {
        queue == TRANSMIT_QUEUE
    }

    fn traffic(&self, queue: usize, features: u64) -> Traffic {
        match queue {
            TRANSMIT_QUEUE => Traffic::SentPackets,
            _ if features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0 => Traffic::MergedPackets,
            _ => Traffic::ReceivedPackets,
        }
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
