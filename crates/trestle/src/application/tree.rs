//! A root file system in memory, which layers change as the OCI image specification says.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;
use volumes::BLOCK;

use super::MOST_LINKS_FOLLOWED;
use super::entries::{Entries, Entry};
use crate::status::Step;
use crate::storage::ext4::{self, Attribute, Content, FileKind, Filler, Properties, View};
use crate::storage::folder::{self, shown};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &str = ".wh..wh..opq";
const MOST_ENTRIES: usize = 2_000_000;
const LARGEST_FILE: u64 = 1 << 40;
const LONGEST_NAME: usize = 255;
const LONGEST_PATH: usize = 4095;
const ROOT: usize = 0;

struct Node {
    body: Body,
    properties: Properties,
    attributes: Vec<Attribute>,
}

enum Body {
    Folder(BTreeMap<OsString, Child>),
    /// Its part of the tree's file of data.
    File(Range<u64>),
    Link(PathBuf),
    Special(FileKind),
}

#[derive(Clone, Copy)]
struct Child {
    node: usize,
    /// The last that has had this name, or a path through it. A whiteout spares its own layer's.
    layer: usize,
}

pub struct Tree {
    /// Hard links share one.
    nodes: Vec<Node>,
    layer: usize,
    data: BufWriter<File>,
    data_len: u64,
}

impl Node {
    fn of_root(body: Body, permissions: u16) -> Self {
        Self {
            body,
            properties: Properties { permissions, ..Default::default() },
            attributes: vec![],
        }
    }

    fn kind(&self) -> FileKind {
        match self.body {
            Body::Folder(_) => FileKind::Folder,
            Body::File(_) => FileKind::File,
            Body::Link(_) => FileKind::Link,
            Body::Special(kind) => kind,
        }
    }
}

impl Tree {
    /// Keeps its files' data in `scratch`.
    pub fn new(scratch: &Path) -> Result<Self> {
        let data = File::options().read(true).write(true).create_new(true).open(scratch)?;
        let root = Node::of_root(Body::Folder(BTreeMap::new()), 0o755);
        Ok(Self {
            nodes: vec![root],
            layer: 0,
            data: BufWriter::with_capacity(1 << 20, data),
            data_len: 0,
        })
    }

    /// Returns whether the archive had its mark for the end. Only in a layer are there whiteouts.
    pub fn apply(
        &mut self,
        archive: &mut impl BufRead,
        is_layer: bool,
        step: &mut Step,
    ) -> Result<bool> {
        self.layer += 1;
        let (mut entries, mut count) = (Entries::new(archive), 0);
        while let Some(entry) = entries.next()? {
            count += 1;
            folder::show_now_and_then(step, count, &entry.path);
            let path = entry.path.clone();
            self.add(entry, entries.data(), is_layer).with_context(|| shown(&path))?;
        }
        // A file system's image starts with zeroes, as an empty archive does.
        ensure!(is_layer || count > 0, "it is empty, or is no tar archive");
        Ok(entries.has_end)
    }

    pub fn add_file(&mut self, path: &Path, contents: &[u8]) -> Result<()> {
        let len = contents.len() as u64;
        let body = Body::File(self.store(len, std::slice::from_ref(&(0..len)), &mut { contents })?);
        let (folder, name) = self.place_of(path)?;
        self.insert(folder, name.unwrap_or_default(), Node::of_root(body, 0o644)).map(drop)
    }

