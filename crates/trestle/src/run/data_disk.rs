//! The service VM's disk: an ext4 with the guests' images in one folder.
//!
//! Every change is made to a copy that then replaces the disk, so an interruption damages nothing.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use system_plan::system::Disk;

use super::state::{read_json, write_json};
use crate::host::process::{CommandOutcome, command};
use crate::status::{Step, say};

const BLOCK: u64 = 4096;
/// With this and a fixed time, the same imports always give the same new disk.
const UUID: &str = "74726573-746c-4520-a461-746120646973";
const SLACK: u64 = 256 << 20;

/// What is known of each image on the disk, kept beside it.
type Records = BTreeMap<String, Record>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    capacity: u64,
    /// The source as it was last looked at, if there was one.
    source: Option<Fingerprint>,
    /// False if the disk had an image of that name before the source turned up.
    is_imported: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Fingerprint {
    len: u64,
    modified: SystemTime,
}

impl Fingerprint {
    /// Of a file, or of all that is in a folder.
    fn of(path: &Path) -> Result<Self> {
        let mut all = Self { len: 0, modified: SystemTime::UNIX_EPOCH };
        for entry in walkdir::WalkDir::new(path) {
            let metadata = entry?.metadata()?;
            all.len += if path.is_dir() {
                metadata.len().next_multiple_of(BLOCK) + BLOCK
            } else {
                metadata.len()
            };
            all.modified = all.modified.max(metadata.modified()?);
        }
        Ok(all)
    }
}

/// The size of a file system that holds images of this total capacity.
pub fn size_for(capacity: u64) -> u64 {
    (capacity + capacity / 32 + SLACK).next_multiple_of(1 << 20)
}

/// Creates the disk if there is none, grows it if `disks` need that, and imports what is new.
pub fn prepare(file: &Path, disks: &[&Disk], reimport: bool) -> Result<()> {
    prepare_and(file, disks, reimport, || Ok(()))
}

/// The imports count as done only once `publish` has put the disk where it belongs.
pub fn prepare_and(
    file: &Path,
    disks: &[&Disk],
    reimport: bool,
    publish: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (records_file, exists) = (with_suffix(file, ".json"), file.exists());
    let before: Records =
        if exists { read_json(&records_file)?.unwrap_or_default() } else { Records::new() };
    let mut records = before.clone();
    let mut imports = Vec::new();
    for &disk in disks {
        let record = records.entry(disk.name.to_string()).or_default();
        record.capacity = record.capacity.max(disk.capacity);
        let Some(source) = &disk.source else { continue };
        let now = Fingerprint::of(source)?;
        if disk.format.is_none() {
            // The archive and the folder are both there for a moment.
            record.capacity = record.capacity.max(disk.capacity + 2 * now.len);
        }
        let now = Some(now);
        if imports.iter().any(|(name, _)| *name == disk.name.get_ref()) {
            continue;
        } else if reimport || record.source.is_none() {
            record.source = now;
            imports.push((disk.name.get_ref(), source));
        } else if record.source != now || !record.is_imported {
            report_not_imported(source);
        }
    }

    let size = size_for(records.values().map(|record| record.capacity).sum());
    if !exists || !imports.is_empty() || file.metadata()?.len() < size {
        let mut step = Step::begin("preparing the board's disk");
        let draft = Draft::begin(file, size, &mut step)?;
        for (name, source) in imports {
            let record = records.get_mut(name).expect("added above");
            record.is_imported = reimport || !draft.has(name)?;
            match record.is_imported {
                true => draft.import(name, source)?,
                false => report_not_imported(source),
            }
        }
        draft.commit(file)?;
    }
    publish()?;
    if records != before || !exists {
        write_json(&records_file, &records)?;
    }
    Ok(())
}

/// Copies one image out of the disk, to a file that must not exist yet.
pub fn export(file: &Path, name: &str, target: &Path) -> Result<()> {
    ensure!(target.symlink_metadata().is_err(), "{} exists already", target.display());
    ensure!(file.exists(), "there is no disk {} yet", file.display());
    let mut step = Step::begin(format_args!("exporting {name}"));
    let draft = Draft::begin(file, 0, &mut step)?;
    ensure!(draft.has(name)?, "{} has no image {name}", file.display());
    if draft.debugfs(&format!("cd {}", quoted(name))).is_ok() {
        fs::create_dir(draft.folder.join("dumped"))?;
        draft.debugfs(&format!("rdump {} dumped", quoted(name)))?;
        return command("mv")
            .arg("--")
            .arg(draft.folder.join("dumped").join(name))
            .arg(target)
            .run_in(&mut step);
    }
    draft.debugfs(&format!("dump {} dumped", quoted(name)))?;
    copy_sparse(&draft.folder.join("dumped"), target, &mut step)
}

fn report_not_imported(source: &Path) {
    say(format_args!(
        "{} has changed since the board got that disk; --reimport replaces the disk with it",
        source.display()
    ));
}

