//! A folder's own file system: making it, mounting it and limiting it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{minor, statvfs, syncfs};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use volumes::{BLOCK, Declared, folder};

use crate::change::make_private_folder;
use crate::{Store, sys};

/// What a guest stores there means nothing to the service VM.
const MOUNT_FLAGS: MountFlags = MountFlags::NOATIME
    .union(MountFlags::NODEV)
    .union(MountFlags::NOSUID)
    .union(MountFlags::NOEXEC);

impl Store {
    pub(crate) fn mount_point(&self, file: &Path) -> PathBuf {
        self.run.join("folders").join(file.file_name().unwrap_or_default())
    }

    /// `file` must read as zeroes.
    pub(crate) fn format_folder(&self, file: &Path, journal_mib: u64) -> Result<()> {
        let mut mke2fs = Command::new("mke2fs");
        let output = mke2fs.args(folder::mke2fs_options(journal_mib)).arg(self.path(file)).output();
        let output = output.context("cannot run mke2fs")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        let root = self.mount_folder(file)?;
        fs::remove_dir(root.join("lost+found"))?;
        syncfs(File::open(root)?)?;
        self.unmount_folder(file)
    }

    /// The file system grows to fill the file.
    pub(crate) fn mount_folder(&self, file: &Path) -> Result<PathBuf> {
        let root = self.mount_point(file);
        make_private_folder(&root)?;
        if root.metadata()?.dev() == self.run.metadata()?.dev() {
            let image = File::options().read(true).write(true).open(self.path(file))?;
            let (device, _until_mounted) = sys::attach_loop(&image).context("no loop device")?;
            // Zeroing the inode tables later would punch holes in the file.
            let options = c"noinit_itable,errors=remount-ro";
            mount(device, &root, "ext4", MOUNT_FLAGS, options).context("cannot mount it")?;
        }
        let blocks = self.path(file).metadata()?.len() / BLOCK;
        sys::resize_ext4(&root, blocks).context("cannot grow its file system")?;
        Ok(root)
    }

    pub(crate) fn unmount_folder(&self, file: &Path) -> Result<()> {
        Ok(unmount(self.mount_point(file), UnmountFlags::empty())?)
    }

    /// Withholds the blocks beyond its `size`. ext4 gives those to no user, not even root.
    pub(crate) fn limit_folder(&self, file: &Path, declared: &Declared) -> Result<()> {
        let Some(size) = declared.size else { return Ok(()) };
        let root = self.mount_point(file);
        let (usage, device) = (statvfs(&root)?, minor(root.metadata()?.dev()));
        if (usage.f_blocks - usage.f_bfree) * BLOCK > size {
            crate::say(format_args!(
                "{}: it holds more than its `size`, so it is full",
                declared.name
            ));
        }
        let withheld = usage.f_blocks.saturating_sub(size.div_ceil(BLOCK));
        let setting = format!("/sys/fs/ext4/loop{device}/reserved_clusters");
        fs::write(setting, withheld.to_string()).context("cannot limit it")
    }
}
