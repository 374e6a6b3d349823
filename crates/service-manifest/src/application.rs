//! The user's own software in a built-in VM.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Argv;

/// An application's root has this folder. The built-in root is mounted there, for init's own use.
pub const BUILT_IN_ROOT: &str = "/.trestle";
/// In a container's image: its [`Process`].
pub const CONTAINER_PROCESS: &str = "/.trestle/process.json";
/// What a root file system runs.
pub const OWN_INIT: &str = "/sbin/init";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Application {
    /// Of the disk that has its root.
    pub serial: String,
    /// With None, the root's own init runs. What this leaves open comes from the image.
    pub container: Option<Service>,
    /// With `[update]`, the build fills this in.
    pub verity: Option<Verity>,
}

/// All that dm-verity needs to check a root. Its hash tree follows its data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verity {
    pub data_bytes: u64,
    /// SHA-256, of the tree's top block.
    pub hash: String,
}

impl Verity {
    pub fn volume(&self) -> volumes::Name {
        volumes::Name::of_sealed_root(&self.hash)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Service {
    /// Labels its output.
    pub name: String,
    pub process: Process,
    /// How long it may take to become ready.
    pub ready_seconds: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub command: Argv,
    /// `USER` or `USER:GROUP`, each a name or a number.
    pub user: Option<String>,
    pub environment: BTreeMap<String, String>,
    pub folder: Option<String>,
    pub ready: Option<Readiness>,
    /// Such as `SIGQUIT`, in place of SIGTERM.
    pub stop_signal: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Readiness {
    /// Something accepts TCP connections there.
    Port(u16),
    /// It succeeds.
    Command(Argv),
}

impl Process {
    /// What this leaves open is taken from `defaults`.
    pub fn or(self, defaults: Self) -> Self {
        Self {
            command: if self.command.is_empty() { defaults.command } else { self.command },
            user: self.user.or(defaults.user),
            environment: defaults.environment.into_iter().chain(self.environment).collect(),
            folder: self.folder.or(defaults.folder),
            ready: self.ready.or(defaults.ready),
            stop_signal: self.stop_signal.or(defaults.stop_signal),
        }
    }
}
