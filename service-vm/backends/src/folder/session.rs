//! A guest's mount: what is agreed at its start, and which code serves each request.

use fuse_abi::linux::fuse_opcode::*;
use fuse_abi::linux::*;
use rustix::fs::{AtFlags, RenameFlags, syncfs};
use rustix::io::{Errno, Result};

use super::creator::Creator;
use super::listing::{Detail, Listings};
use super::nodes::Nodes;
use super::request::{Reply, Request};

/// Linux 5.4's, the first with virtio-fs.
const OLDEST_MINOR_VERSION: u32 = 31;
/// The guest also keeps a request within as many pages as its queue has entries.
const MAX_PAGES: u16 = 256;
const MAX_WRITE: u32 = 1 << 20;
const MAX_BACKGROUND: u16 = 64;
const FEATURES: u32 = FUSE_ASYNC_READ
    | FUSE_ASYNC_DIO
    | FUSE_BIG_WRITES
    | FUSE_MAX_PAGES
    | FUSE_PARALLEL_DIROPS
    | FUSE_ATOMIC_O_TRUNC
    | FUSE_EXPORT_SUPPORT
    | FUSE_AUTO_INVAL_DATA
    | FUSE_CACHE_SYMLINKS
    | FUSE_DO_READDIRPLUS
    | FUSE_READDIRPLUS_AUTO
    | FUSE_POSIX_ACL
    | FUSE_DONT_MASK
    | FUSE_SETXATTR_EXT
    // Without it, the guest asks for `security.capability` before every write.
    | FUSE_HANDLE_KILLPRIV_V2;

pub struct Session {
    pub nodes: Nodes,
    pub creator: Creator,
    pub listings: Listings,
    pub features: u32,
}

impl Session {
    pub fn new(nodes: Nodes) -> Result<Self> {
        Ok(Self { nodes, creator: Creator::new()?, listings: Listings::default(), features: 0 })
    }

    pub fn serve(&mut self, request: &mut Request) -> Result<Reply> {
        match request.opcode().ok_or(Errno::NOSYS)? {
            FUSE_INIT => self.begin(request),
            FUSE_DESTROY => Ok(self.end()),
            FUSE_LOOKUP => self.look_up(request),
            FUSE_READLINK => self.read_link(request),
            FUSE_GETATTR => self.get_attributes(request),
            FUSE_STATFS => self.usage(),
            FUSE_GETXATTR => self.get_xattr(request),
            FUSE_LISTXATTR => self.list_xattrs(request),
            FUSE_OPEN => self.open(request),
            FUSE_READ => self.read(request),
            FUSE_LSEEK => self.seek(request),
            FUSE_FSYNC => self.sync(request),
            FUSE_RELEASE => self.nodes.release(request.node()).map(|()| Reply::EMPTY),
            FUSE_OPENDIR => self.open_directory(request),
            FUSE_READDIR => self.list(request, Detail::Names),
            FUSE_READDIRPLUS => self.list(request, Detail::Attributes),
            FUSE_FSYNCDIR => self.sync_directory(request),
            FUSE_RELEASEDIR => self.release_directory(request),
            FUSE_SYNCFS => syncfs(self.nodes.root()).map(|()| Reply::EMPTY),
            FUSE_IOCTL => Err(Errno::NOTTY),
            // After `ENOSYS` the guest does without, which for `FLUSH` saves a request on each close.
            opcode => {
                let change = Self::change(opcode).ok_or(Errno::NOSYS)?;
                if self.nodes.is_read_only { Err(Errno::ROFS) } else { change(self, request) }
            }
        }
    }

    fn change(opcode: fuse_opcode) -> Option<fn(&mut Self, &mut Request) -> Result<Reply>> {
        Some(match opcode {
            FUSE_CREATE => Self::create,
            FUSE_TMPFILE => Self::create_unnamed,
            FUSE_MKNOD => Self::make_node,
            FUSE_MKDIR => Self::make_directory,
            FUSE_SYMLINK => Self::make_symlink,
            FUSE_LINK => Self::link,
            FUSE_UNLINK => |session, request| session.remove(request, AtFlags::empty()),
            FUSE_RMDIR => |session, request| session.remove(request, AtFlags::REMOVEDIR),
            FUSE_RENAME => |session, request| {
                let fuse_rename_in { newdir } = request.take()?;
                session.rename(request, newdir, RenameFlags::empty())
            },
            FUSE_RENAME2 => |session, request| {
                let fuse_rename2_in { newdir, flags, .. } = request.take()?;
                session.rename(request, newdir, RenameFlags::from_bits_retain(flags))
            },
            FUSE_SETATTR => Self::set_attributes,
            FUSE_SETXATTR => Self::set_xattr,
            FUSE_REMOVEXATTR => Self::remove_xattr,
            FUSE_WRITE => Self::write,
            FUSE_FALLOCATE => Self::allocate,
            FUSE_COPY_FILE_RANGE => Self::copy_range,
            _ => return None,
        })
    }

    fn begin(&mut self, request: &mut Request) -> Result<Reply> {
        // The start of a `fuse_init_in`, which is all that older guests send.
        let [major, minor, max_readahead, offered]: [u32; 4] = request.take()?;
        if major != FUSE_KERNEL_VERSION || minor < OLDEST_MINOR_VERSION {
            return Err(Errno::PROTO);
        }
        self.end();
        self.features = offered & FEATURES;
        Ok(Reply::of(&fuse_init_out {
            major,
            minor: minor.min(FUSE_KERNEL_MINOR_VERSION),
            max_readahead,
            flags: self.features,
            max_background: MAX_BACKGROUND,
            congestion_threshold: MAX_BACKGROUND / 4 * 3,
            max_write: MAX_WRITE,
            time_gran: 1,
            max_pages: MAX_PAGES,
            ..Default::default()
        }))
    }

    fn end(&mut self) -> Reply {
        self.listings = Listings::default();
        self.nodes.release_all();
        Reply::EMPTY
    }
}
