//! The system calls that no dependency wraps safely.
#![expect(unsafe_code, reason = "ioctls, a device mapping, pidfds and a hook before exec")]

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getppid};
use sel4_virt_sys::Link;
use sel4_virt_sys::module::{Binding, IOCTL_BIND_CALL, IOCTL_BIND_KICK, IOCTL_TYPE};

mod raw {
    use super::{Binding, IOCTL_BIND_CALL, IOCTL_BIND_KICK, IOCTL_TYPE};

    nix::ioctl_write_ptr!(bind_kick, IOCTL_TYPE, IOCTL_BIND_KICK, Binding);
    nix::ioctl_write_ptr!(bind_call, IOCTL_TYPE, IOCTL_BIND_CALL, Binding);
    nix::ioctl_write_ptr_bad!(set_header_size, libc::TUNSETVNETHDRSZ, libc::c_int);
    nix::ioctl_write_int_bad!(set_offload, libc::TUNSETOFFLOAD);
}

pub fn bind_kick(link: &File, binding: &Binding) -> nix::Result<()> {
    // SAFETY: the module only reads the binding.
    unsafe { raw::bind_kick(link.as_raw_fd(), binding) }.map(drop)
}

pub fn bind_call(link: &File, binding: &Binding) -> nix::Result<()> {
    // SAFETY: the module only reads the binding.
    unsafe { raw::bind_call(link.as_raw_fd(), binding) }.map(drop)
}

/// Maps a link page for the rest of the process's life.
pub fn map_link(file: &File) -> nix::Result<&'static Link> {
    let len = const { NonZeroUsize::new(size_of::<Link>()).unwrap() };
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the kernel picks a free, page-aligned range, which is never unmapped. A link is all
    // atomics, so any bits are valid and the peer may change them.
    unsafe { Ok(mmap(None, len, access, MapFlags::MAP_SHARED, file, 0)?.cast().as_ref()) }
}

pub fn set_tap_header_size(tap: &File, size: libc::c_int) -> nix::Result<()> {
    // SAFETY: the kernel only reads the integer.
    unsafe { raw::set_header_size(tap.as_raw_fd(), &size) }.map(drop)
}

pub fn set_tap_offload(tap: &File, flags: u32) -> nix::Result<()> {
    // SAFETY: the argument is a value, not a pointer.
    unsafe { raw::set_offload(tap.as_raw_fd(), flags.cast_signed()) }.map(drop)
}

/// The ioctls that take a `struct ifreq` with no pointer in it.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum InterfaceRequest {
    CreateTap = 0x4004_54ca,
    GetFlags = 0x8913,
    SetFlags = 0x8914,
    SetAddress = 0x8924,
    GetIndex = 0x8933,
    AddToBridge = 0x89a2,
}

/// Passes `value` in the request's union, and returns the union's first bytes afterwards.
pub fn interface_ioctl(
    fd: &impl AsRawFd,
    request: InterfaceRequest,
    name: &str,
    value: &[u8],
) -> nix::Result<[u8; 4]> {
    if name.len() >= libc::IFNAMSIZ {
        return Err(Errno::ENAMETOOLONG);
    }
    let mut ifreq = [0u8; size_of::<libc::ifreq>()];
    ifreq[..name.len()].copy_from_slice(name.as_bytes());
    ifreq[libc::IFNAMSIZ..][..value.len()].copy_from_slice(value);
    // SAFETY: each of these requests copies at most one `ifreq` in and out.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), request as _, ifreq.as_mut_ptr()) })?;
    Ok(std::array::from_fn(|index| ifreq[libc::IFNAMSIZ + index]))
}

/// Has the child sent SIGTERM when the thread that spawns it ends, however that happens.
pub fn end_with_this_thread(command: &mut Command) {
    let parent = Pid::this();
    let hook = move || {
        SigSet::empty().thread_set_mask()?;
        set_pdeathsig(Signal::SIGTERM)?;
        // The parent may have gone before the request was made.
        if getppid() == parent { Ok(()) } else { Err(io::Error::from(Errno::ESRCH)) }
    };
    // SAFETY: the hook makes only async-signal-safe calls, and does not allocate.
    unsafe { command.pre_exec(hook) };
}

/// A descriptor that becomes readable when the process has exited.
pub fn open_pidfd(pid: Pid) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes no pointers.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) })?;
    let fd = RawFd::try_from(fd).map_err(|_| Errno::EBADF)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Waits until any descriptor is readable or hung up. False if the time ran out first.
///
/// It takes raw descriptors because rust-vmm's types do not implement `AsFd`.
pub fn wait_readable(fds: &[RawFd], timeout: Option<Duration>) -> nix::Result<bool> {
    let mut fds: Vec<_> =
        fds.iter().map(|&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
    let timeout = timeout.map_or(-1, |time| time.as_millis().try_into().unwrap_or(i32::MAX));
    loop {
        // SAFETY: the pointer and the length describe `fds`.
        match Errno::result(unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, timeout) }) {
            Err(Errno::EINTR) => {}
            result => return result.map(|ready| ready > 0),
        }
    }
}
