//! A *system slot* is one of two places on a board's medium that hold a whole system: a [`Header`],
//! and then seL4's boot image. An update file has the same bytes, and then each of its roots.
//! A *bundle* is such a file with one guest's images in place of the boot image.
#![forbid(unsafe_code)]

mod header;
mod identity;
mod incoming;
pub mod keys;
mod medium;
pub mod verity;

pub use header::{Bundle, HEADER_BYTES, Header, KEY_NAME, Manifest, SCRIPT_NODE};
pub use identity::Identity;
pub use incoming::Incoming;
pub use medium::{CONFIRMED_MARK, FIRST_BYTE, MOST_IMAGE_BYTES, Medium, Slot, TRIAL_MARK};

pub const SECTOR: u64 = 512;
/// In the service VM that takes updates: an [`Updater`].
pub const UPDATER_MANIFEST: &str = "/etc/trestle/updater.json";

/// What the running system knows of itself.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Updater {
    pub device: String,
    pub target: Target,
    pub version: u64,
    /// In PEM.
    pub public_key: String,
}

/// What a system needs of the board, and of the parts of its medium that no update changes.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Target {
    pub board: String,
    /// Lines of the firmware's configuration.
    pub firmware: Vec<String>,
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", <sha2::Sha256 as sha2::Digest>::digest(bytes))
}
