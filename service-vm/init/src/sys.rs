//! The system calls that have no safe wrapper.
#![expect(unsafe_code, reason = "ioctls, and hooks between fork and exec")]

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::Result;
use nix::libc;

nix::ioctl_write_int_bad!(set_loop_file, 0x4c00);
nix::ioctl_write_int_bad!(set_controlling_terminal, libc::TIOCSCTTY);
nix::ioctl_read_bad!(get_readable_bytes, libc::FIONREAD, libc::c_int);

pub fn attach_loop(device: &str, file: &str) -> Result<()> {
    let (device, file) = (File::open(device)?, File::open(file)?);
    // SAFETY: both descriptors are open, and the argument is a number.
    unsafe { set_loop_file(device.as_raw_fd(), file.as_raw_fd()) }?;
    Ok(())
}

pub fn readable_bytes(pipe: BorrowedFd) -> usize {
    let mut count = 0;
    // SAFETY: the descriptor is open, and the kernel writes one int.
    _ = unsafe { get_readable_bytes(pipe.as_raw_fd(), &mut count) };
    count.try_into().unwrap_or(0)
}

/// Gives the calling thread the highest real-time priority.
pub fn run_ahead_of_all() {
    let priority: libc::c_int = 99;
    // SAFETY: the kernel reads one int, which is all of its `sched_param`.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_FIFO, &priority) };
}

/// Init blocks the signals that it waits for, and a child would inherit that.
pub fn unblock_signals(command: &mut Command) {
    // SAFETY: the hook makes one system call, which is safe after a fork.
    unsafe { command.pre_exec(|| Ok(nix::sys::signal::SigSet::empty().thread_set_mask()?)) };
}

/// A login shell with job control. `/dev/console` cannot be a controlling terminal, so it gets
/// the device behind that.
pub fn console_shell() -> Result<Command> {
    let consoles = std::fs::read_to_string("/sys/class/tty/console/active")?;
    let name = consoles.split_whitespace().last().unwrap_or("console");
    let terminal = File::options().read(true).write(true).open(format!("/dev/{name}"))?;
    let mut shell = crate::children::command(&["sh", "-l"]);
    shell.env("PS1", "\\h:\\w# ").current_dir("/root");
    shell.stdout(terminal.try_clone()?).stderr(terminal.try_clone()?).stdin(Stdio::from(terminal));
    // SAFETY: the hook makes only system calls, which are safe after a fork.
    unsafe {
        shell.pre_exec(|| {
            nix::unistd::setsid()?;
            set_controlling_terminal(0, 1)?;
            Ok(())
        })
    };
    Ok(shell)
}
