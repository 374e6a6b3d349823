//! The format of the data disk. A *volume* is one file on it that holds a guest's disk or folder,
//! and the *catalog* says which volume has which name.
#![forbid(unsafe_code)]

mod catalog;
mod declared;
pub mod folder;
mod format;
pub mod format_1;
mod name;
pub mod qcow2;

pub use catalog::{Catalog, Error, Form, Id, Notice, Successor, Volume};
pub use declared::{Declared, Kind};
pub use format::Format;
pub use name::Name;

/// These are at the root of the data disk.
pub const CATALOG_FILE: &str = "catalog.json";
pub const VOLUME_FOLDER: &str = "volumes";
/// A link to each disk and folder in use, for the service VM's own programs.
pub const LINK_FOLDER: &str = "disks";
pub const UPLOAD_FOLDER: &str = "images";

/// What listings and refusals call the user of a sealed root.
pub const SEALED_ROOTS_USER: &str = "an installed version";

pub const SECTOR: u64 = 512;
/// Of the data disk's file system, and of each folder's.
pub const BLOCK: u64 = 4096;
