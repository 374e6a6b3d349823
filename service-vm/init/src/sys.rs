//! The system calls that have no safe wrapper.
#![expect(unsafe_code, reason = "ioctls, and hooks between fork and exec")]

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::Result;
use nix::libc;
use nix::unistd::{ForkResult, chdir, chroot, setgid, setgroups, setuid};

use crate::children::Children;
use crate::identity::Identity;

nix::ioctl_write_int_bad!(set_loop_file, 0x4c00);
nix::ioctl_write_int_bad!(set_controlling_terminal, libc::TIOCSCTTY);
nix::ioctl_write_ptr_bad!(set_window_size, libc::TIOCSWINSZ, libc::winsize);
nix::ioctl_none_bad!(find_free_loop, 0x4c82);
nix::ioctl_write_ptr!(resize_ext4, b'f', 16, u64);
nix::ioctl_read_bad!(get_readable_bytes, libc::FIONREAD, libc::c_int);

/// Returns the device's path.
pub fn attach_loop(file: &str) -> Result<String> {
    // SAFETY: the descriptor is open, and there is no argument.
    let number = unsafe { find_free_loop(File::open("/dev/loop-control")?.as_raw_fd()) }?;
    let path = format!("/dev/loop{number}");
    let (device, file) = (File::open(&path)?, File::open(file)?);
    // SAFETY: both descriptors are open, and the argument is a number.
    unsafe { set_loop_file(device.as_raw_fd(), file.as_raw_fd()) }?;
    Ok(path)
}

/// Grows a mounted file system, in steps that each go through its journal.
pub fn grow_ext4(root: &str, blocks: u64) -> Result<()> {
    // SAFETY: the descriptor is open, and the kernel reads one u64.
    unsafe { resize_ext4(File::open(root)?.as_raw_fd(), &blocks) }?;
    Ok(())
}

pub fn resize_console(rows: u16, columns: u16) -> Result<()> {
    let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // Not our own descriptor, which a getty's hang-up ends.
    let console = File::open("/dev/console")?;
    // SAFETY: the descriptor is open, and the kernel reads one `winsize`.
    unsafe { set_window_size(console.as_raw_fd(), &size) }?;
    Ok(())
}

/// Returns whether this is the child. There must be no other thread.
pub fn fork() -> Result<bool> {
    assert_eq!(std::fs::read_dir("/proc/self/task")?.count(), 1);
    // SAFETY: with one thread, the child finds no lock held.
    Ok(matches!(unsafe { nix::unistd::fork() }?, ForkResult::Child))
}

pub fn change_root(command: &mut Command, root: &'static str) {
    // SAFETY: the hook makes only system calls, which are safe after a fork.
    unsafe { command.pre_exec(move || Ok(chroot(root).and_then(|()| chdir("/"))?)) };
}

pub fn run_as(command: &mut Command, Identity { user, group, groups, .. }: Identity) {
    let hook =
        move || Ok(setgroups(&groups).and_then(|()| setgid(group)).and_then(|()| setuid(user))?);
    // SAFETY: the hook makes only system calls, which are safe after a fork.
    unsafe { command.pre_exec(hook) };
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
pub fn console_shell(children: &Children) -> Result<Command> {
    let consoles = std::fs::read_to_string("/sys/class/tty/console/active")?;
    let name = consoles.split_whitespace().last().unwrap_or("console");
    let terminal = File::options().read(true).write(true).open(format!("/dev/{name}"))?;
    let mut shell = children.command(&["sh", "-l"]);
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
