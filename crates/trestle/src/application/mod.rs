//! Turning a guest's `container` or `root` into an ext4 image, with no root on this machine.
//!
//! No entry of an archive is ever unpacked under its own name here. The entries go into a tree in
//! memory, and their data into one file, so none can reach outside the image.

mod bundle;
mod container;
mod entries;
mod sealed;
#[cfg(test)]
mod tests;
mod tree;

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use container::Container;
pub use sealed::{Sealed, fingerprint};
use service_manifest::{CONTAINER_PROCESS, OWN_INIT};
use system_plan::System;
use system_plan::system::Application;
use tree::Tree;
use volumes::folder::{image_len, measure};

use crate::host::decompress;
use crate::host::files::Scratch;
use crate::status::Step;
use crate::storage::ext4::{FileKind, FileSystem, Inode, View};
use crate::storage::folder::{self, Owners};

/// As in Linux.
const MOST_LINKS_FOLLOWED: usize = 40;

/// What can be told without reading all of each archive.
pub fn check(system: &System) -> Result<(), system_plan::Error> {
    system.applications().try_for_each(|application| {
        let source = application.source.get_ref();
        let outcome = match application.container {
            None => source.metadata().map(drop).map_err(Into::into),
            Some(_) => tempfile::tempdir()
                .map_err(Into::into)
                .and_then(|work| open_container(application, work.path()).map(drop)),
        };
        outcome.map_err(|error| system.error_in(application, format_args!("{error:#}")))
    })
}

pub fn write_image(application: &Application, image: &Path, step: &mut Step) -> Result<()> {
    let (source, work) = (application.source.get_ref(), Scratch::beside(image)?);
    let mut tree = Tree::new(&work.path("data"))?;
    if application.container.is_some() {
        let container = open_container(application, work.folder())?;
        container.apply_layers(&mut tree, step)?;
        tree.add_file(CONTAINER_PROCESS.as_ref(), &serde_json::to_vec(&container.process)?)?;
        tree.write_image(image, step)?;
        let process =
            application.container.clone().unwrap_or_default().process.or(container.process);
        return check_architecture(&open_image(image)?, &process.command[0]);
    }
    if source.is_dir() {
        let len = image_len(measure(&source.canonicalize()?)?);
        folder::pack(source, image, len, Owners::Kept, step)?;
    } else {
        decompress::read(File::open(source)?, step, |archive, step| {
            let has_end = tree.apply(&mut BufReader::new(archive), false, step)?;
            ensure!(has_end, "it is cut short");
            Ok(())
        })?;
        tree.write_image(image, step)?;
    }
    check_init(&open_image(image)?)
}

fn open_image(image: &Path) -> Result<FileSystem> {
    FileSystem::open(View::of_file(File::open(image)?, 0)?)
}

fn open_container(application: &Application, work: &Path) -> Result<Container> {
    let container = Container::open(application.source.get_ref(), work)?;
    let has_own = application.container.as_ref().is_some_and(|it| !it.process.command.is_empty());
    ensure!(
        has_own || !container.process.command.is_empty(),
        "the image has no entry point; write `container = {{ archive = \"…\", command = \"…\" }}`"
    );
    Ok(container)
}

fn check_init(files: &FileSystem) -> Result<()> {
    if follow(files, OWN_INIT.as_ref())?.is_none_or(|it| it.kind != FileKind::File) {
        let has = |name: &str| files.find(name.as_ref()).is_ok_and(|found| found.is_some());
        ensure!(!has("manifest.json") && !has("index.json"), "it is for `container`, not `root`");
        ensure!(
            has("etc") || has("usr") || has("sbin"),
            "its top is not a root; use `tar -C FOLDER .`"
        );
        bail!("it has no {OWN_INIT}; with debootstrap, include systemd-sysv");
    }
    check_architecture(files, OWN_INIT)
}

/// A program that is not at `path` may yet come from `files`, or be on the PATH.
fn check_architecture(files: &FileSystem, path: &str) -> Result<()> {
    const AARCH64: u16 = 183;
    let Some(program) = follow(files, path.as_ref())?.filter(|it| it.kind == FileKind::File) else {
        return Ok(());
    };
    let mut start = Vec::new();
    files.content(&program)?.reader().take(20).read_to_end(&mut start)?;
    let [0x7f, b'E', b'L', b'F', .., low, high] = start[..] else { return Ok(()) };
    let architecture = match u16::from_le_bytes([low, high]) {
        AARCH64 => return Ok(()),
        3 | 62 => "x86",
        40 => "32-bit Arm",
        _ => "another processor",
    };
    bail!("its {path} is for {architecture}, and the board is arm64")
}

/// Finds a file as Linux would with this as its root.
fn follow(files: &FileSystem, path: &Path) -> Result<Option<Inode>> {
    let (mut left, mut reached) = (path.to_owned(), PathBuf::new());
    let mut links = 0;
    while links <= MOST_LINKS_FOLLOWED {
        let mut parts = left.components();
        let (next, mut rest) = (parts.next(), parts.as_path().to_owned());
        match next {
            None => return files.find(&reached),
            Some(Component::RootDir) => reached.clear(),
            Some(Component::ParentDir) => _ = reached.pop(),
            Some(part) => match files.find(&reached.join(part))? {
                None => break,
                Some(link) if link.kind == FileKind::Link => {
                    (rest, links) = (files.link_target(&link)?.join(rest), links + 1);
                }
                Some(_) => reached.push(part),
            },
        }
        left = rest;
    }
    Ok(None)
}
