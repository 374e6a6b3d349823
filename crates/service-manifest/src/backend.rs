//! What a device type's description says about its queues and its backend. The files in
//! `images/devices` hold these types, and the bridge obeys them.

use serde::{Deserialize, Serialize};

use crate::Argv;

/// What a driver puts on a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Carries {
    BlockRequests,
    ScsiCommands,
    SentPackets,
    ReceivedPackets,
    /// Any other requests that a healthy backend answers soon.
    Requests,
    /// Buffers that may wait for ever, for input or for room.
    Buffers,
}

impl Carries {
    /// Whether a backend that leaves this queue alone has hung.
    pub fn owes_answers(self) -> bool {
        !matches!(self, Self::ReceivedPackets | Self::Buffers)
    }

    /// Whether the relay knows how to fail these, for a device that has no backend.
    pub fn can_be_refused(self) -> bool {
        matches!(self, Self::BlockRequests | Self::ScsiCommands)
    }
}

/// How a new backend takes over a running device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Recovery {
    /// The backend completes in order, so the used index says which requests are outstanding.
    Resume,
    /// A relay makes that so.
    Relay,
    /// It cannot: the backend holds state that the rings do not, such as open files or a cache.
    None,
}

/// When a backend counts as hung. Both times double with each failure in a row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hang {
    /// How long it may complete nothing on a queue that is owed answers.
    pub request_seconds: u32,
    /// How long it may take to answer the bridge, which asks whenever the device is idle.
    pub ping_seconds: Option<u32>,
}

/// Text in here may hold [placeholders](crate::expand).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Launch {
    Daemon(Daemon),
    /// Its options depend on the state of the image, so the bridge works them out.
    QemuStorageDaemon,
    VhostNet,
    VhostVsock {
        cid: String,
    },
}

/// A program that speaks vhost-user. Its standard input is the device's tap or its image's lock.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Daemon {
    pub command: Argv,
    /// What the daemon adds to the socket's path, as some number their sockets.
    pub socket_suffix: String,
    /// How much config space to fetch from the daemon.
    pub config_size: u32,
    pub quirks: Quirks,
    /// It starts as root and is given its storage's own path. Before it reads anything from its
    /// guest, it has to shut itself into that storage and become `{user}`.
    pub confines_itself: bool,
}

/// What the bridge does for a daemon that counts on QEMU being its front end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quirks {
    pub config_writes: ConfigWrites,
    /// Offsets at which the driver is shown these 32 bits in place of the daemon's.
    pub config_words: Vec<(u8, u32)>,
    /// The framebuffer or file that a GPU daemon draws on.
    pub display: Option<String>,
    /// The queue whose calls are delayed.
    pub late_calls: Option<usize>,
}

/// How the driver's writes to config space reach the daemon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ConfigWrites {
    #[default]
    AsWritten,
    Ignore,
    /// With all earlier ones, as a write of the whole space.
    Whole,
}
