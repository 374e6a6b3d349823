//! From a layout to something that boots.

pub mod boot_files;
pub mod card;
pub mod crates;
pub mod debian;
mod excerpt;
pub mod forecast;
pub mod initramfs;
pub mod inputs;
mod installed;
pub mod installer;
pub mod linux;
pub mod loader;
pub mod lock;
pub mod programs;
mod sel4;
pub mod sources;
pub mod u_boot;
pub mod update;
mod vcpu_cores;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use inputs::Input;
use linux::Linux;
use programs::Programs;
pub use sel4::KERNEL_CONFIGS;
use system_plan::Software;
use tempfile::TempDir;

use crate::application::Sealed;
use crate::host::cache::{Cache, key};
use crate::host::tools;

/// The parts that every system is made from.
pub struct Builder {
    pub cache: Cache,
    pub linux: Linux,
    pub programs: Programs,
}

/// A build's folder, which goes when this does.
pub struct Output {
    folder: TempDir,
    pub inputs: BTreeSet<Input>,
    /// Files that have to be in RAM before seL4 starts, and their addresses.
    pub preloads: Vec<(PathBuf, u64)>,
    /// With `[update]`, the roots that the guests in it will check, by guest.
    pub roots: BTreeMap<String, Sealed>,
}

impl Output {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn versions_text(&self) -> String {
        "name\tversion\tlicences\tsource\n".to_owned() + &inputs::to_text(&self.inputs)
    }
}

impl Builder {
    pub fn new(cache: Cache) -> Result<Self> {
        tools::install(&cache, &[tools::BUILD_TOOLS])?;
        Ok(Self { programs: Programs::get(&cache)?, linux: Linux::get(&cache)?, cache })
    }

    /// The kernel that `software` runs on.
    pub fn linux_for(&self, software: &Software) -> Result<Linux> {
        Ok(Linux::for_software(&self.cache, software)?.0)
    }

    pub fn output(&self) -> Result<Output> {
        let version = key(env!("CARGO_PKG_VERSION"), sources::hash_inputs(sources::under("")));
        let trestle =
            Input::new(["trestle", &version, "GPL-2.0-only for its kernel module", "this tool"]);
        let inputs =
            inputs::recorded(self.programs.folder())?.into_iter().chain([trestle]).collect();
        let folder = tempfile::Builder::new().prefix("trestle-").tempdir()?;
        Ok(Output { folder, inputs, preloads: Vec::new(), roots: BTreeMap::new() })
    }
}
