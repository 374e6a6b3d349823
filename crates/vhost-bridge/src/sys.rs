//! The system calls that no dependency wraps safely.
#![expect(
    unsafe_code,
    reason = "ioctls, a device mapping, pidfds, packet sockets, namespaces and hooks before exec"
)]

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::ptr::NonNull;
use std::time::Duration;

use interfaces::Instruction;
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::prctl::{set_no_new_privs, set_pdeathsig};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Gid, Pid, fork, getppid, setgid, setgroups, setuid};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use sel4_virt_sys::Link;
use sel4_virt_sys::module::{
    Binding, IOCTL_BIND_CALL, IOCTL_BIND_KICK, IOCTL_SET_RING, IOCTL_TYPE, WatchedRing,
};
use vm_control::Desk;
use zerocopy::FromBytes;

mod raw {
    use super::{
        Binding, IOCTL_BIND_CALL, IOCTL_BIND_KICK, IOCTL_SET_RING, IOCTL_TYPE, WatchedRing,
    };

    nix::ioctl_write_ptr!(bind_kick, IOCTL_TYPE, IOCTL_BIND_KICK, Binding);
    nix::ioctl_write_ptr!(bind_call, IOCTL_TYPE, IOCTL_BIND_CALL, Binding);
    nix::ioctl_write_ptr!(set_ring, IOCTL_TYPE, IOCTL_SET_RING, WatchedRing);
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

pub fn set_ring(link: &File, ring: &WatchedRing) -> nix::Result<()> {
    // SAFETY: the module only reads the argument, and writes only to the guest's window.
    unsafe { raw::set_ring(link.as_raw_fd(), ring) }.map(drop)
}

/// A link page, or a desk, that is mapped until this is dropped.
pub struct Mapped<T>(NonNull<T>);

// SAFETY: it stands for a reference to atomics.
unsafe impl<T: Sync> Send for Mapped<T> {}

impl<T: FromBytes> Mapped<T> {
    fn new(file: &File) -> nix::Result<Self> {
        let (len, access) = (
            const { NonZeroUsize::new(size_of::<T>()).unwrap() },
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        );
        // SAFETY: the kernel picks a free, page-aligned range.
        Ok(Self(unsafe { mmap(None, len, access, MapFlags::MAP_SHARED, file, 0) }?.cast()))
    }
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: it is mapped. Both types are all atomics, so the peer may store any bits.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        _ = unsafe { munmap(self.0.cast(), size_of::<T>()) };
    }
}

pub fn map_link(file: &File) -> nix::Result<Mapped<Link>> {
    Mapped::new(file)
}

pub fn map_desk(file: &File) -> nix::Result<Mapped<Desk>> {
    Mapped::new(file)
}

pub fn set_tap_header_size(tap: &File, size: libc::c_int) -> nix::Result<()> {
    // SAFETY: the kernel only reads the integer.
    unsafe { raw::set_header_size(tap.as_raw_fd(), &size) }.map(drop)
}

pub fn set_tap_offload(tap: &File, flags: u32) -> nix::Result<()> {
    // SAFETY: the argument is a value, not a pointer.
    unsafe { raw::set_offload(tap.as_raw_fd(), flags.cast_signed()) }.map(drop)
}

/// Makes `tun` a tap whose frames have a virtio header, or one more queue of that tap.
pub fn create_tap(tun: &File, name: &str, has_several_queues: bool) -> nix::Result<()> {
    let queues = if has_several_queues { libc::IFF_MULTI_QUEUE } else { 0 };
    let mode = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | queues;
    let mut ifreq = interface_request(name, mode)?;
    // SAFETY: the request copies one `ifreq` in and out.
    Errno::result(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, ifreq.as_mut_ptr()) })
        .map(drop)
}

/// Only an attached queue is given frames. Any queue takes them.
pub fn attach_tap_queue(queue: &File, is_attached: bool) -> nix::Result<()> {
    let change = if is_attached { libc::IFF_ATTACH_QUEUE } else { libc::IFF_DETACH_QUEUE };
    let ifreq = interface_request("", change)?;
    // SAFETY: the request copies one `ifreq` in.
    let result = unsafe { libc::ioctl(queue.as_raw_fd(), libc::TUNSETQUEUE, ifreq.as_ptr()) };
    match Errno::result(result) {
        // It is so already.
        Err(Errno::EINVAL) => Ok(()),
        result => result.map(drop),
    }
}

fn interface_request(name: &str, flags: i32) -> nix::Result<[u8; size_of::<libc::ifreq>()]> {
    if name.len() >= libc::IFNAMSIZ {
        return Err(Errno::ENAMETOOLONG);
    }
    let mut ifreq = [0; _];
    ifreq[..name.len()].copy_from_slice(name.as_bytes());
    ifreq[libc::IFNAMSIZ..][..4].copy_from_slice(&flags.to_le_bytes());
    Ok(ifreq)
}

/// A user namespace that `first` owns, and whose users and groups are the `count` from there up.
pub fn new_user_namespace(first: u32, count: u32) -> io::Result<File> {
    // SAFETY: the child makes only system calls, and never returns.
    let child = match unsafe { fork() }? {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let made = setuid(first.into()).and_then(|()| unshare(CloneFlags::CLONE_NEWUSER));
            _ = made
                .and_then(|()| set_pdeathsig(Signal::SIGKILL))
                .and_then(|()| raise(Signal::SIGSTOP));
            // SAFETY: it ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(1) }
        }
    };
    if !matches!(waitpid(child, Some(WaitPidFlag::WUNTRACED))?, WaitStatus::Stopped(..)) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let map = |name| std::fs::write(format!("/proc/{child}/{name}"), format!("0 {first} {count}"));
    let namespace =
        map("uid_map").and(map("gid_map")).and(File::open(format!("/proc/{child}/ns/user")));
    kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None))?;
    namespace
}

