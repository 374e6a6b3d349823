//! The *caretaker* is the service VM that controls the board. It keeps the logs and the time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use volumes::Name;

pub const CARETAKER_MANIFEST: &str = "/etc/trestle/caretaker.json";
/// Where a VM finds its part of the card's identity.
pub const IDENTITY_DIRECTORY: &str = "/etc/identity";
/// The file there that has the card's name.
pub const NAME_FILE: &str = "name";
/// The home of the account that `ssh_keys` lead to.
pub const ADMINISTRATOR_HOME: &str = "/etc/trestle/administrator";

/// By their paths in [`IDENTITY_DIRECTORY`].
pub type IdentityFiles = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caretaker {
    /// These three are addresses.
    pub post: u64,
    pub logbook: u64,
    pub notices: u64,
    /// The VMs' names, then the timer PD's, then the components'.
    pub ports: Vec<String>,
    /// For each VM, whether it reads its part of the identity.
    pub takes_identity: Vec<bool>,
    /// The caretaker's place among the VMs.
    pub own_index: usize,
    pub time_servers: Vec<String>,
    /// By guest, with `[update]`.
    pub roots: BTreeMap<String, RootDevice>,
    pub bundled: BTreeMap<String, BundledGuest>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RootDevice {
    pub label: String,
    /// What the device asks the store for, whichever version runs.
    pub volume: Name,
}

/// A guest that can be updated alone. The caretaker starts it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BundledGuest {
    /// A hash of what the system gives it. A bundle has to have the same.
    pub shape: String,
    pub starts_with_board: bool,
    /// False with a kernel of its own.
    pub says_when_ready: bool,
    pub trial_seconds: u64,
}
