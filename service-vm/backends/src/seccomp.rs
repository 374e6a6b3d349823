//! The only system calls that a backend makes once it has its guest's memory.

use std::collections::BTreeMap;
use std::io;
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
    /// For a backend that starts other programs, which would inherit the filter.
    Unfiltered,
}

impl Confinement {
    /// Any other call fails from now on, in every thread.
    pub fn apply(self) -> io::Result<()> {
        static IS_CONFINED: AtomicBool = AtomicBool::new(false);
        match self {
            Self::CommonCallsAnd(extra) if !IS_CONFINED.swap(true, Ordering::Relaxed) => {
                install_filter(extra).map_err(io::Error::other)
            }
            _ => Ok(()),
        }
    }
}

/// Allows only the calls that every backend makes.
pub fn confine() -> io::Result<()> {
    Confinement::CommonCallsAnd(&[]).apply()
}

fn install_filter(extra: &[i64]) -> Result<(), seccompiler::Error> {
    let mut rules: BTreeMap<_, _> =
        SYSTEM_CALLS.iter().chain(extra).map(|&call| (call, Vec::new())).collect();
    if let Some(socket) = rules.get_mut(&libc::SYS_socket) {
        let unix = libc::AF_UNIX.cast_unsigned().into();
        let is_unix = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, unix)?;
        socket.push(SeccompRule::new(vec![is_unix])?);
    }
    let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, refusal, SeccompAction::Allow, architecture)?;
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
}
