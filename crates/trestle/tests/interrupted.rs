//! A change to a data disk is whole or absent, whichever of its system calls fails or is its last.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use system_plan::{Board, System};
use trestle::host::process::{CommandOutcome, command};
use trestle::storage::{Choice, DataDisk, Reimport, Room};

/// Tells this program, when strace runs it, which folder to work in.
const WORKER: &str = "TRESTLE_TEST_FOLDER";
const CALLS: [&str; 6] =
    ["fsync", "/^rename", "/^unlink", "fallocate", "copy_file_range", "ftruncate"];
const SYSTEM: &str = "[service.io]\nmemory='64M'\n[vm.g]\nmemory='64M'\n\
                      device=[{type='block',image='kept'},{type='block',image='changed'}]";
const OLD: [u8; 8192] = [1; _];
const NEW: [u8; 4096] = [2; _];

fn open(folder: &Path) -> Result<(DataDisk, System)> {
    let disk = DataDisk::of_board(&folder.join("disk"), &Board::emulated("qemu-virt").unwrap());
    Ok((disk, System::parse("s", SYSTEM, Some(folder))?))
}

fn import(folder: &Path) -> Result<()> {
    let (disk, system) = open(folder)?;
    disk.prepare(&system, &Reimport::Changed, Room::ForEverything).map(drop)
}

fn stored(folder: &Path, name: &str) -> Result<Vec<u8>> {
    let ((disk, system), exports) = (open(folder)?, tempfile::tempdir()?);
    disk.export((&system, true), (name, Choice::WhatItsGuestSees), &exports.path().join("out"))?;
    Ok(fs::read(exports.path().join("out"))?)
}

/// Runs a reimport again and again, with the fault at each call in turn. `afterwards` gives the
/// folder as the next command would find it.
fn strike_each_call<T: AsRef<Path>>(
    (test, fault): (&str, &str),
    root: &Path,
    afterwards: impl Fn(&Path) -> Result<T>,
) -> Result<()> {
    if let Some(folder) = std::env::var_os(WORKER) {
        return import(folder.as_ref());
    }
    let (start, work) = (root.join("start"), root.join("work"));
    fs::create_dir(&start)?;
    ["kept", "changed"].iter().try_for_each(|name| fs::write(start.join(name), OLD))?;
    import(&start)?;
    fs::write(start.join("changed"), NEW)?;
    let mut outcomes = [0; 2];
    for call in CALLS {
        for nth in 1.. {
            _ = fs::remove_dir_all(&work);
            command("cp").args(["-a", "--sparse=always"]).args([&start, &work]).read()?;
            command("sync").arg("--file-system").arg(&work).read()?;
            let mut strace = command("strace");
            strace.args(["--follow-forks", "--detach-on=execve"]);
            strace.args([format!("--trace={call}"), format!("--inject={call}:{fault}:when={nth}")]);
            strace.arg(std::env::current_exe()?).env(WORKER, &work);
            let run =
                strace.args(["--include-ignored", "--test-threads=1", "--exact", test]).output()?;
            let trace = String::from_utf8_lossy(&run.stderr);

            let found = afterwards(&work)?;
            let [kept, changed] =
                ["kept", "changed"].map(|name| stored(found.as_ref(), name).unwrap());
            let is_right = changed == NEW || changed == OLD && !run.status.success();
            assert!(kept == OLD && is_right, "{call} number {nth}:\n{trace}");
            outcomes[usize::from(changed == NEW)] += 1;
            if !trace.contains("INJECTED") && !trace.contains("killed by") {
                break;
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > CALLS.len()), "{outcomes:?}");
    Ok(())
}

#[test]
fn a_full_disk_at_any_step_loses_nothing() -> Result<()> {
    let test = "a_full_disk_at_any_step_loses_nothing";
    strike_each_call(
        (test, "error=ENOSPC"),
        tempfile::tempdir()?.path(),
        |work| Ok(work.to_owned()),
    )
}

/// An ext4 in a file. A copy of that file has only what has been written through.
struct Mount {
    folder: tempfile::TempDir,
    work: PathBuf,
}

impl Mount {
    fn new(make: impl FnOnce(&Path) -> Result<String>) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (image, root) = (folder.path().join("image"), folder.path().join("root"));
        make(&image)?;
        fs::create_dir(&root)?;
        command("mount")
            .args(["-o", "loop,commit=600,noinit_itable"])
            .args([&image, &root])
            .read()?;
        Ok(Self { folder, work: root.join("work") })
    }
}

impl AsRef<Path> for Mount {
    fn as_ref(&self) -> &Path {
        &self.work
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        _ = command("umount").arg(self.folder.path().join("root")).read();
    }
}

#[test]
#[ignore = "it mounts loop devices"]
fn a_power_cut_at_any_step_loses_nothing() -> Result<()> {
    let test = "a_power_cut_at_any_step_loses_nothing";
    if let Some(folder) = std::env::var_os(WORKER) {
        return import(folder.as_ref());
    }
    let format =
        |image: &Path| command("mke2fs").args(["-qt", "ext4"]).arg(image).arg("256M").read();
    let host = Mount::new(format)?;
    let image = host.folder.path().join("image");
    let copy = |to: &Path| command("cp").arg("--sparse=always").arg(&image).arg(to).read();
    strike_each_call((test, "signal=KILL"), &host.folder.path().join("root"), |_| Mount::new(copy))
}
