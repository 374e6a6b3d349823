//! Extended attributes, which also carry POSIX ACLs and file capabilities.

use fuse_abi::linux::{
    FUSE_SETXATTR_ACL_KILL_SGID, FUSE_SETXATTR_EXT, fuse_getxattr_in, fuse_getxattr_out,
};
use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, XattrFlags, getxattr, getxattr_query, listxattr, removexattr, setxattr};
use rustix::io::{Errno, Result};

use super::request::{Reply, Request, narrow};
use super::session::Session;

/// Linux's own limits.
const MAX_NAME_LEN: usize = 255;
const MAX_LEN: usize = 1 << 16;

fn len_reply(len: usize) -> Reply {
    Reply::of(&fuse_getxattr_out { size: narrow(len), padding: 0 })
}

impl Session {
    pub fn get_xattr(&self, request: &mut Request) -> Result<Reply> {
        let fuse_getxattr_in { size, .. } = request.take()?;
        let (inode, name) = (self.nodes.inode(request.node())?, request.take_text(MAX_NAME_LEN)?);
        let path = self.nodes.path_to(&inode);
        if size == 0 {
            return getxattr_query(path, name).map(len_reply);
        }
        let mut value = vec![0; MAX_LEN.min(size as usize)];
        let len = getxattr(path, name, &mut value[..])?;
        value.truncate(len);
        Ok(Reply::Bytes(value))
    }

    pub fn list_xattrs(&self, request: &mut Request) -> Result<Reply> {
        let fuse_getxattr_in { size, .. } = request.take()?;
        let (inode, mut all) = (self.nodes.inode(request.node())?, Vec::with_capacity(MAX_LEN));
        listxattr(self.nodes.path_to(&inode), spare_capacity(&mut all))?;
        // The guest's kernel guards their values, but leaves it to us to hide their names.
        let is_shown = |name: &&[u8]| request.is_from_root() || !name.starts_with(b"trusted.");
        let names = all.split_inclusive(|&byte| byte == 0).filter(is_shown);
        let names: Vec<u8> = names.flatten().copied().collect();
        match size as usize {
            0 => Ok(len_reply(names.len())),
            room if room < names.len() => Err(Errno::RANGE),
            _ => Ok(Reply::Bytes(names)),
        }
    }

    pub fn set_xattr(&mut self, request: &mut Request) -> Result<Reply> {
        // The two halves of a `fuse_setxattr_in`.
        let [size, flags]: [u32; 2] = request.take()?;
        let is_extended = self.features & FUSE_SETXATTR_EXT != 0;
        let [fuse_flags, _]: [u32; 2] = if is_extended { request.take()? } else { [0; 2] };
        if size as usize > MAX_LEN {
            return Err(Errno::TOOBIG);
        }
        let (name, value) = (request.take_text(MAX_NAME_LEN)?, request.take_bytes(size as usize)?);
        let inode = self.nodes.inode(request.node())?;
        setxattr(self.nodes.path_to(&inode), &name, &value, XattrFlags::from_bits_retain(flags))?;
        if fuse_flags & FUSE_SETXATTR_ACL_KILL_SGID != 0 && name == c"system.posix_acl_access" {
            self.clear_mode_bits(&inode, |_| Mode::SGID)?;
        }
        Ok(Reply::EMPTY)
    }

    pub fn remove_xattr(&mut self, request: &mut Request) -> Result<Reply> {
        let (inode, name) = (self.nodes.inode(request.node())?, request.take_text(MAX_NAME_LEN)?);
        removexattr(self.nodes.path_to(&inode), name).map(|()| Reply::EMPTY)
    }
}
