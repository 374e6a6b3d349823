use std::net::Ipv4Addr;
use std::num::NonZeroU64;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use sha2::{Digest, Sha256};

use crate::Custom;

pub const BRIDGE_MANIFEST: &str = "/etc/trestle/bridge.json";

/// One virtio device that a service VM serves. The bridge's manifest is a list of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    /// Names the link and its log lines, such as `guest.0`.
    pub label: String,
    pub virtio_id: u32,
    /// The guest-physical address of the window's first byte.
    pub window_base: u64,
    pub window_size: u64,
    /// The most entries in each queue.
    pub queue_sizes: Vec<u16>,
    /// The guest's VMM follows every call with a kick.
    pub is_polled: bool,
    /// The user and group that its backend runs as, if not the bridge's own.
    pub user: Option<u32>,
    /// Its first backend starts once this exists, or after a few seconds without it.
    pub awaited: Option<PathBuf>,
    /// What its backend may open under `/dev`. A `*` at the end stands for anything.
    pub device_files: Vec<String>,
    pub limits: Limits,
    pub kind: Kind,
}

impl Device {
    /// How many users and groups, from its `user` up, are a backend's own.
    pub const IDS: u32 = 1 << 16;
}

/// For each queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub bytes_per_second: Option<NonZeroU64>,
    pub requests_per_second: Option<NonZeroU64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Kind {
    Block(Block),
    Net(Net),
    Custom(Custom),
    KernelVsock { cid: u32 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    pub path: PathBuf,
    /// Never guessed from the contents, which the guest controls.
    pub format: ImageFormat,
    /// A missing image is created at this size, and a smaller one grown to it.
    pub size: Option<u64>,
    pub read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub image: Image,
    /// Caps each request, so that a full queue fits in the guest's bounce pool.
    pub request_limit: Option<RequestLimit>,
    pub backend: BlockBackend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ImageFormat {
    Raw,
    Qcow2,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RequestLimit {
    pub segments: u32,
    pub segment_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BlockBackend {
    TrestleBlock,
    QemuStorageDaemon,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Net {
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
    pub backend: NetBackend,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NetBackend {
    TrestleNet,
    VhostNet,
    /// It has no tap: it turns the guest's packets into the service VM's own sockets.
    Passt,
}
