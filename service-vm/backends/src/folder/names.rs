//! Finding, making, moving and removing the names in a directory.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use fuse_abi::linux::{fuse_create_in, fuse_link_in, fuse_mkdir_in, fuse_mknod_in, fuse_open_out};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RenameFlags, linkat, mkdirat, mknodat, openat, readlinkat,
    renameat_with, symlinkat, unlinkat,
};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::attributes::entry;
use super::nodes::{Access, Found, Node};
use super::request::{Reply, Request};
use super::session::Session;

const MAX_TARGET_LEN: usize = 4095;

fn entry_reply(parent: &OwnedFd, name: &CStr) -> Result<Reply> {
    Ok(Reply::of(&entry(&Found::within(parent, name)?)))
}

impl Session {
    /// A guest asks for `.` of any node, and for `..`, to open a file handle of its own.
    pub fn look_up(&self, request: &mut Request) -> Result<Reply> {
        let (inode, step) = (self.nodes.inode(request.node())?, request.take_step()?);
        if step == c"." {
            return Ok(Reply::of(&entry(&Found::itself(inode)?)));
        }
        entry_reply(&inode, &step)
    }

    pub fn read_link(&self, request: &Request) -> Result<Reply> {
        let target = readlinkat(self.nodes.inode(request.node())?, c"", Vec::new())?;
        Ok(Reply::Bytes(target.into_bytes()))
    }

    pub fn create(&mut self, request: &mut Request) -> Result<Reply> {
        let (how, name): (fuse_create_in, _) = (request.take()?, request.take_name()?);
        let is_exclusive = OFlags::from_bits_retain(how.flags).contains(OFlags::EXCL);
        match self.create_and_open(request, &how, &name, OFlags::CREATE | OFlags::EXCL) {
            // The guest has not checked its caller's right to this file. It now starts again.
            Err(Errno::EXIST) if !is_exclusive => Err(Errno::STALE),
            result => result,
        }
    }

    pub fn create_unnamed(&mut self, request: &mut Request) -> Result<Reply> {
        let how = request.take()?;
        self.create_and_open(request, &how, c".", OFlags::TMPFILE)
    }

    fn create_and_open(
        &mut self,
        request: &Request,
        how: &fuse_create_in,
        name: &CStr,
        flags: OFlags,
    ) -> Result<Reply> {
        self.nodes.check_room(None)?;
        self.creator.act_for(&request.header, how.umask)?;
        let (parent, mode) = (self.nodes.inode(request.node())?, Mode::from_raw_mode(how.mode));
        let file = openat(parent, name, flags | OFlags::RDWR | OFlags::CLOEXEC, mode)?;
        let found = Found::itself(&file)?;
        self.nodes.hold(found.node, file.into(), Access::ReadWrite);
        Ok(Reply::Bytes([entry(&found).as_bytes(), fuse_open_out::default().as_bytes()].concat()))
    }

    pub fn make_node(&mut self, request: &mut Request) -> Result<Reply> {
        let fuse_mknod_in { mode, rdev, umask, .. } = request.take()?;
        let (parent, name) = (self.nodes.inode(request.node())?, request.take_name()?);
        self.creator.act_for(&request.header, umask)?;
        let (kind, mode) = (FileType::from_raw_mode(mode), Mode::from_raw_mode(mode));
        mknodat(&parent, &name, kind, mode, rdev.into())?;
        entry_reply(&parent, &name)
    }

    pub fn make_directory(&mut self, request: &mut Request) -> Result<Reply> {
        let fuse_mkdir_in { mode, umask } = request.take()?;
        let (parent, name) = (self.nodes.inode(request.node())?, request.take_name()?);
        self.creator.act_for(&request.header, umask)?;
        mkdirat(&parent, &name, Mode::from_raw_mode(mode))?;
        entry_reply(&parent, &name)
    }

    pub fn make_symlink(&mut self, request: &mut Request) -> Result<Reply> {
        let (name, target) = (request.take_name()?, request.take_text(MAX_TARGET_LEN)?);
        let parent = self.nodes.inode(request.node())?;
        self.creator.act_for(&request.header, 0)?;
        symlinkat(target, &parent, &name)?;
        entry_reply(&parent, &name)
    }

    pub fn link(&mut self, request: &mut Request) -> Result<Reply> {
        let fuse_link_in { oldnodeid } = request.take()?;
        let (parent, name) = (self.nodes.inode(request.node())?, request.take_name()?);
        let inode = self.nodes.inode(Node(oldnodeid))?;
        linkat(&inode, c"", parent, name, AtFlags::EMPTY_PATH)?;
        Ok(Reply::of(&entry(&Found::itself(inode)?)))
    }

    pub fn remove(&mut self, request: &mut Request, flags: AtFlags) -> Result<Reply> {
        let (parent, name) = (self.nodes.inode(request.node())?, request.take_name()?);
        self.nodes.keep_if_fifo(&parent, &name)?;
        unlinkat(parent, name, flags).map(|()| Reply::EMPTY)
    }

    pub fn rename(&mut self, request: &mut Request, to: u64, flags: RenameFlags) -> Result<Reply> {
        let (old_parent, old_name) = (self.nodes.inode(request.node())?, request.take_name()?);
        let (new_parent, new_name) = (self.nodes.inode(Node(to))?, request.take_name()?);
        if flags.contains(RenameFlags::WHITEOUT) {
            self.creator.act_for(&request.header, 0)?;
        }
        renameat_with(old_parent, old_name, new_parent, new_name, flags).map(|()| Reply::EMPTY)
    }
}
