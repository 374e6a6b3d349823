//! Borrowing the blocks that ext4 keeps for itself, up to 16 MiB. Trestle 0.1 let a guest fill the
//! disk, and such a disk has no other room for its catalog or for a conversion.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

/// Gives them back when it is dropped.
pub struct Loan {
    setting: PathBuf,
    clusters: String,
}

impl Loan {
    /// None if `root` is not on an ext4 that this process may tune.
    pub fn take(root: &Path) -> Option<Self> {
        let device = root.metadata().ok()?.dev();
        let device = fs::read_link(format!("/sys/dev/block/{}:{}", major(device), minor(device)));
        let folder = Path::new("/sys/fs/ext4").join(device.ok()?.file_name()?);
        let setting = folder.join("reserved_clusters");
        let clusters = fs::read_to_string(&setting).ok()?;
        fs::write(&setting, "0").ok().map(|()| Self { setting, clusters })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Err(error) = fs::write(&self.setting, &self.clusters) {
            crate::say(format_args!("cannot write {}: {error}", self.setting.display()));
        }
    }
}
