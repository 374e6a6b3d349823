//! Writing exported files into a host folder, without what would give a guest power over the host.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, lremovexattr, lsetxattr,
    mknodat, syncfs, utimensat,
};
use rustix::io::Errno;

use super::item::{Body, Item, shown};
use crate::storage::ext4::{Attribute, FileKind, Properties};

const SET_IDS: u16 = 0o6000;
const OWNER_ALL: u16 = 0o700;
const ACCESS_ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";

pub struct FolderWriter {
    root: PathBuf,
    /// They get their properties last, as filling one changes its time, and needs it writable.
    folders: Vec<(PathBuf, Properties, Vec<Attribute>)>,
    losses: BTreeSet<&'static str>,
}

impl FolderWriter {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), folders: Vec::new(), losses: BTreeSet::new() }
    }

    pub fn add(&mut self, item: &Item) -> Result<()> {
        let outcome = self.create(item);
        let cause = outcome.as_ref().err().and_then(|error| error.downcast_ref());
        match cause.and_then(Errno::from_io_error) {
            Some(Errno::NAMETOOLONG) => outcome.context("only a .tar can hold so long a path"),
            _ => outcome,
        }
    }

    /// Each call that makes a name fails if the name exists, and so none follows a link.
    fn create(&mut self, Item { path, kind, body, properties, attributes }: &Item) -> Result<()> {
        let (full, mut properties) = (self.root.join(path), *properties);
        if kind.is_device() {
            self.losses.insert("device nodes");
            return Ok(());
        }
        match body {
            Body::Folder => {
                fs::create_dir(&full)?;
                if self.folders.is_empty() {
                    // Or all that is made in it would inherit from the folder around the target.
                    _ = [ACCESS_ACL, DEFAULT_ACL].map(|name| lremovexattr(&full, name));
                }
                self.folders.push((path.clone(), properties, attributes.clone()));
                return Ok(());
            }
            Body::HardLink(first) => return Ok(fs::hard_link(self.root.join(first), full)?),
            Body::File(content) => content.copy_to(&File::create_new(&full)?)?,
            Body::Link(target) => symlink(target, &full)?,
            Body::Special => mknodat(
                CWD,
                &full,
                FileType::from_raw_mode(*kind as u32),
                Mode::RUSR | Mode::WUSR,
                0,
            )?,
        }
        if properties.permissions & SET_IDS != 0 {
            self.losses.insert("setuid and setgid bits");
            properties.permissions &= !SET_IDS;
        }
        self.describe(&full, *kind, &properties, attributes)
    }

    fn describe(
        &mut self,
        path: &Path,
        kind: FileKind,
        properties: &Properties,
        attributes: &[Attribute],
    ) -> Result<()> {
        let owned = std::os::unix::fs::lchown(path, Some(properties.user), Some(properties.group));
        match owned.as_ref().err().and_then(Errno::from_io_error) {
            Some(Errno::PERM | Errno::INVAL) => {
                _ = self.losses.insert("owners (the files are yours)")
            }
            _ => owned?,
        }
        // In reverse, the ACL comes after `user.`, and so cannot forbid setting those.
        for Attribute { name, value } in attributes.iter().rev() {
            // These are capabilities, and labels that the host's security modules would believe.
            let is_safe = !name.starts_with(b"security.");
            if !is_safe || lsetxattr(path, &name[..], value, XattrFlags::empty()).is_err() {
                self.losses.insert("some extended attributes or ACLs");
            }
        }
        if kind != FileKind::Link {
            fs::set_permissions(path, mode(properties.permissions))?;
        }
        let modified = properties.modified;
        let time = Timespec { tv_sec: modified.seconds, tv_nsec: modified.nanoseconds.into() };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// `publish` moves the root into place. Returns a line about what was not kept.
    pub fn finish(mut self, publish: impl FnOnce() -> Result<()>) -> Result<Option<String>> {
        let folders = std::mem::take(&mut self.folders);
        let outcome = self.close(&folders, publish);
        if outcome.is_err() {
            // Or an ordinary user could not remove them.
            for (path, ..) in &folders {
                _ = fs::set_permissions(self.root.join(path), mode(OWNER_ALL));
            }
        }
        let losses = Vec::from_iter(self.losses).join(", ");
        let remark = format!("not kept: {losses}; to keep all, export to a name that ends in .tar");
        outcome.map(|()| (!losses.is_empty()).then_some(remark))
    }

    fn close(
        &mut self,
        folders: &[(PathBuf, Properties, Vec<Attribute>)],
        publish: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let root = File::open(&self.root)?;
        for (path, properties, attributes) in folders.iter().rev() {
            let described =
                self.describe(&self.root.join(path), FileKind::Folder, properties, attributes);
            described.with_context(|| format!("cannot export {}", shown(path)))?;
        }
        // An ordinary user can move only a folder that is writable.
        let permissions = folders[0].1.permissions;
        root.set_permissions(mode(permissions | OWNER_ALL))?;
        syncfs(&root)?;
        publish()?;
        root.set_permissions(mode(permissions))?;
        Ok(root.sync_all()?)
    }
}

fn mode(permissions: u16) -> Permissions {
    Permissions::from_mode(permissions.into())
}
