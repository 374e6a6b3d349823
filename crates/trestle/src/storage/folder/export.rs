//! Copying a guest's folder out, to a folder or to a tar, whole or not at all.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::item::{self, Item, Visit};
use super::to_folder::FolderWriter;
use super::to_tar::TarWriter;
use crate::host::files::{Scratch, sync_folder_of};
use crate::host::process::command;
use crate::status::{Step, say};
use crate::storage::ext4::{FileSystem, Inode, View};

/// Of a folder that is a file system of its own. Recovery after a power cut is done on a copy.
pub fn export_image(image: &View, target: &Path, step: &mut Step) -> Result<()> {
    let (export, mut files) = (Export::to(target)?, FileSystem::open(image.clone())?);
    if files.needs_recovery() {
        step.show("replaying its journal");
        files = recovered(image, &export.scratch)?;
    }
    export.write(step, |visit| item::each_in_tree(&files, &files.root()?, visit))
}

pub fn export_tree(files: &FileSystem, root: &Inode, target: &Path, step: &mut Step) -> Result<()> {
    Export::to(target)?.write(step, |visit| item::each_in_tree(files, root, visit))
}

pub fn export_archive(archive: &View, target: &Path, step: &mut Step) -> Result<()> {
    Export::to(target)?.write(step, |visit| item::each_in_archive(archive, visit))
}

fn recovered(image: &View, scratch: &Scratch) -> Result<FileSystem> {
    const COPY: &str = "image";
    const REPAIRED: i32 = 1;
    image.copy_to(&File::create_new(scratch.path(COPY))?)?;
    let mut e2fsck = command("e2fsck");
    // As Linux would. A full check would add a `lost+found`.
    e2fsck.current_dir(scratch.folder()).args(["-p", "-E", "journal_only", COPY]);
    let output = e2fsck.output().context("cannot run e2fsck")?;
    let files = FileSystem::open(View::of_file(File::open(scratch.path(COPY))?, 0)?)?;
    ensure!(
        matches!(output.status.code(), Some(0 | REPAIRED)) && !files.needs_recovery(),
        "cannot replay the folder's journal: {}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim()
    );
    Ok(files)
}

struct Export {
    target: PathBuf,
    scratch: Scratch,
}

impl Export {
    fn to(target: &Path) -> Result<Self> {
        // With a `/` at its end, the scratch folder would be inside it.
        let target: PathBuf = target.components().collect();
        ensure!(target.symlink_metadata().is_err(), "{} exists already", target.display());
        let scratch = Scratch::beside(&target)?;
        // No other user may swap a folder in there for a link. FAT has neither modes nor links.
        match fs::set_permissions(scratch.folder(), Permissions::from_mode(0o700)) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::PERM) => {}
            outcome => outcome?,
        }
        Ok(Self { target, scratch })
    }

    fn write(self, step: &mut Step, each: impl FnOnce(Visit) -> Result<()>) -> Result<()> {
        let (new, mut count) = (self.scratch.path("new"), 0);
        let copy = |add: &mut dyn FnMut(&Item) -> Result<()>| {
            each(&mut |item| {
                count += 1;
                item::show_now_and_then(step, count, &item.path);
                add(&item).with_context(|| format!("cannot export {}", item::shown(&item.path)))
            })
        };
        let publish = || rename_to_new(&new, &self.target);
        let remark = if self.target.extension().is_some_and(|extension| extension == "tar") {
            let mut writer = TarWriter::create(&new)?;
            copy(&mut |item| writer.add(item))?;
            writer.finish(publish)?
        } else {
            let mut writer = FolderWriter::new(&new);
            copy(&mut |item| writer.add(item))?;
            writer.finish(publish)?
        };
        remark.into_iter().for_each(say);
        sync_folder_of(&self.target)
    }
}

fn rename_to_new(from: &Path, to: &Path) -> Result<()> {
    let renamed = match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS lacks the flag, so the name is claimed first.
        Err(Errno::INVAL) => {
            let claim =
                if from.is_dir() { fs::create_dir(to) } else { File::create_new(to).map(drop) };
            claim.and_then(|()| fs::rename(from, to))
        }
        outcome => outcome.map_err(Into::into),
    };
    renamed.with_context(|| format!("cannot make {}", to.display()))
}
