//! Finding and reading files.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use zerocopy::{FromZeros, IntoBytes};

use super::extents::{Extent, Tree};
use super::inode::{INODE_LEN, ROOT, RawInode};
use super::superblock::{Descriptor, Superblock};
use super::view::merged;
use super::{Attribute, FileKind, Inode, View, attributes, directory};

pub struct FileSystem {
    view: View,
    pub(super) superblock: Superblock,
    pub(super) groups: Vec<Descriptor>,
}

impl FileSystem {
    pub fn open(view: View) -> Result<Self> {
        let superblock = Superblock::read(&view)?;
        let groups = match superblock.read_descriptors(&view) {
            // If it was growing, the new ones may be only in the journal.
            Err(_) if superblock.needs_recovery() => Vec::new(),
            groups => groups?,
        };
        Ok(Self { view, superblock, groups })
    }

    /// It is mounted, or lost its power. Until e2fsck has run, what it holds cannot be relied on.
    pub fn needs_recovery(&self) -> bool {
        self.superblock.needs_recovery()
    }

    /// In bytes.
    #[expect(clippy::len_without_is_empty, reason = "none is empty")]
    pub fn len(&self) -> u64 {
        self.superblock.blocks() * self.superblock.block_len()
    }

    pub fn free_bytes(&self) -> u64 {
        let blocks: u64 = self.groups.iter().map(Descriptor::free_blocks).sum();
        blocks.min(self.superblock.blocks()) * self.superblock.block_len()
    }

    pub fn root(&self) -> Result<Inode> {
        self.inode(ROOT)
    }

    /// From the root, following no link.
    pub fn find(&self, path: &Path) -> Result<Option<Inode>> {
        let mut inode = self.root()?;
        for component in path.components() {
            let wanted = match component {
                Component::RootDir | Component::CurDir => continue,
                Component::Normal(name) if inode.kind == FileKind::Folder => name,
                Component::Normal(_) => return Ok(None),
                _ => bail!("{} leads upwards", path.display()),
            };
            match self.names(&inode)?.into_iter().find(|(name, _)| name == wanted) {
                Some((_, number)) => inode = self.inode(number)?,
                None => return Ok(None),
            }
        }
        Ok(Some(inode))
    }

    /// In order of name, without `.` and `..`.
    pub fn entries(&self, folder: &Inode) -> Result<Vec<(OsString, Inode)>> {
        let names = self.names(folder)?.into_iter();
        names.map(|(name, number)| Ok((name, self.inode(number)?))).collect()
    }

    /// As [`Self::entries`], with inodes' numbers. No name has a `/`, and no two are the same.
    pub fn names(&self, folder: &Inode) -> Result<Vec<(OsString, u32)>> {
        ensure!(folder.kind == FileKind::Folder, "inode {} is not a folder", folder.number);
        about(folder.number, || {
            let mut names = Vec::new();
            for extent in Tree::read(self, folder)?.extents.iter().filter(|it| it.is_written) {
                for number in extent.start..extent.start + extent.len {
                    directory::read(&self.block(number)?, folder.seed, &mut names)?;
                }
            }
            names.sort_unstable();
            ensure!(names.windows(2).all(|pair| pair[0].0 != pair[1].0), "it has a name twice");
            Ok(names)
        })
    }

    pub fn content(&self, file: &Inode) -> Result<View> {
        about(file.number, || {
            let block_len = self.superblock.block_len();
            ensure!(file.len <= block_len << 32, "it is longer than a file can be");
            let extents = Tree::read(self, file)?.extents.into_iter().filter(|it| it.is_written);
            self.view
                .rearranged(file.len, extents.map(|it| (it.in_file * block_len, self.bytes(it))))
        })
    }

    pub fn link_target(&self, link: &Inode) -> Result<PathBuf> {
        ensure!(link.kind == FileKind::Link, "inode {} is not a link", link.number);
        let damaged = || format!("the link in inode {} is damaged", link.number);
        ensure!((1..self.superblock.block_len()).contains(&link.len), damaged());
        let target = match usize::try_from(link.len)? {
            len if len < link.raw.map.len() => link.raw.map[..len].to_vec(),
            _ => self.content(link)?.read_all()?,
        };
        ensure!(!target.contains(&0), damaged());
        Ok(OsString::from_vec(target).into())
    }

    /// In order of name. ACLs are among them.
    pub fn attributes(&self, inode: &Inode) -> Result<Vec<Attribute>> {
        about(inode.number, || attributes::read(self, inode))
    }

    /// The bytes of the file system that are set aside for a file's data, in the file's order.
    pub fn data_blocks(&self, file: &Inode) -> Result<Vec<Range<u64>>> {
        let tree = about(file.number, || Tree::read(self, file))?;
        Ok(merged(tree.extents.into_iter().map(|extent| self.bytes(extent))))
    }

    pub fn inode(&self, number: u32) -> Result<Inode> {
        about(number, || {
            let mut raw = RawInode::new_zeroed();
            self.view.read_at(raw.as_mut_bytes(), self.inode_start(number)?)?;
            Inode::parse(number, raw, self.superblock.seed())
        })
    }

    pub(super) fn inode_start(&self, number: u32) -> Result<u64> {
        let (index, per_group) = (number.wrapping_sub(1), self.superblock.inodes_per_group.get());
        let group =
            self.groups.get((index / per_group) as usize).context("there is no such inode")?;
        Ok(group.inode_table() * self.superblock.block_len()
            + u64::from(index % per_group) * INODE_LEN)
    }

    pub(super) fn block(&self, number: u64) -> Result<Vec<u8>> {
        ensure!(number < self.superblock.blocks(), "there is no block {number}");
        let mut block = vec![0; self.superblock.block_len().try_into()?];
        self.view.read_at(&mut block, number * self.superblock.block_len())?;
        Ok(block)
    }

    fn bytes(&self, extent: Extent) -> Range<u64> {
        let block_len = self.superblock.block_len();
        extent.start * block_len..(extent.start + extent.len) * block_len
    }
}

fn about<T>(inode: u32, read: impl FnOnce() -> Result<T>) -> Result<T> {
    read().with_context(|| format!("cannot read inode {inode}"))
}
