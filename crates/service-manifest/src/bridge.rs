use std::net::Ipv4Addr;
use std::num::NonZeroU64;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use sha2::{Digest, Sha256};
use volumes::Declared;

use crate::{Carries, Hang, Launch, Recovery, Values};

pub const BRIDGE_MANIFEST: &str = "/etc/trestle/bridge.json";
/// A list of the system file's [`Declared`] volumes, in the VM that has the data disk.
pub const VOLUME_MANIFEST: &str = "/etc/trestle/volumes.json";
/// Where that VM mounts the disk.
pub const DATA_DIRECTORY: &str = "/data";
pub const CGROUP_DIRECTORY: &str = "/sys/fs/cgroup";

/// One virtio device that a service VM serves. The bridge's manifest is a list of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServedDevice {
    /// Names the link and its log lines, such as `guest.0`.
    pub label: String,
    /// The guest-physical address of the window's first byte.
    pub window_base: u64,
    pub window_size: u64,
    pub queues: Vec<Queue>,
    pub protocol: Protocol,
    pub storage: Option<Storage>,
    pub limits: Limits,
    pub launch: Launch,
    /// For the placeholders in `launch`. The bridge adds `socket`, `run`, `user`, `image` and
    /// `folder`.
    pub values: Values,
    pub recovery: Recovery,
    pub hang: Hang,
    /// Feature bits of the backend's that the driver is not offered.
    pub hidden_features: u64,
    /// The user and group that its backend runs as, if not the bridge's own.
    pub user: Option<u32>,
    /// Set if its guest can make the service VM's kernel hold memory for the backend, as with open
    /// files. So many backends then divide one allowance.
    pub memory_sharers: Option<NonZeroU64>,
    /// Its first backend starts once this exists, or after a few seconds without it.
    pub awaited: Option<PathBuf>,
    /// What its backend may open under `/dev`. A `*` at the end stands for anything.
    pub device_files: Vec<String>,
}

impl ServedDevice {
    /// How many users and groups, from its `user` up, are a backend's own.
    pub const IDS: u32 = 1 << 16;
    /// How many descriptors each of a backend's processes may have.
    pub const OPEN_FILES: u32 = 20_000;

    pub fn is_relayed(&self) -> bool {
        self.recovery == Recovery::Relay || self.limits != Limits::default()
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Queue {
    pub carries: Carries,
    /// The most entries that the driver is offered.
    pub entries: u16,
    /// The same for a guest with pages of over 4 KiB, whose buffers take more of the window.
    pub entries_with_large_pages: u16,
}

/// What the bridge has to know of the device's part of the virtio specification.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Protocol {
    /// Nothing: features and config space pass between the driver and the backend.
    Plain,
    /// Requests are capped at this size, if any, so that a full queue fits the window.
    Block {
        request_bytes: Option<u32>,
    },
    Net(Net),
}

/// What the device keeps on the service VM's disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Storage {
    pub volume: Declared,
    pub read_only: bool,
    /// What the guest sees of a disk.
    pub sector_size: u64,
    /// A manager may replace or grow the disk.
    pub is_attachable: bool,
}

/// For each queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub bytes_per_second: Option<NonZeroU64>,
    pub requests_per_second: Option<NonZeroU64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Net {
    /// False if the backend turns the guest's packets into sockets of the service VM's own.
    pub has_tap: bool,
    /// The tap to create.
    pub tap: String,
    /// The Linux bridge that it joins.
    pub bridge: String,
    pub mac: Mac,
    /// The guest may send under other addresses than its own.
    pub allows_any_mac: bool,
    /// The guest may use any IP address, answer DHCP and announce routes.
    pub allows_any_ip: bool,
    /// Its own, beside any that it leases.
    pub address: Option<Ipv4Addr>,
    /// Those that the system file gives to other NICs on its network.
    pub others_addresses: Vec<Ipv4Addr>,
    pub mtu: u16,
    /// With more than one, a control queue follows them.
    pub queue_pairs: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Mac {
    Fixed([u8; 6]),
    /// A hash of the device's label and of this file, which tells one board from another.
    Derived {
        board_identity: Option<PathBuf>,
    },
}

impl Mac {
    /// Locally administered, and unicast.
    pub fn derive(label: &str, board_identity: &[u8]) -> [u8; 6] {
        let hash = Sha256::new()
            .chain_update(label)
            .chain_update([0])
            .chain_update(board_identity)
            .finalize();
        std::array::from_fn(|index| if index == 0 { hash[0] & !1 | 2 } else { hash[index] })
    }
}
