//! A file's owner, mode, size and times, and how full the folder is.

use std::os::fd::OwnedFd;

use fuse_abi::linux::*;
use rustix::fs::{
    AtFlags, Gid, Mode, Stat, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, Uid, chmod, chownat,
    fstat, fstatvfs, ftruncate, utimensat,
};
use rustix::io::Result;

use super::nodes::{Access, Found};
use super::request::{Reply, Request, narrow};
use super::session::Session;

/// How long a guest may rely on a name or on attributes, which others can change.
const VALID_SECONDS: u64 = 1;

pub fn entry(found: &Found) -> fuse_entry_out {
    fuse_entry_out {
        nodeid: found.node.0,
        entry_valid: VALID_SECONDS,
        attr_valid: VALID_SECONDS,
        attr: attributes(&found.status),
        ..Default::default()
    }
}

fn attributes(status: &Stat) -> fuse_attr {
    fuse_attr {
        ino: status.st_ino,
        size: status.st_size.cast_unsigned(),
        blocks: status.st_blocks.cast_unsigned(),
        atime: status.st_atime.cast_unsigned(),
        mtime: status.st_mtime.cast_unsigned(),
        ctime: status.st_ctime.cast_unsigned(),
        atimensec: narrow(status.st_atime_nsec),
        mtimensec: narrow(status.st_mtime_nsec),
        ctimensec: narrow(status.st_ctime_nsec),
        mode: status.st_mode,
        nlink: narrow(status.st_nlink),
        uid: status.st_uid,
        gid: status.st_gid,
        rdev: narrow(status.st_rdev),
        blksize: narrow(status.st_blksize),
        flags: 0,
    }
}

fn attributes_reply(inode: &OwnedFd) -> Result<Reply> {
    let attr = attributes(&fstat(inode)?);
    Ok(Reply::of(&fuse_attr_out { attr_valid: VALID_SECONDS, attr, ..Default::default() }))
}

impl Session {
    pub fn get_attributes(&self, request: &Request) -> Result<Reply> {
        attributes_reply(&*self.nodes.inode(request.node())?)
    }

    pub fn set_attributes(&mut self, request: &mut Request) -> Result<Reply> {
        let new: fuse_setattr_in = request.take()?;
        let (inode, has) = (self.nodes.inode(request.node())?, |flags| new.valid & flags != 0);
        // First, because a new owner clears the set-ID bits.
        if has(FATTR_UID | FATTR_GID) {
            let user = has(FATTR_UID).then(|| Uid::from_raw_unchecked(new.uid));
            let group = has(FATTR_GID).then(|| Gid::from_raw_unchecked(new.gid));
            chownat(&inode, c"", user, group, AtFlags::EMPTY_PATH)?;
        }
        if has(FATTR_MODE) {
            chmod(self.nodes.path_to(&inode), Mode::from_raw_mode(new.mode))?;
        }
        if has(FATTR_SIZE) {
            let file = self.nodes.file(request.node(), Access::ReadWrite)?;
            if has(FATTR_KILL_SUIDGID) {
                self.clear_set_ids(&file)?;
            }
            ftruncate(file, new.size)?;
        }
        if has(FATTR_ATIME | FATTR_MTIME) {
            let time = |given, now, seconds: u64, nanoseconds: u32| Timespec {
                tv_sec: seconds.cast_signed(),
                tv_nsec: match (has(given), has(now)) {
                    (false, _) => UTIME_OMIT,
                    (true, true) => UTIME_NOW,
                    (true, false) => nanoseconds.into(),
                },
            };
            let times = Timestamps {
                last_access: time(FATTR_ATIME, FATTR_ATIME_NOW, new.atime, new.atimensec),
                last_modification: time(FATTR_MTIME, FATTR_MTIME_NOW, new.mtime, new.mtimensec),
            };
            utimensat(&inode, c"", &times, AtFlags::EMPTY_PATH)?;
        }
        attributes_reply(&inode)
    }

    /// Before an unprivileged caller changes a file. ext4 itself drops `security.capability`.
    pub fn clear_set_ids(&self, file: &OwnedFd) -> Result<()> {
        self.clear_mode_bits(file, |mode| {
            if mode.contains(Mode::XGRP) { Mode::SUID | Mode::SGID } else { Mode::SUID }
        })
    }

    pub fn clear_mode_bits(&self, inode: &OwnedFd, bits: impl Fn(Mode) -> Mode) -> Result<()> {
        let mode = Mode::from_raw_mode(fstat(inode)?.st_mode);
        if mode.intersects(bits(mode)) {
            chmod(self.nodes.path_to(inode), mode - bits(mode))?;
        }
        Ok(())
    }

    /// The blocks that the store withholds, to keep the folder to its `size`, are left out.
    pub fn usage(&self) -> Result<Reply> {
        let usage = fstatvfs(self.nodes.root())?;
        let st = fuse_kstatfs {
            blocks: usage.f_blocks - usage.f_bfree + usage.f_bavail,
            bfree: usage.f_bavail,
            bavail: usage.f_bavail,
            files: usage.f_files,
            ffree: usage.f_ffree,
            bsize: narrow(usage.f_bsize),
            namelen: narrow(usage.f_namemax),
            frsize: narrow(usage.f_frsize),
            ..Default::default()
        };
        Ok(Reply::of(&fuse_statfs_out { st }))
    }
}
