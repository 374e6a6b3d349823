//! The ioctls of loop devices and of ext4.
#![expect(unsafe_code, reason = "ioctls")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config,
};
use volumes::BLOCK;

mod ioctl {
    use super::{LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config};

    nix::ioctl_none_bad!(find_free_loop, LOOP_CTL_GET_FREE);
    nix::ioctl_write_ptr_bad!(configure_loop, LOOP_CONFIGURE, loop_config);
    nix::ioctl_write_ptr!(resize_ext4, b'f', 16, u64);
    nix::ioctl_none!(reread_partitions, 0x12, 95);
}

/// The device lasts while it is open or mounted. It caches nothing of `image`.
pub(crate) fn attach_loop(image: &File) -> io::Result<(PathBuf, File)> {
    // SAFETY: the descriptor is open, and there is no argument.
    let number = unsafe { ioctl::find_free_loop(File::open("/dev/loop-control")?.as_raw_fd()) }?;
    let path = PathBuf::from(format!("/dev/loop{number}"));
    let device = File::options().read(true).write(true).open(&path)?;
    // SAFETY: it is all integers.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = image.as_raw_fd().cast_unsigned();
    config.block_size = BLOCK.try_into().map_err(io::Error::other)?;
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
    // SAFETY: both descriptors are open, and the kernel reads one `loop_config`.
    unsafe { ioctl::configure_loop(device.as_raw_fd(), &config) }?;
    Ok((path, device))
}

/// Grows a mounted file system, in steps that each go through its journal.
pub fn resize_ext4(root: &Path, blocks: u64) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the kernel reads one u64.
    unsafe { ioctl::resize_ext4(File::open(root)?.as_raw_fd(), &blocks) }?;
    Ok(())
}

pub fn reread_partitions(disk: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and there is no argument.
    unsafe { ioctl::reread_partitions(disk.as_raw_fd()) }?;
    Ok(())
}
