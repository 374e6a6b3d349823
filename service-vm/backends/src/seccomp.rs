//! The only system calls that a backend makes once it has its guest's memory.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

const SYSTEM_CALLS: [i64; 19] = [
    // The conversation with the front end
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_close,
    // Memory
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_mprotect,
    // A hash set in the vhost library
    libc::SYS_getrandom,
    // Events
    libc::SYS_clock_gettime,
    libc::SYS_epoll_ctl,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    #[cfg(not(target_arch = "x86_64"))]
    libc::SYS_epoll_pwait,
    libc::SYS_futex,
    libc::SYS_rt_sigtimedwait,
    // Data
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_readv,
    libc::SYS_writev,
    libc::SYS_io_uring_enter,
    // The end
    libc::SYS_exit,
    libc::SYS_exit_group,
];

#[derive(Clone, Copy)]
pub enum Confinement {
    /// The calls that every backend makes, and these. `socket` makes only Unix sockets.
    CommonCallsAnd(&'static [i64]),
    /// As above, and `open_by_handle_at` on the file system of `root` alone. That descriptor can be
    /// neither closed nor replaced, or another of the backend's could take its number.
    OneFileSystem { calls: &'static [i64], root: RawFd },
    /// For a backend that starts other programs, which would inherit the filter.
    Unfiltered,
}

impl Confinement {
    /// Any other call fails from now on, in every thread.
    pub fn apply(self) -> io::Result<()> {
        static IS_CONFINED: AtomicBool = AtomicBool::new(false);
        let (extra, root) = match self {
            Self::CommonCallsAnd(calls) => (calls, None),
            Self::OneFileSystem { calls, root } => (calls, Some(root)),
            Self::Unfiltered => return Ok(()),
        };
        if IS_CONFINED.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        install_filter(extra, root).map_err(io::Error::other)
    }
}

/// Allows only the calls that every backend makes.
pub fn confine() -> io::Result<()> {
    Confinement::CommonCallsAnd(&[]).apply()
}

fn first_argument(comparison: SeccompCmpOp, value: i32) -> Result<SeccompRule, seccompiler::Error> {
    let value = value.cast_unsigned().into();
    let condition = SeccompCondition::new(0, SeccompCmpArgLen::Dword, comparison, value)?;
    Ok(SeccompRule::new(vec![condition])?)
}

fn install_filter(extra: &[i64], root: Option<RawFd>) -> Result<(), seccompiler::Error> {
    let mut rules: BTreeMap<_, _> =
        SYSTEM_CALLS.iter().chain(extra).map(|&call| (call, Vec::new())).collect();
    if let Some(socket) = rules.get_mut(&libc::SYS_socket) {
        socket.push(first_argument(SeccompCmpOp::Eq, libc::AF_UNIX)?);
    }
    if let Some(root) = root {
        rules.insert(libc::SYS_open_by_handle_at, vec![first_argument(SeccompCmpOp::Eq, root)?]);
        rules.insert(libc::SYS_close, vec![first_argument(SeccompCmpOp::Ne, root)?]);
    }
    let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, refusal, SeccompAction::Allow, architecture)?;
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
}
