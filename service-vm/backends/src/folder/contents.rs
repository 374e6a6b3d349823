//! Opening regular files, and their data. A request names its file by node, so no handle is used.

use fuse_abi::linux::*;
use rustix::fs::{
    FallocateFlags, OFlags, SeekFrom, copy_file_range, fallocate, fdatasync, fsync, ftruncate, seek,
};
use rustix::io::{Errno, Result};

use super::nodes::{Access, Node};
use super::request::{Reply, Request, narrow};
use super::session::Session;
use crate::buffers::Position;

/// The guest's other requests wait for a copy. Its caller asks again for the rest.
const MAX_COPY: usize = 16 << 20;

fn written_reply(len: usize) -> Reply {
    Reply::of(&fuse_write_out { size: narrow(len), padding: 0 })
}

impl Session {
    /// The reply has no `FOPEN_KEEP_CACHE`, so each open sees what others have written.
    pub fn open(&mut self, request: &mut Request) -> Result<Reply> {
        let fuse_open_in { flags, open_flags } = request.take()?;
        let (node, flags) = (request.node(), OFlags::from_bits_retain(flags));
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC);
        let access = if writes { Access::ReadWrite } else { Access::Read };
        self.nodes.check_room(Some(node))?;
        let file = self.nodes.file(node, access)?;
        if flags.contains(OFlags::TRUNC) {
            if open_flags & FUSE_OPEN_KILL_SUIDGID != 0 {
                self.clear_set_ids(&file)?;
            }
            ftruncate(&file, 0)?;
        }
        self.nodes.hold(node, file, access);
        Ok(Reply::of(&fuse_open_out::default()))
    }

    pub fn read(&self, request: &mut Request) -> Result<Reply> {
        let fuse_read_in { offset, size, .. } = request.take()?;
        request.reply_from(self.nodes.opened(request.node(), Access::Read)?, size as usize, offset)
    }

    pub fn write(&mut self, request: &mut Request) -> Result<Reply> {
        let fuse_write_in { offset, size, write_flags, flags, .. } = request.take()?;
        let file = self.nodes.opened(request.node(), Access::ReadWrite)?;
        if write_flags & FUSE_WRITE_KILL_SUIDGID != 0 {
            self.clear_set_ids(file)?;
        }
        // The guest's idea of the end may be old. A mapped page goes to its own place.
        let appends = OFlags::from_bits_retain(flags).contains(OFlags::APPEND)
            && write_flags & FUSE_WRITE_CACHE == 0;
        let position = if appends { Position::End } else { Position::At(offset) };
        request.take_into(file, size as usize, position).map(written_reply)
    }

    pub fn seek(&self, request: &mut Request) -> Result<Reply> {
        let fuse_lseek_in { offset, whence, .. } = request.take()?;
        let goal = match whence.cast_signed() {
            libc::SEEK_DATA => SeekFrom::Data(offset),
            libc::SEEK_HOLE => SeekFrom::Hole(offset),
            _ => return Err(Errno::INVAL),
        };
        let offset = seek(self.nodes.opened(request.node(), Access::Read)?, goal)?;
        Ok(Reply::of(&fuse_lseek_out { offset }))
    }

    pub fn sync(&self, request: &mut Request) -> Result<Reply> {
        let fuse_fsync_in { fsync_flags, .. } = request.take()?;
        let file = self.nodes.opened(request.node(), Access::Read)?;
        if fsync_flags & FUSE_FSYNC_FDATASYNC != 0 { fdatasync(file) } else { fsync(file) }?;
        Ok(Reply::EMPTY)
    }

    pub fn allocate(&mut self, request: &mut Request) -> Result<Reply> {
        let fuse_fallocate_in { offset, length, mode, .. } = request.take()?;
        let file = self.nodes.opened(request.node(), Access::ReadWrite)?;
        // FUSE has no flag for that here, nor for a copy.
        if !request.is_from_root() {
            self.clear_set_ids(file)?;
        }
        fallocate(file, FallocateFlags::from_bits_retain(mode), offset, length)?;
        Ok(Reply::EMPTY)
    }

    pub fn copy_range(&mut self, request: &mut Request) -> Result<Reply> {
        let fuse_copy_file_range_in { mut off_in, nodeid_out, mut off_out, len, .. } =
            request.take()?;
        let source = self.nodes.opened(request.node(), Access::Read)?;
        let target = self.nodes.opened(Node(nodeid_out), Access::ReadWrite)?;
        if !request.is_from_root() {
            self.clear_set_ids(target)?;
        }
        let len = len.try_into().map_or(MAX_COPY, |len| MAX_COPY.min(len));
        copy_file_range(source, Some(&mut off_in), target, Some(&mut off_out), len)
            .map(written_reply)
    }
}
