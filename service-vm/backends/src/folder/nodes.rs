//! From a node's ID to a descriptor, and back. Only what the guest has open is remembered.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use fuse_abi::linux::FUSE_ROOT_ID;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Stat, fstat, fstatfs, openat, statat};
use rustix::io::{Errno, Result};
use rustix::mount::{OpenTreeFlags, open_tree};
use service_manifest::ServedDevice;

use super::sys::{self, Handle};

/// Different files and directories. Each pins some 1.5 KiB of the service VM's memory.
pub const MAX_OPEN_FILES: usize = 16_384;
const MAX_REMOVED_FIFOS: usize = 256;
const _: () = assert!(MAX_OPEN_FILES + MAX_REMOVED_FIFOS + 100 < ServedDevice::OPEN_FILES as usize);

const EXT4_MAGIC: i64 = 0xef53;
const ROOT_INODE: u32 = 2;
const UNOPENED: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// An inode's number, below its generation. The guest may name any.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node(pub u64);

impl Node {
    const ROOT: Self = Self(FUSE_ROOT_ID);

    fn of(handle: &Handle) -> Self {
        match handle.inode {
            ROOT_INODE => Self::ROOT,
            inode => Self(u64::from(handle.generation) << 32 | u64::from(inode)),
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "it takes each half")]
    fn handle(self) -> Handle {
        let inode = if self == Self::ROOT { ROOT_INODE } else { self.0 as u32 };
        Handle::new(inode, (self.0 >> 32) as u32)
    }
}

pub struct Found {
    pub node: Node,
    pub status: Stat,
}

impl Found {
    pub fn itself(inode: impl AsFd) -> Result<Self> {
        Ok(Self { node: Node::of(&Handle::of(inode.as_fd(), c"")?), status: fstat(inode)? })
    }

