//! The root file system: Debian's packages, then our files, then a writable layer in RAM.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount, umount};
use nix::unistd::{chdir, chroot, dup2_stderr, dup2_stdin, dup2_stdout};
use service_manifest::{FILES_LAYER, PACKAGES_LAYER};

const NONE: Option<&str> = None;

pub fn mount_new(
    source: &str,
    target: &str,
    kind: &str,
    flags: MsFlags,
    options: &str,
) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(Some(source), target, Some(kind), flags, Some(options)).with_context(|| target.to_owned())
}

fn mount_virtual(kind: &str, target: &str) -> Result<()> {
    mount_new(kind, target, kind, MsFlags::empty(), "")
}

/// Leaves the initramfs, as sandboxed backends cannot `pivot_root` out of one.
pub fn enter() -> Result<()> {
    mount_virtual("devtmpfs", "/dev")?;
    let console = File::options().read(true).write(true).open("/dev/console")?;
    dup2_stdin(&console).and(dup2_stdout(&console)).and(dup2_stderr(&console))?;

    fs::create_dir("/packages")?;
    if fs::exists(PACKAGES_LAYER)? {
        crate::sys::attach_loop("/dev/loop0", PACKAGES_LAYER)?;
        mount_new("/dev/loop0", "/packages", "squashfs", MsFlags::MS_RDONLY, "")?;
    }
    mount_virtual("tmpfs", "/changes")?;
    ["/changes/upper", "/changes/work"].iter().try_for_each(fs::create_dir)?;
    let layers =
        format!("lowerdir={FILES_LAYER}:/packages,upperdir=/changes/upper,workdir=/changes/work");
    mount_new("root", "/new-root", "overlay", MsFlags::MS_NOATIME, &layers)?;
    chdir("/new-root")?;
    mount(Some("."), "/", NONE, MsFlags::MS_MOVE, NONE)?;
    chroot(".")?;

    fs::create_dir_all("/root")?;
    [
        ("devtmpfs", "/dev"),
        ("devpts", "/dev/pts"),
        ("tmpfs", "/dev/shm"),
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("tmpfs", "/tmp"),
    ]
    .into_iter()
    .try_for_each(|(kind, target)| mount_virtual(kind, target))?;
    mount_new("tmpfs", "/run", "tmpfs", MsFlags::empty(), "mode=755")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Leaves every disk clean, whoever mounted it.
pub fn unmount_disks() {
    let mounts = fs::read_to_string("/proc/mounts").unwrap_or_default();
    let disks = mounts.lines().rev().filter(|line| line.starts_with("/dev/"));
    for target in disks.filter_map(|line| line.split(' ').nth(1)) {
        let target = target.replace("\\040", " ");
        // Linux closes the files of a dead process's io_uring later, in a worker.
        let begun = Instant::now();
        let mut result = umount(target.as_str());
        while result == Err(Errno::EBUSY) && begun.elapsed() < crate::EXIT_LIMIT {
            std::thread::sleep(Duration::from_millis(10));
            result = umount(target.as_str());
        }
        if let Err(error) = result {
            eprintln!("init: cannot unmount {target}: {error}");
        }
    }
}
