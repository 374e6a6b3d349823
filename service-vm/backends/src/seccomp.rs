//! The only system calls that a backend makes once it has its guest's memory.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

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

/// Any other call fails from now on, in every thread.
pub fn confine() -> io::Result<()> {
    static IS_CONFINED: AtomicBool = AtomicBool::new(false);
    if IS_CONFINED.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    let apply = || -> Result<(), seccompiler::Error> {
        let rules = SYSTEM_CALLS.map(|call| (call, Vec::new())).into();
        let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
        let filter = SeccompFilter::new(
            rules,
            refusal,
            SeccompAction::Allow,
            std::env::consts::ARCH.try_into()?,
        )?;
        seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
    };
    apply().map_err(io::Error::other)
}
