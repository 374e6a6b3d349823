//! Putting files into a file system that mke2fs has just made, each once and for all.
//!
//! `mke2fs -d` does that too, but it drops nanoseconds, makes no index, and takes time that grows
//! with the square of a folder's size.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};

use super::extents::{self, Extent};
use super::index::{self, Hasher};
use super::inode::{HAS_EXTENTS, HAS_INDEX, RawInode};
use super::space::Space;
use super::{Attribute, BLOCK_LEN, FileKind, Name, Properties, View, attributes};

const BLOCK: u64 = BLOCK_LEN as u64;
const MOST_LINKS: u16 = 65_000;

pub struct Filler {
    space: Space,
    hasher: Hasher,
}

pub enum Content<'a> {
    /// Its blocks of zeroes become holes.
    File(&'a View),
    Folder {
        parent: u32,
        names: &'a [Name],
    },
    Link(&'a Path),
    /// A FIFO, a socket or a device.
    Special(FileKind),
}

/// Its content is written. It is not, as it may yet get more names.
pub struct NewInode {
    pub number: u32,
    raw: RawInode,
}

impl NewInode {
    pub fn count_another_name(&mut self) -> Result<()> {
        ensure!(self.raw.links.get() < MOST_LINKS, "ext4 gives a file {MOST_LINKS} names at most");
        self.raw.links += 1;
        Ok(())
    }
}

impl Filler {
    /// The caller must make the root folder too.
    pub fn new(image: File) -> Result<Self> {
        let space = Space::of_new(image)?;
        Ok(Self { hasher: Hasher::of(&space.empty.superblock), space })
    }

    pub fn new_number(&mut self) -> Result<u32> {
        self.space.new_inode()
    }

    pub fn make(
        &mut self,
        number: u32,
        content: Content,
        properties: &Properties,
        attributes: &[Attribute],
    ) -> Result<NewInode> {
        let kind = match content {
            Content::File(_) => FileKind::File,
            Content::Folder { .. } => FileKind::Folder,
            Content::Link(_) => FileKind::Link,
            Content::Special(kind) => kind,
        };
        let mut inode = NewInode { number, raw: RawInode::new(kind, properties)? };
        inode.raw.links.set(1);
        let used_before = self.space.used_bytes;
        let len = match content {
            Content::File(view) => self.write_file(&mut inode, view)?,
            Content::Folder { parent, names } => self.write_folder(&mut inode, parent, names)?,
            Content::Link(target) => self.write_link(&mut inode, target.as_os_str().as_bytes())?,
            Content::Special(_) => 0,
        };
        attributes::write(attributes, &mut inode.raw, &mut self.space)?;
        inode.raw.set_lens(len, self.space.used_bytes - used_before);
        Ok(inode)
    }

    pub fn add(&self, inode: NewInode) -> Result<()> {
        self.space.write_inode(inode.number, inode.raw)
    }

    /// Each number that was given out must have had its inode added.
    pub fn finish(self) -> Result<()> {
        self.space.finish()
    }

    fn write_file(&mut self, inode: &mut NewInode, view: &View) -> Result<u64> {
        ensure!(view.len() <= BLOCK * u64::from(u32::MAX), "it is too long for ext4");
        let mut extents = Vec::new();
        view.for_each_run(|start, run| self.store(start / BLOCK, run, &mut extents))?;
        self.map(inode, &extents).map(|()| view.len())
    }

    fn write_folder(&mut self, inode: &mut NewInode, parent: u32, names: &[Name]) -> Result<u64> {
        let dot = |name: &str, inode| Name { name: name.into(), inode, kind: FileKind::Folder };
        let dots = [dot(".", inode.number), dot("..", parent)];
        let seed = inode.raw.seed(self.space.seed, inode.number);
        let blocks = index::lay_out(dots.each_ref(), names, &self.hasher, seed)?;
        if blocks.len() > BLOCK_LEN {
            inode.raw.flags |= HAS_INDEX;
        }
        let links = dots.iter().chain(names).filter(|name| name.kind == FileKind::Folder).count();
        // One means too many to count.
        inode.raw.links.set(links.try_into().ok().filter(|it| *it <= MOST_LINKS).unwrap_or(1));
        self.space.count_folder(inode.number);
        self.write_bytes(inode, &blocks)
    }

    fn write_link(&mut self, inode: &mut NewInode, target: &[u8]) -> Result<u64> {
        if target.len() >= inode.raw.map.len() {
            return self.write_bytes(inode, target);
        }
        inode.raw.map[..target.len()].copy_from_slice(target);
        Ok(target.len() as u64)
    }

    fn write_bytes(&mut self, inode: &mut NewInode, bytes: &[u8]) -> Result<u64> {
        let mut extents = Vec::new();
        self.store(0, bytes, &mut extents)?;
        self.map(inode, &extents).map(|()| bytes.len() as u64)
    }

    fn store(
        &mut self,
        mut in_file: u64,
        mut data: &[u8],
        extents: &mut Vec<Extent>,
    ) -> Result<()> {
        while !data.is_empty() {
            let blocks = self.space.store(&mut data)?;
            let len = blocks.end - blocks.start;
            extents::append(
                extents,
                Extent { in_file, start: blocks.start, len, is_written: true },
            );
            in_file += len;
        }
        Ok(())
    }

    fn map(&mut self, inode: &mut NewInode, extents: &[Extent]) -> Result<()> {
        inode.raw.flags |= HAS_EXTENTS;
        let seed = inode.raw.seed(self.space.seed, inode.number);
        extents::write(extents, &mut inode.raw.map, seed, &mut self.space)
    }
}