    fn add(&mut self, entry: Entry, data: &mut impl Read, is_layer: bool) -> Result<()> {
        let body = match entry.kind {
            EntryType::Regular => Body::File(self.store(entry.len, &entry.pieces, data)?),
            EntryType::Directory | EntryType::Link => Body::Folder(BTreeMap::new()),
            EntryType::Symlink => Body::Link(checked_target(&entry.target)?),
            EntryType::Char => Body::Special(FileKind::CharacterDevice),
            EntryType::Block => Body::Special(FileKind::BlockDevice),
            EntryType::Fifo => Body::Special(FileKind::Fifo),
            _ => bail!("it is a kind of entry that a root file system cannot have"),
        };
        let (folder, name) = self.place_of(&entry.path)?;
        let existing = name.map_or(Some(ROOT), |name| self.touch(folder, name));
        let name = name.unwrap_or_default();
        if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT).filter(|_| is_layer) {
            self.hide_lower(folder, (name != OPAQUE).then(|| OsStr::from_bytes(hidden)));
            return Ok(());
        }
        let node = Node { body, properties: entry.properties, attributes: entry.attributes };
        match existing.map(|number| &mut self.nodes[number]) {
            Some(old) if old.kind() == FileKind::Folder && entry.kind.is_dir() => {
                (old.properties, old.attributes) = (node.properties, node.attributes);
            }
            _ if name.is_empty() => bail!("the root must be a folder"),
            _ if entry.kind.is_hard_link() => {
                let child = Child { node: self.linked_node(&entry.target)?, layer: self.layer };
                self.children(folder).insert(name.into(), child);
            }
            _ => _ = self.insert(folder, name, node)?,
        }
        Ok(())
    }

    fn store(
        &mut self,
        len: u64,
        pieces: &[Range<u64>],
        data: &mut impl Read,
    ) -> Result<Range<u64>> {
        ensure!(len <= LARGEST_FILE, "it is larger than 1 TiB");
        let (start, mut position) = (self.data_len, 0);
        for piece in pieces.iter().cloned().chain(std::iter::once(len..len)) {
            if piece.start != position {
                self.data.seek(SeekFrom::Start(start + piece.start))?;
            }
            let wanted = piece.end - piece.start;
            ensure!(io::copy(&mut data.take(wanted), &mut self.data)? == wanted, "it is cut short");
            position = piece.end;
        }
        self.data_len += len;
        Ok(start..self.data_len)
    }

    fn children(&mut self, folder: usize) -> &mut BTreeMap<OsString, Child> {
        let Body::Folder(children) = &mut self.nodes[folder].body else {
            panic!("it is no folder")
        };
        children
    }

    fn touch(&mut self, folder: usize, name: &OsStr) -> Option<usize> {
        let layer = self.layer;
        let child = self.children(folder).get_mut(name)?;
        child.layer = layer;
        Some(child.node)
    }

    fn insert(&mut self, folder: usize, name: &OsStr, node: Node) -> Result<usize> {
        ensure!(self.nodes.len() < MOST_ENTRIES, "there are more than {MOST_ENTRIES} files");
        let is_name = name.len() <= LONGEST_NAME && !name.as_bytes().contains(&0);
        ensure!(is_name, "a name has a NUL, or more than {LONGEST_NAME} bytes");
        let child = Child { node: self.nodes.len(), layer: self.layer };
        self.nodes.push(node);
        self.children(folder).insert(name.into(), child);
        Ok(child.node)
    }

    /// Its folder, which is made if need be, and its name. The root has no name.
    fn place_of<'a>(&mut self, path: &'a Path) -> Result<(usize, Option<&'a OsStr>)> {
        ensure!(path.as_os_str().len() <= LONGEST_PATH, "its path is too long");
        let mut names = Vec::new();
        for part in path.components() {
            match part {
                Component::Normal(name) => names.push(name),
                Component::ParentDir => _ = names.pop().context("it leads outside the image")?,
                _ => {}
            }
        }
        let name = names.pop();
        Ok((self.folder_at(PathBuf::from_iter(names))?, name))
    }

    /// Follows links as Linux would with this tree as its root.
    fn folder_at(&mut self, path: PathBuf) -> Result<usize> {
        let backwards = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
        let (mut left, mut folders, mut links) = (backwards(&path), vec![ROOT], 0);
        while let Some(name) = left.pop() {
            let folder = folders[folders.len() - 1];
            let found = match name.as_bytes() {
                b"." => continue,
                up @ (b"/" | b"..") => {
                    folders.truncate(if up == b"/" { 1 } else { 1.max(folders.len() - 1) });
                    continue;
                }
                _ => self.touch(folder, &name),
            };
            let empty = || Node::of_root(Body::Folder(BTreeMap::new()), 0o755);
            let node = found.map_or_else(|| self.insert(folder, &name, empty()), Ok)?;
            match &self.nodes[node].body {
                Body::Folder(_) => folders.push(node),
                Body::Link(target) if links < MOST_LINKS_FOLLOWED => {
                    left.extend(backwards(target));
                    links += 1;
                }
                _ => bail!("{} is not a folder", shown(name.as_ref())),
            }
        }
        Ok(folders[folders.len() - 1])
    }

    fn linked_node(&mut self, target: &Path) -> Result<usize> {
        let (folder, name) = self.place_of(target)?;
        let node = name.and_then(|name| Some(self.children(folder).get(name)?.node));
        let node = node.filter(|&node| self.nodes[node].kind() != FileKind::Folder);
        node.with_context(|| {
            format!("it is a link to {}, which is no file in the image", shown(target))
        })
    }

    /// Removes what earlier layers have put at `name` in `folder`, or anywhere in it.
    fn hide_lower(&mut self, folder: usize, name: Option<&OsStr>) {
        let (layer, mut left) = (self.layer, vec![(folder, name)]);
        while let Some((node, name)) = left.pop() {
            let Body::Folder(children) = &mut self.nodes[node].body else { continue };
            let chosen =
                name.map_or_else(|| children.keys().cloned().collect(), |it| vec![it.to_owned()]);
            for name in chosen {
                match children.get(&name) {
                    Some(child) if child.layer == layer => left.push((child.node, None)),
                    _ => _ = children.remove(&name),
                }
            }
        }
    }

    /// The nodes that still have a name, each after its folder, with that folder.
    fn reachable(&self) -> Vec<(usize, usize)> {
        let (mut found, mut next) = (vec![(ROOT, ROOT)], 0);
        while let Some(&(node, _)) = found.get(next) {
            if let Body::Folder(children) = &self.nodes[node].body {
                found.extend(children.values().map(|child| (child.node, node)));
            }
            next += 1;
        }
        found
    }

    pub fn write_image(mut self, image: &Path, step: &mut Step) -> Result<()> {
        self.data.flush()?;
        self.data.get_ref().set_len(self.data_len)?;
        let (data, names) = (View::of_file(self.data.get_ref().try_clone()?, 0)?, self.reachable());
        // A block for its inode, its name and its attributes, and one that its data ends in.
        let len = data_bytes(self.data.get_ref())? + 2 * BLOCK * names.len() as u64;
        let mut filler =
            Filler::new(folder::format(image, volumes::folder::image_len(len), step)?)?;

        // Each node's number, its folder's node, and how many more names it has.
        let mut inodes = BTreeMap::from([(ROOT, (ext4::ROOT, ROOT, 0))]);
        for &(node, parent) in &names[1..] {
            match inodes.get_mut(&node) {
                Some((_, _, other_names)) => *other_names += 1,
                None => _ = inodes.insert(node, (filler.new_number()?, parent, 0)),
            }
        }
        for (&index, &(number, parent, other_names)) in &inodes {
            let node = &self.nodes[index];
            let (view, listed);
            let content = match &node.body {
                Body::Folder(children) => {
                    listed = Vec::from_iter(children.iter().map(|(name, child)| ext4::Name {
                        name: name.clone(),
                        inode: inodes[&child.node].0,
                        kind: self.nodes[child.node].kind(),
                    }));
                    Content::Folder { parent: inodes[&parent].0, names: &listed }
                }
                Body::File(range) => {
                    view = data.part(range.start, range.end - range.start)?;
                    Content::File(&view)
                }
                Body::Link(target) => Content::Link(target),
                Body::Special(kind) => Content::Special(*kind),
            };
            let mut inode = filler.make(number, content, &node.properties, &node.attributes)?;
            (0..other_names).try_for_each(|_| inode.count_another_name())?;
            filler.add(inode)?;
        }
        filler.finish()
    }
}

/// Without its holes, but with the blocks that each piece shares with them.
fn data_bytes(file: &File) -> Result<u64> {
    let ranges = crate::host::files::data_ranges(file, 0..file.metadata()?.len())?;
    Ok(ranges.iter().map(|range| range.end - range.start + 2 * BLOCK).sum())
}

fn checked_target(target: &Path) -> Result<PathBuf> {
    let bytes = target.as_os_str().as_bytes();
    ensure!(
        (1..=LONGEST_PATH).contains(&bytes.len()) && !bytes.contains(&0),
        "its link is damaged"
    );
    Ok(target.into())
}