/// With a `namespace` that `user` owns, the command becomes its root.
pub fn run_as(command: &mut Command, user: u32, groups: Vec<Gid>, namespace: Option<File>) {
    let hook = move || {
        setgroups(&groups).and_then(|()| setgid(user.into())).and_then(|()| setuid(user.into()))?;
        set_no_new_privs()?;
        Ok(namespace.as_ref().map_or(Ok(()), |it| setns(it, CloneFlags::CLONE_NEWUSER))?)
    };
    // SAFETY: the hook makes only system calls, which are safe after a fork.
    unsafe { command.pre_exec(hook) };
}

/// Limits the command's descriptors, and ends the shelter from the out-of-memory killer that it
/// would inherit. `group` is the `cgroup.procs` of a control group for it to join.
pub fn limit_resources(command: &mut Command, open_files: u64, group: Option<File>) {
    let hook = move || {
        group.as_ref().map(|processes| rustix::io::write(processes, b"0")).transpose()?;
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        let score = rustix::fs::open(c"/proc/self/oom_score_adj", flags, Mode::empty())?;
        rustix::io::write(score, b"0")?;
        Ok(setrlimit(Resource::RLIMIT_NOFILE, open_files, open_files)?)
    };
    // SAFETY: the hook makes only system calls, which are safe after a fork.
    unsafe { command.pre_exec(hook) };
}

/// Shows `source` at `target` too, with its owners shifted into `namespace`.
pub fn mount_as(source: &Path, target: &Path, namespace: &File, read_only: bool) -> io::Result<()> {
    let tree =
        open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let mut flags = libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
    if read_only {
        flags |= libc::MOUNT_ATTR_RDONLY;
    }
    // A `struct mount_attr`.
    let attributes = [flags, 0, 0, namespace.as_raw_fd().unsigned_abs().into()];
    let (pointer, len) = (attributes.as_ptr(), size_of_val(&attributes));
    // SAFETY: the kernel only reads the empty string and the attributes.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            pointer,
            len,
        )
    })?;
    Ok(move_mount(&tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Has the child killed when the thread that spawns it ends, however that happens.
pub fn end_with_this_thread(command: &mut Command) {
    let parent = Pid::this();
    let hook = move || {
        SigSet::empty().thread_set_mask()?;
        set_pdeathsig(Signal::SIGKILL)?;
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

/// False if the time ran out before any descriptor was readable or hung up.
pub fn wait_readable(fds: &[RawFd], timeout: Option<Duration>) -> nix::Result<bool> {
    Ok(poll(fds.iter().copied(), timeout)?.contains(&true))
}

/// Waits until any descriptor is readable or hung up, and returns which are.
///
/// It takes raw descriptors because rust-vmm's types do not implement `AsFd`.
pub fn poll(fds: impl Iterator<Item = RawFd>, timeout: Option<Duration>) -> nix::Result<Vec<bool>> {
    let mut fds: Vec<_> =
        fds.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
    let timeout = timeout.map_or(-1, |time| time.as_millis().try_into().unwrap_or(i32::MAX));
    loop {
        // SAFETY: the pointer and the length describe `fds`.
        match Errno::result(unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, timeout) }) {
            Err(Errno::EINTR) => {}
            result => return result.map(|_| fds.iter().map(|fd| fd.revents != 0).collect()),
        }
    }
}

/// When the command wakes, it waits for whatever is running to sleep or use up its turn.
pub fn never_preempt(command: &mut Command) {
    let hook = || {
        let priority: libc::c_int = 0;
        // SAFETY: the kernel reads one int, which is all of its `sched_param`.
        unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_BATCH, &priority) };
        Ok(())
    };
    // SAFETY: the hook makes only a system call, which is safe after a fork.
    unsafe { command.pre_exec(hook) };
}

/// From now on the socket gets only what a classic BPF program accepts.
pub fn attach_filter(socket: &impl AsRawFd, program: &[Instruction]) -> nix::Result<()> {
    let len = program.len().try_into().map_err(|_| Errno::E2BIG)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    let (value, size) = ((&raw const program).cast(), length_of::<libc::sock_fprog>());
    // SAFETY: the kernel only copies the program, whose instructions are laid out as its own.
    Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, size)
    })
    .map(drop)
}

/// Makes a packet socket see what an interface sends and receives.
pub fn watch_interface(socket: &OwnedFd, index: u32) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET.try_into().map_err(io::Error::other)?,
        sll_protocol: u16::try_from(libc::ETH_P_ALL).map_err(io::Error::other)?.to_be(),
        sll_ifindex: index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; _],
    };
    let (value, size) = ((&raw const address).cast(), length_of::<libc::sockaddr_ll>());
    // SAFETY: the kernel only copies the address.
    Ok(Errno::result(unsafe { libc::bind(socket.as_raw_fd(), value, size) }).map(drop)?)
}

fn length_of<T>() -> libc::socklen_t {
    size_of::<T>().try_into().expect("it is a small structure")
}