    pub fn within(parent: impl AsFd, name: &CStr) -> Result<Self> {
        let handle = Handle::of(parent.as_fd(), name)?;
        let status = statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if status.st_ino == u64::from(handle.inode) {
            return Ok(Self { node: Node::of(&handle), status });
        }
        // Another process has replaced it between the two calls.
        Self::itself(openat(parent, name, UNOPENED, Mode::empty())?)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// An open directory, which is only kept in being.
    None,
    Read,
    ReadWrite,
}

/// One descriptor serves all of the guest's opens of an inode, and keeps it after its last unlink.
struct Opened {
    descriptor: Arc<OwnedFd>,
    access: Access,
    count: u64,
}

pub struct Nodes {
    root: Arc<OwnedFd>,
    pub is_read_only: bool,
    /// Where this process finds its descriptors by number.
    pub descriptor_folder: &'static str,
    opened: BTreeMap<Node, Opened>,
    /// A guest opens a FIFO without telling us, and may still ask about it after an unlink.
    removed_fifos: VecDeque<OwnedFd>,
}

impl Nodes {
    /// Makes a mount of its own, which has no parent for `..` to lead to and no mounts below it.
    pub fn mount(path: &Path, is_read_only: bool) -> anyhow::Result<Self> {
        let mount = detached_mount(path)?;
        // A handle reaches every inode of a file system, so a part of one cannot be served.
        let is_whole_ext4 =
            fstatfs(&mount)?.f_type == EXT4_MAGIC && fstat(&mount)?.st_ino == u64::from(ROOT_INODE);
        ensure!(is_whole_ext4, "it is not the root of an ext4 file system");
        let flags = libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NOEXEC;
        let read_only = if is_read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
        sys::restrict_mount(mount.as_fd(), flags | read_only)?;
        Ok(Self {
            root: openat(mount, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into(),
            is_read_only,
            descriptor_folder: "/proc/self/fd/",
            opened: BTreeMap::new(),
            removed_fifos: VecDeque::new(),
        })
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// A descriptor for an inode of any type, which need not be open for I/O.
    pub fn inode(&self, node: Node) -> Result<Arc<OwnedFd>> {
        if node == Node::ROOT {
            return Ok(self.root.clone());
        } else if let Some(opened) = self.opened.get(&node) {
            return Ok(opened.descriptor.clone());
        }
        let handle = node.handle();
        let inode = handle.open(self.root(), UNOPENED)?;
        // ext4 takes generation 0, which `mke2fs` gives to what it imports, to match any.
        if handle.generation == 0 && Node::of(&Handle::of(inode.as_fd(), c"")?) != node {
            return Err(Errno::STALE);
        }
        Ok(inode.into())
    }

    /// For the calls that take no `O_PATH` descriptor. It leads to a symbolic link, not through it.
    pub fn path_to(&self, inode: &OwnedFd) -> String {
        format!("{}{}", self.descriptor_folder, inode.as_raw_fd())
    }

    pub fn directory(&self, node: Node) -> Result<OwnedFd> {
        openat(self.inode(node)?, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    }

    /// A file that the guest has open.
    pub fn opened(&self, node: Node, access: Access) -> Result<&Arc<OwnedFd>> {
        let opened = self.opened.get(&node).filter(|opened| opened.access >= access);
        opened.map(|opened| &opened.descriptor).ok_or(Errno::BADF)
    }

    /// A regular file. Opening anything else could block, or reach a device.
    pub fn file(&self, node: Node, access: Access) -> Result<Arc<OwnedFd>> {
        if let Ok(file) = self.opened(node, access) {
            return Ok(file.clone());
        }
        // While this is held, no other file can take the inode's number.
        let inode = self.inode(node)?;
        let flags = match (FileType::from_raw_mode(fstat(&inode)?.st_mode), access) {
            (FileType::RegularFile, Access::ReadWrite) if self.is_read_only => Err(Errno::ROFS),
            (FileType::RegularFile, Access::ReadWrite) => Ok(OFlags::RDWR),
            (FileType::RegularFile, _) => Ok(OFlags::RDONLY),
            (FileType::Directory, _) => Err(Errno::ISDIR),
            _ => Err(Errno::INVAL),
        };
        node.handle().open(self.root(), flags?).map(Arc::new)
    }

    /// Fails unless `node`, or a new file if there is none, can be held.
    pub fn check_room(&self, node: Option<Node>) -> Result<()> {
        let is_held = node.is_some_and(|node| self.opened.contains_key(&node));
        if is_held || self.opened.len() < MAX_OPEN_FILES { Ok(()) } else { Err(Errno::NFILE) }
    }

    pub fn hold(&mut self, node: Node, descriptor: Arc<OwnedFd>, access: Access) {
        let new = Opened { descriptor: descriptor.clone(), access, count: 0 };
        let opened = self.opened.entry(node).or_insert(new);
        opened.count += 1;
        if access > opened.access {
            (opened.descriptor, opened.access) = (descriptor, access);
        }
    }

    pub fn release(&mut self, node: Node) -> Result<()> {
        let opened = self.opened.get_mut(&node).ok_or(Errno::BADF)?;
        opened.count -= 1;
        if opened.count == 0 {
            self.opened.remove(&node);
        }
        Ok(())
    }

    pub fn release_all(&mut self) {
        self.opened.clear();
        self.removed_fifos.clear();
    }

    pub fn keep_if_fifo(&mut self, parent: &OwnedFd, name: &CStr) -> Result<()> {
        let status = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if FileType::from_raw_mode(status.st_mode) == FileType::Fifo {
            self.removed_fifos.truncate(MAX_REMOVED_FIFOS - 1);
            self.removed_fifos.push_front(openat(parent, name, UNOPENED, Mode::empty())?);
        }
        Ok(())
    }
}

pub fn detached_mount(path: &Path) -> anyhow::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    open_tree(CWD, path, flags).with_context(|| format!("cannot mount {}", path.display()))
}
