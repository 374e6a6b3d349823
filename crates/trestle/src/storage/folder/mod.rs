//! A guest's shared folder: making its image from a host folder, and copying its files out again.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, ensure};

use super::ext4::{FileKind, FileSystem, Inode, View};
use crate::host::files::{Scratch, sync_folder_of};
use crate::host::process::{CommandOutcome, command};
use crate::status::Step;

pub fn pack(source: &Path, image: &Path, len: u64, step: &mut Step) -> Result<()> {
    File::create(image)?.set_len(len)?;
    let mut mke2fs = command("mke2fs");
    mke2fs.args(volumes::folder::mke2fs_options()).arg("-d").arg(source).arg(image).run_in(step)
}

pub fn export_image(image: &View, target: &Path, step: &mut Step) -> Result<()> {
    let files = FileSystem::open(image.clone())?;
    ensure!(!files.needs_recovery(), "it was not shut down cleanly");
    export_tree(&files, &files.root()?, target, step)
}

pub fn export_tree(files: &FileSystem, root: &Inode, target: &Path, step: &mut Step) -> Result<()> {
    export(target, |new| {
        let mut left = vec![(new.to_owned(), root.clone())];
        while let Some((path, inode)) = left.pop() {
            step.show(&path.to_string_lossy());
            match inode.kind {
                FileKind::Folder => {
                    fs::create_dir(&path)?;
                    left.extend(
                        files.entries(&inode)?.into_iter().map(|it| (path.join(it.0), it.1)),
                    );
                }
                FileKind::Link => std::os::unix::fs::symlink(files.link_target(&inode)?, path)?,
                _ => files.content(&inode)?.copy_to(&File::create_new(path)?)?,
            }
        }
        Ok(())
    })
}

pub fn export_archive(archive: &View, target: &Path, _: &mut Step) -> Result<()> {
    export(target, |new| Ok(tar::Archive::new(archive.reader()).unpack(new)?))
}

fn export(target: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let scratch = Scratch::beside(target)?;
    write(&scratch.path("new"))?;
    fs::rename(scratch.path("new"), target)?;
    sync_folder_of(target)
}
