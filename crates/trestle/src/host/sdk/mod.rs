//! Finding a Microkit SDK.

mod kernel;
mod release;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use kernel::Kernel;
pub use release::Release;

use super::cache::Cache;
use super::process::command;

/// The default: the newest on which the system tests have passed.
pub const VERSION: &str = "2.4.0";
const FOLDER_PREFIX: &str = "microkit-sdk-";
pub const FOLDER: &str = "microkit-sdk-2.4.0";
const VERSION_FILE: &str = "VERSION";
const TOOL: &str = "bin/microkit";

#[derive(Clone, Copy, Debug)]
struct Version {
    name: &'static str,
    /// Its seL4 keeps guests from the debug and performance registers by itself.
    sets_traps: bool,
}

const ACCEPTED: [Version; 3] = [
    Version { name: "2.3.0", sets_traps: false },
    Version { name: "2.3.1", sets_traps: false },
    Version { name: "2.4.0", sets_traps: true },
];

#[derive(Clone, Debug)]
pub struct Sdk {
    folder: PathBuf,
    version: Version,
}

impl Sdk {
    /// The SDK that is on this machine already, if any.
    pub fn find(cache: &Cache) -> Option<Result<Self>> {
        let named = std::env::var_os("MICROKIT_SDK").filter(|folder| !folder.is_empty());
        let cached = || Some(cache.root().join(FOLDER)).filter(|folder| folder.exists());
        named.map(PathBuf::from).or_else(cached).map(Self::at)
    }

    pub fn get(cache: &Cache) -> Result<Self> {
        Self::find(cache).unwrap_or_else(|| Self::at(Release::for_this_machine().install(cache)?))
    }

    pub fn at(folder: PathBuf) -> Result<Self> {
        for file in [VERSION_FILE, TOOL] {
            let is_there = folder.join(file).is_file();
            ensure!(is_there, "{} is not a Microkit SDK: it has no {file}", folder.display());
        }
        let name = fs::read_to_string(folder.join(VERSION_FILE))?;
        let name = name.trim();
        let version = ACCEPTED.into_iter().find(|known| known.name == name).with_context(|| {
            let known = ACCEPTED.map(|known| known.name).join(", ");
            format!("{} is Microkit {name:?}, and Trestle takes only {known}", folder.display())
        })?;
        Ok(Self { folder: folder.canonicalize()?, version })
    }

    /// True for the name of any version's folder in the cache.
    pub fn is_folder_name(name: &std::ffi::OsStr) -> bool {
        name.as_encoded_bytes().starts_with(FOLDER_PREFIX.as_bytes())
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn version(&self) -> &str {
        self.version.name
    }

    pub fn tool(&self) -> std::process::Command {
        let mut tool = command(self.folder.join(TOOL));
        tool.env("MICROKIT_SDK", &self.folder);
        tool
    }
}