pub fn with_suffix(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn copy_sparse(from: &Path, to: &Path, step: &mut Step) -> Result<()> {
    command("cp").args(["--reflink=auto", "--sparse=always", "--"]).arg(from).arg(to).run_in(step)
}

/// A link stays a link, so that nothing outside the folder gets in.
fn pack(folder: &Path, archive: &Path) -> Result<()> {
    let mut archive = tar::Builder::new(File::create(archive)?);
    for entry in walkdir::WalkDir::new(folder).min_depth(1).sort_by_file_name() {
        let (entry, mut header) = (entry?, tar::Header::new_gnu());
        let (path, name, metadata) =
            (entry.path(), entry.path().strip_prefix(folder)?, entry.metadata()?);
        // Without times and owners, which differ between copies of a folder.
        header.set_metadata_in_mode(&metadata, tar::HeaderMode::Deterministic);
        header.set_mode(metadata.permissions().mode() & 0o777);
        match metadata.file_type() {
            kind if kind.is_symlink() => {
                archive.append_link(&mut header, name, path.read_link()?)?
            }
            kind if kind.is_dir() => archive.append_data(&mut header, name, std::io::empty())?,
            kind if kind.is_file() => archive.append_data(&mut header, name, File::open(path)?)?,
            _ => bail!("{} is not a file, a folder or a link", path.display()),
        }
    }
    Ok(archive.finish()?)
}

fn quoted(name: &str) -> String {
    format!("\"./{}\"", name.replace('"', "\"\""))
}

/// A private copy of the disk, in a folder that goes when this does.
struct Draft {
    folder: PathBuf,
    is_new: bool,
}

impl Draft {
    const DISK: &str = "disk";

    fn begin(original: &Path, size: u64, step: &mut Step) -> Result<Self> {
        let draft = Self { folder: with_suffix(original, ".draft"), is_new: !original.exists() };
        crate::host::cache::remove_folder(&draft.folder)?;
        fs::create_dir_all(&draft.folder)?;
        let disk = draft.folder.join(Self::DISK);
        if draft.is_new {
            File::create(&disk)?.set_len(size)?;
            // Inodes are all written now, so that the service VM has no work left to do.
            let options =
                format!("lazy_itable_init=0,lazy_journal_init=0,root_owner=0:0,hash_seed={UUID}");
            let mut mke2fs = draft.tool("mke2fs");
            mke2fs.args([
                "-t",
                "ext4",
                "-b",
                "4096",
                "-i",
                "65536",
                "-m",
                "0",
                "-L",
                "trestle-data",
            ]);
            mke2fs.args(["-U", UUID, "-E", &options, Self::DISK]).run_in(step)?;
            draft
                .tool("debugfs")
                .args(["-w", "-R", &format!("mkdir {}", Disk::FOLDER), Self::DISK])
                .run_in(step)?;
            return Ok(draft);
        }
        copy_sparse(original, &disk, step)?;
        // This also replays the journal of a run that was cut off. Status 1 means "repaired".
        let check = draft.tool("e2fsck").args(["-f", "-p", Self::DISK]).output()?;
        if !matches!(check.status.code(), Some(0 | 1)) {
            bail!(
                "{} needs e2fsck: {}",
                original.display(),
                String::from_utf8_lossy(&check.stdout)
            );
        }
        if disk.metadata()?.len() < size {
            File::options().write(true).open(&disk)?.set_len(size)?;
            draft.tool("resize2fs").arg(Self::DISK).run_in(step)?;
        }
        Ok(draft)
    }

    fn tool(&self, name: &str) -> std::process::Command {
        let mut tool = command(name);
        tool.current_dir(&self.folder).env("LC_ALL", "C");
        if self.is_new {
            tool.env("E2FSPROGS_FAKE_TIME", "1");
        }
        tool
    }

    /// debugfs always succeeds, so its complaints are the only sign of failure.
    fn debugfs(&self, request: &str) -> Result<()> {
        fs::write(self.folder.join("script"), format!("cd {}\n{request}\n", Disk::FOLDER))?;
        let output = self.tool("debugfs").args(["-w", "-f", "script", Self::DISK]).output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        let complaint =
            errors.lines().find(|line| !line.starts_with("debugfs ") && !line.is_empty());
        complaint.map_or(Ok(()), |complaint| bail!("{complaint}"))
    }

    fn has(&self, name: &str) -> Result<bool> {
        match self.debugfs(&format!("imap {}", quoted(name))) {
            Err(error) if error.to_string().contains("File not found") => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn import(&self, name: &str, source: &Path) -> Result<()> {
        say(format_args!("importing {}", source.display()));
        let link = self.folder.join("source");
        let name = &if source.is_dir() {
            pack(source, &link).with_context(|| format!("cannot read {}", source.display()))?;
            service_manifest::seed_of(name)
        } else {
            symlink(source.canonicalize()?, &link)?;
            name.into()
        };
        if self.has(name)? {
            self.debugfs(&format!("rm {}", quoted(name)))?;
        }
        let written = self.debugfs(&format!("write source {}", quoted(name)));
        written.with_context(|| format!("cannot import {}", source.display()))?;
        self.debugfs(&format!("set_inode_field {} mode 0100644", quoted(name)))?;
        Ok(fs::remove_file(link)?)
    }

    fn commit(self, target: &Path) -> Result<()> {
        File::open(self.folder.join(Self::DISK))?.sync_all()?;
        Ok(fs::rename(self.folder.join(Self::DISK), target)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.folder);
    }
}
