//! The built-in root file system: Debian's packages, then our files, then a writable layer in RAM.

use std::fs::{self, File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount, umount};
use nix::unistd::{chdir, chroot, dup2_stderr, dup2_stdin, dup2_stdout};
use service_manifest::{BUILT_IN_ROOT, FILES_LAYER, INSTALLED_LAYER, PACKAGES_LAYER, USER_FILES};

pub const NONE: Option<&str> = None;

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

/// Mounts `layers`, from the highest, under a writable one in RAM.
pub fn mount_overlay(layers: &[&str], changes: &str, target: &str) -> Result<()> {
    mount_virtual("tmpfs", changes)?;
    ["upper", "work"].iter().try_for_each(|name| fs::create_dir(format!("{changes}/{name}")))?;
    let lower = layers.join(":");
    let options = format!("lowerdir={lower},upperdir={changes}/upper,workdir={changes}/work");
    mount_new("root", target, "overlay", MsFlags::MS_NOATIME, &options)
}

/// Leaves the initramfs, as sandboxed backends cannot `pivot_root` out of one.
pub fn enter() -> Result<UserFiles> {
    mount_virtual("devtmpfs", "/dev")?;
    let console = File::options().read(true).write(true).open("/dev/console")?;
    dup2_stdin(&console).and(dup2_stdout(&console)).and(dup2_stderr(&console))?;

    let user_files = UserFiles(File::open(USER_FILES).ok());
    let mut layers = vec![FILES_LAYER];
    for (image, folder) in [(INSTALLED_LAYER, "/installed"), (PACKAGES_LAYER, "/packages")] {
        if fs::exists(image)? {
            let device = crate::sys::attach_loop(image)?;
            mount_new(&device, folder, "squashfs", MsFlags::MS_RDONLY, "")?;
            layers.push(folder);
        }
    }
    mount_overlay(&layers, "/changes", "/new-root")?;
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
    // Packages have made folders there, which their programs may lack the right to make.
    let run_folders = folders_in("/run".as_ref())?;
    mount_new("tmpfs", "/run", "tmpfs", MsFlags::empty(), "mode=755")?;
    for (folder, found) in run_folders {
        fs::create_dir(&folder)?;
        chown(&folder, Some(found.uid()), Some(found.gid()))?;
        fs::set_permissions(&folder, found.permissions())?;
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    Ok(user_files)
}

/// Each comes before those inside it.
fn folders_in(folder: &Path) -> Result<Vec<(PathBuf, Metadata)>> {
    let mut folders = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            folders.push((entry.path(), entry.metadata()?));
            folders.extend(folders_in(&entry.path())?);
        }
    }
    Ok(folders)
}

/// Their folder in the initramfs, which has no path once that is left.
pub struct UserFiles(Option<File>);

impl UserFiles {
    pub fn move_into_root(self) -> Result<()> {
        let Some(folder) = &self.0 else { return Ok(()) };
        move_contents(format!("/proc/self/fd/{}", folder.as_raw_fd()).as_ref(), "/".as_ref())
    }
}

/// A folder that `to` has already, or has a link to, stays as it is.
fn move_contents(from: &Path, to: &Path) -> Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (old, new, kind) = (entry.path(), to.join(entry.file_name()), entry.file_type()?);
        let named = || new.display().to_string();
        if kind.is_dir() {
            fs::create_dir_all(&new).with_context(named)?;
            move_contents(&old, &new)?;
            continue;
        }
        make_way(&new).with_context(named)?;
        let made = match kind.is_symlink() {
            true => symlink(old.read_link()?, &new),
            false => fs::copy(&old, &new).map(drop),
        };
        made.with_context(named)?;
        fs::remove_file(old)?;
    }
    Ok(())
}

/// Removes any file or link, so that a new file does not go where a link leads.
pub fn make_way(path: &Path) -> std::io::Result<()> {
    path.symlink_metadata().map_or(Ok(()), |_| fs::remove_file(path))
}

/// Leaves every disk clean, whoever mounted it.
pub fn unmount_disks() {
    let mounts = fs::read_to_string("/proc/mounts").unwrap_or_default();
    let disks = mounts.lines().rev().filter(|line| line.starts_with("/dev/"));
    let targets = disks.filter_map(|line| line.split(' ').nth(1));
    // An application's root is on a read-only disk there, and stays in use.
    for target in targets.filter(|target| !target.starts_with(BUILT_IN_ROOT)) {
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
