//! The files of a folder that is being exported, one after another.
//!
//! A guest chose their names. What is promised here keeps an export inside its target: the root
//! comes first, each other path is that of an earlier folder and one plain name, no path comes
//! twice, and a hard link is to an earlier path that is no folder.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use crate::status::Step;
use crate::storage::ext4::{Attribute, FileKind, FileSystem, Inode, Properties, Time, View};

pub struct Item {
    /// Empty for the root.
    pub path: PathBuf,
    pub kind: FileKind,
    pub body: Body,
    pub properties: Properties,
    pub attributes: Vec<Attribute>,
}

pub enum Body {
    Folder,
    File(View),
    Link(PathBuf),
    HardLink(PathBuf),
    /// A FIFO, a socket or a device.
    Special,
}

pub type Visit<'a> = &'a mut dyn FnMut(Item) -> Result<()>;

/// Showing a file takes longer than copying a small one.
pub fn show_now_and_then(step: &mut Step, count: u64, path: &Path) {
    if count.is_multiple_of(64) {
        step.show(&shown(path));
    }
}

/// A name can have a terminal's control codes in it.
pub fn shown(path: &Path) -> String {
    Path::new(".").join(path).to_string_lossy().escape_debug().to_string()
}

pub fn each_in_tree(files: &FileSystem, root: &Inode, visit: Visit) -> Result<()> {
    ensure!(root.kind == FileKind::Folder, "it is not a folder");
    let mut left = vec![(PathBuf::new(), root.number)];
    let (mut folders, mut first_names) = (HashSet::new(), HashMap::<u32, PathBuf>::new());
    while let Some((path, number)) = left.pop() {
        let mut read = || {
            let inode = files.inode(number)?;
            let body = match (first_names.get(&number), inode.kind) {
                (Some(first), _) => Body::HardLink(first.clone()),
                (_, FileKind::Folder) => {
                    ensure!(folders.insert(number), "this folder is in two places");
                    let names = files.names(&inode)?.into_iter().rev();
                    left.extend(names.map(|(name, number)| (path.join(name), number)));
                    Body::Folder
                }
                (_, FileKind::File) => Body::File(files.content(&inode)?),
                (_, FileKind::Link) => Body::Link(files.link_target(&inode)?),
                _ => Body::Special,
            };
            if inode.has_other_names() {
                first_names.entry(number).or_insert_with(|| path.clone());
            }
            let (properties, attributes) = (inode.properties()?, files.attributes(&inode)?);
            Ok(Item { path: path.clone(), kind: inode.kind, body, properties, attributes })
        };
        visit(read().with_context(|| format!("cannot read {}", shown(&path)))?)?;
    }
    Ok(())
}

/// Of a tar that Trestle 0.1 made: only files, folders and links, with no entry for the root.
pub fn each_in_archive(view: &View, visit: Visit) -> Result<()> {
    const LONGEST_PATH: u64 = 4096;
    let item = |path, (kind, body), properties| Item {
        path,
        kind,
        body,
        properties,
        attributes: Vec::new(),
    };
    let root = Properties { permissions: 0o755, ..Properties::default() };
    visit(item(PathBuf::new(), (FileKind::Folder, Body::Folder), root))?;
    let mut is_folder = HashMap::from([(PathBuf::new(), true)]);
    let (mut long_path, mut long_target) = (None, None);
    // The tar crate would read a long name of any length.
    for entry in tar::Archive::new(view.reader()).entries_with_seek()?.raw(true) {
        let mut entry = entry?;
        let header = entry.header().clone();
        let (kind, body) = match header.entry_type() {
            kind @ (EntryType::GNULongName | EntryType::GNULongLink) => {
                ensure!(entry.size() <= LONGEST_PATH, "a name in the archive is too long");
                let mut name = Vec::new();
                entry.read_to_end(&mut name)?;
                name.pop_if(|last| *last == 0);
                let long = if kind.is_gnu_longname() { &mut long_path } else { &mut long_target };
                *long = Some(PathBuf::from(OsString::from_vec(name)));
                continue;
            }
            EntryType::Directory => (FileKind::Folder, Body::Folder),
            EntryType::Regular => {
                (FileKind::File, Body::File(view.part(entry.raw_file_position(), entry.size())?))
            }
            EntryType::Symlink => {
                let target = long_target.take().or(header.link_name()?.map(Into::into));
                (FileKind::Link, Body::Link(target.context("a link in the archive has no target")?))
            }
            _ => bail!("the archive has a kind of entry that Trestle never wrote"),
        };
        let path: PathBuf =
            long_path.take().unwrap_or(header.path()?.into()).components().collect();
        let is_in_place = matches!(path.components().next_back(), Some(Component::Normal(_)))
            && path.parent().is_some_and(|parent| is_folder.get(parent) == Some(&true))
            && is_folder.insert(path.clone(), kind == FileKind::Folder).is_none();
        ensure!(is_in_place, "{} is out of place in the archive", shown(&path));
        let properties = Properties {
            permissions: (header.mode()? & 0o7777).try_into()?,
            user: header.uid()?.try_into()?,
            group: header.gid()?.try_into()?,
            modified: Time { seconds: header.mtime()?.try_into()?, nanoseconds: 0 },
            device: (0, 0),
        };
        visit(item(path, (kind, body), properties))?;
    }
    Ok(())
}
