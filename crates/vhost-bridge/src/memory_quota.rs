//! A limit on the memory that the kernel holds for a backend. Linux ends the largest process when it
//! runs out, and that memory counts for no process, so without a limit an innocent one would go.

use std::fs::{self, File};
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use service_manifest::CGROUP_DIRECTORY;

/// A backend cannot work in less.
const LEAST_BYTES: u64 = 4 << 20;

/// Gives the device an equal part of the allowance, and returns the file that a process joins by.
pub fn create(label: &str, sharers: NonZeroU64) -> Result<File> {
    let (root, limit) = (Path::new(CGROUP_DIRECTORY), LEAST_BYTES.max(allowance()? / sharers));
    fs::write(root.join("cgroup.subtree_control"), "+memory")?;
    let group = root.join(label);
    fs::create_dir_all(&group)?;
    fs::write(group.join("memory.max"), limit.to_string())?;
    Ok(File::options().write(true).open(group.join("cgroup.procs"))?)
}

/// Two thirds of what was available before the first such backend started.
fn allowance() -> Result<u64> {
    static AVAILABLE_KIB: OnceLock<Option<u64>> = OnceLock::new();
    let read = || {
        let facts = fs::read_to_string("/proc/meminfo").ok()?;
        facts.split_once("MemAvailable:")?.1.split_whitespace().next()?.parse().ok()
    };
    let available = AVAILABLE_KIB.get_or_init(read).context("cannot read /proc/meminfo")?;
    Ok((available << 10) / 3 * 2)
}
