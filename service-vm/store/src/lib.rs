//! Keeps the guests' volumes on a service VM's data disk.
//!
//! Every change has the same shape. New data goes to a file that the catalog does not name, and is
//! synced. Then the catalog is replaced, and only then is the old data deleted. So a failure or a
//! power cut leaves the change whole or not begun, and the next boot deletes what is left over.

mod attachment;
mod boot;
mod change;
mod convert;
mod folder;
mod prepare;
mod reserve;
mod room;
mod roots;
pub mod sys;
mod upload;
pub mod zeroing;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use service_manifest::{DATA_DIRECTORY, RUN_DIRECTORY};
pub use upload::{Nameless, Upload};
use volumes::{CATALOG_FILE, Catalog};

#[derive(Clone, Debug)]
pub struct Store {
    /// Where the data disk is mounted.
    root: PathBuf,
    /// For what lasts one boot: the lock, the folders' mounts, and which volumes are ready.
    run: PathBuf,
}

impl Default for Store {
    fn default() -> Self {
        Self::new(DATA_DIRECTORY.as_ref(), &Path::new(RUN_DIRECTORY).join("store"))
    }
}

impl Store {
    pub fn new(root: &Path, run: &Path) -> Self {
        Self { root: root.into(), run: run.into() }
    }

    /// Takes no lock, so one guest's long change holds up no other's backend.
    pub fn catalog(&self) -> Result<Catalog> {
        let json =
            fs::read(self.path(CATALOG_FILE)).context("cannot read the data disk's catalog")?;
        Catalog::parse(&json).context("cannot use the data disk")
    }

    /// From a path in the catalog.
    pub fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        self.root.join(file)
    }
}

/// On the console, in one write, so that no other thread's words land in the line.
pub fn say(message: impl std::fmt::Display) {
    _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
}
