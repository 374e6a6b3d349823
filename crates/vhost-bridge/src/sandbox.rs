//! What a backend may touch. It is a user of its own, and sees its files through mounts that show
//! them as that user's, so nothing on the disk changes owner.

use std::cell::OnceCell;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, umount2};
use nix::unistd::Gid;
use service_manifest::ServedDevice;

use crate::{Settings, memory_quota, sys};

/// Above every backend's own.
const FIRST_DEVICE_GROUP: u32 = 1 << 30;

pub struct Sandbox {
    /// The backend's own.
    pub folder: PathBuf,
    user: Option<u32>,
    /// A user namespace whose root is `user`.
    namespace: OnceCell<File>,
    /// Its control group's list of processes, if its memory is limited.
    quota: Option<File>,
}

fn make_private(folder: &Path) -> std::io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o700))
}

impl Sandbox {
    pub fn new(device: &ServedDevice, settings: &Settings) -> Result<Self> {
        let (folder, user) = (settings.run_directory.join(&device.label), device.user);
        fs::create_dir_all(&folder)
            .and_then(|()| make_private(&folder))
            .and_then(|()| chown(&folder, user, user))
            .with_context(|| format!("cannot create {}", folder.display()))?;
        let quota = device.memory_sharers.map(|count| memory_quota::create(&device.label, count));
        let quota = quota.transpose().context("cannot limit its backend's memory")?;
        Ok(Self { folder, user, namespace: OnceCell::new(), quota })
    }

    fn namespace(&self, user: u32) -> Result<&File> {
        if let Some(namespace) = self.namespace.get() {
            return Ok(namespace);
        }
        let namespace = sys::new_user_namespace(user, ServedDevice::IDS)
            .context("cannot make a user namespace")?;
        Ok(self.namespace.get_or_init(|| namespace))
    }

    /// Returns the path at which the backend finds a file or folder that no other backend can reach.
    pub fn expose(&self, path: &Path, name: &str, read_only: bool) -> Result<PathBuf> {
        let (Some(user), Some(parent)) = (self.user, path.parent()) else { return Ok(path.into()) };
        make_private(parent)?;
        // Beside the backend's folder and not in it, where it could leave a link for us to follow.
        let mounts = self.folder.with_added_extension("files");
        let target = mounts.join(name);
        fs::create_dir_all(&mounts)?;
        chown(&mounts, None, Some(user))?;
        fs::set_permissions(&mounts, Permissions::from_mode(0o750))?;
        while umount2(&target, MntFlags::MNT_DETACH).is_ok() {}
        if path.is_dir() { fs::create_dir_all(&target) } else { File::create(&target).map(drop) }?;
        sys::mount_as(path, &target, self.namespace(user)?, read_only)
            .with_context(|| format!("cannot hand {} to the backend", path.display()))?;
        Ok(target)
    }

    /// Keeps `command` from what other backends need. It takes root, so it comes first.
    pub fn limit(&self, command: &mut Command) -> Result<()> {
        if self.user.is_some() {
            let quota = self.quota.as_ref().map(File::try_clone).transpose()?;
            sys::limit_resources(command, ServedDevice::OPEN_FILES.into(), quota);
        }
        Ok(())
    }

    /// Makes `command` run as the backend's user, without its device files.
    pub fn drop_privileges(&self, command: &mut Command) {
        self.user.into_iter().for_each(|user| sys::run_as(command, user, Vec::new(), None));
    }

    /// Makes `command` run as the backend's user. One that `keeps_owners` of files for its guest
    /// is root over its own range of users, and nobody outside it.
    pub fn confine(
        &self,
        command: &mut Command,
        device: &ServedDevice,
        keeps_owners: bool,
    ) -> Result<()> {
        let Some(user) = self.user else { return Ok(()) };
        let files = device.device_files.iter().flat_map(|pattern| matches(pattern));
        let groups =
            files.map(|file| share_device_file(&file).with_context(|| file.display().to_string()));
        let groups = groups.filter_map(Result::transpose).collect::<Result<_>>()?;
        let namespace = keeps_owners.then(|| anyhow::Ok(self.namespace(user)?.try_clone()?));
        sys::run_as(command, user, groups, namespace.transpose()?);
        Ok(())
    }
}

fn matches(pattern: &str) -> Vec<PathBuf> {
    let Some((prefix, (folder, _))) = pattern.strip_suffix('*').zip(pattern.rsplit_once('/'))
    else {
        return vec![pattern.into()];
    };
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path());
    files.filter(|path| path.to_string_lossy().starts_with(prefix)).collect()
}

/// Gives a device file a group of its own, as several backends may use it. Leaves other files alone.
fn share_device_file(path: &Path) -> std::io::Result<Option<Gid>> {
    let file = fs::metadata(path)?;
    if !file.file_type().is_char_device() && !file.file_type().is_block_device() {
        return Ok(None);
    }
    let group = FIRST_DEVICE_GROUP + u32::try_from(file.ino()).map_err(std::io::Error::other)?;
    chown(path, None, Some(group))?;
    fs::set_permissions(path, Permissions::from_mode(file.mode() | 0o060))?;
    Ok(Some(group.into()))
}
