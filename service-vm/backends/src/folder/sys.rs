//! The system calls that no dependency wraps.
#![expect(unsafe_code, reason = "file handles, and a mount's attributes")]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::c_int;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::request::errno;

/// Linux's `FILEID_INO32_GEN`, which is the form of ext4's handles.
const INODE_AND_GENERATION: c_int = 1;

/// A `struct file_handle` of that form.
#[repr(C)]
pub struct Handle {
    len: u32,
    form: c_int,
    pub inode: u32,
    pub generation: u32,
}

impl Handle {
    pub fn new(inode: u32, generation: u32) -> Self {
        Self { len: 8, form: INODE_AND_GENERATION, inode, generation }
    }

    /// An empty name stands for `parent` itself. A symbolic link is not followed.
    pub fn of(parent: BorrowedFd, name: &CStr) -> Result<Self> {
        let (mut handle, mut mount_id): (_, c_int) = (Self::new(0, 0), 0);
        // SAFETY: the kernel writes one integer, and no more of the handle than its `len` allows.
        checked(unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                parent.as_raw_fd(),
                name.as_ptr(),
                &raw mut handle,
                &raw mut mount_id,
                libc::AT_EMPTY_PATH,
            )
        })?;
        Ok(handle)
    }

    pub fn open(&self, root: BorrowedFd, flags: OFlags) -> Result<OwnedFd> {
        let (root, flags) = (root.as_raw_fd(), (flags | OFlags::CLOEXEC).bits());
        // SAFETY: the kernel only reads the handle.
        let fd = checked(unsafe { libc::syscall(libc::SYS_open_by_handle_at, root, self, flags) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

/// Sets `MOUNT_ATTR_*` flags.
pub fn restrict_mount(mount: BorrowedFd, flags: u64) -> Result<()> {
    // A `struct mount_attr`.
    let attributes = [flags, 0, 0, 0];
    // SAFETY: the kernel only reads the empty string and the attributes.
    checked(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    })
    .map(drop)
}

fn checked(result: libc::c_long) -> Result<c_int> {
    match result {
        -1 => Err(errno(io::Error::last_os_error())),
        _ => result.try_into().map_err(|_| Errno::OVERFLOW),
    }
}
