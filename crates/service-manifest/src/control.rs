//! What `trestlectl` says to the bridge: one request in JSON for each connection, and a
//! `Result<DeviceStatus, String>` in return.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub const RUN_DIRECTORY: &str = "/run/trestle";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DeviceRequest {
    Status,
    Change(DiskChange),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DiskChange {
    /// Serves this file from now on, or with None the disk's own. The path is canonical.
    Attach(Option<PathBuf>),
    Grow(u64),
    /// Serves this sealed root, until the service VM restarts.
    Root(volumes::Name),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    /// Completed since the bridge started.
    pub requests: u64,
    pub is_failed: bool,
    pub image: Option<PathBuf>,
}

impl DeviceRequest {
    pub fn socket(run_directory: &Path, label: &str) -> PathBuf {
        run_directory.join(format!("{label}.control"))
    }
}

/// Where `trestlectl` keeps and finds the files that it is given.
pub const IMAGE_DIRECTORY: &str = "/data/images";
/// For a kernel that the user brings.
pub const DEFAULT_CMDLINE: &str = "console=ttyAMA0";
pub const CONTROL_MANIFEST: &str = "/etc/trestle/guests.json";

/// A guest that this service VM manages. The manifest is a list of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ManagedGuest {
    pub name: String,
    /// The type of each of its devices, and whether this service VM serves it.
    pub devices: Vec<(String, bool)>,
}

impl ManagedGuest {
    /// The label of the link to a guest's VMM.
    pub fn link(name: &str) -> String {
        format!("{name}.control")
    }
}
