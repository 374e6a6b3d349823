//! Changing a data disk whole or not at all, in time and room that do not depend on its volumes.
//!
//! A *draft* is a copy of the disk with holes in place of the volumes' data. e2fsprogs changes the
//! draft, which then gets the name that makes it *pending*. From that moment the change counts:
//! whoever opens the disk next copies the draft over it, all but those holes.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statvfs::statvfs;
use system_plan::Size;
use volumes::{CATALOG_FILE, Catalog, VOLUME_FOLDER};

use super::DataDisk;
use super::contents::Contents;
use super::ext4::{FileKind, FileSystem, View};
use crate::host::cache::remove_folder;
use crate::host::files::{Scratch, mirror, sync_folder_of, with_suffix};
use crate::host::process::{CommandOutcome, command};
use crate::run::state::{read_json, write_json};
use crate::status::Step;

/// With this and a fixed time, the same imports always give the same new disk.
const UUID: &str = "74726573-746c-4520-a461-746120646973";
const DISK: &str = "disk";
const KEPT: &str = "kept.json";
const MIB: u64 = 1 << 20;
const JOURNAL_MIB: u64 = 32;

/// What is to be different.
pub(super) struct Edit {
    pub catalog: Catalog,
    /// From a path on the disk to the file to put there.
    pub new_files: Vec<(PathBuf, PathBuf)>,
    /// The least length of the file system.
    pub len: u64,
}

/// Where each large file's data is, from the start of the file system.
type Placement = Vec<(PathBuf, Vec<Range<u64>>)>;

impl DataDisk {
    fn pending(&self) -> PathBuf {
        with_suffix(&self.file, ".pending")
    }

    /// `old` is None for a new disk. The new files are deleted if they are in `scratch`.
    pub(super) fn edit(
        &self,
        old: Option<&Contents>,
        edit: &Edit,
        scratch: &Scratch,
    ) -> Result<()> {
        let mut step = Step::begin("preparing the board's disk");
        let mut draft = Draft { folder: scratch.path("draft"), is_new: old.is_none() };
        let mut left_out = old.map(placement).transpose()?.unwrap_or_default();
        loop {
            self.begin(&mut draft, old, &left_out, edit.len, &mut step)?;
            if draft.has_unmoved(&left_out)? {
                break;
            }
            // To grow a disk a thousandfold, resize2fs moves data, and so the draft must have it.
            left_out.clear();
        }
        draft.apply(edit)?;
        for (_, source) in edit.new_files.iter().filter(|it| it.1.starts_with(scratch.folder())) {
            fs::remove_file(source)?;
        }
        left_out.retain(|(file, _)| !edit.catalog.discarded.contains(file));
        draft.seal(&left_out, old.is_some() || self.start != 0)?;
        fs::rename(&draft.folder, self.pending())?;
        sync_folder_of(&self.file)?;
        self.finish_pending()
    }

    fn begin(
        &self,
        draft: &mut Draft,
        old: Option<&Contents>,
        left_out: &Placement,
        len: u64,
        step: &mut Step,
    ) -> Result<()> {
        remove_folder(&draft.folder)?;
        fs::create_dir(&draft.folder)?;
        let copy = File::create(draft.folder.join(DISK))?;
        let Some(old) = old else {
            copy.set_len(len)?;
            return draft.format(step);
        };
        let (disk, old_len) = (File::open(&self.file)?, old.files.len());
        copy.set_len(len.max(old_len))?;
        for gap in gaps(ranges(left_out), old_len) {
            mirror(&disk, self.start + gap.start..self.start + gap.end, &copy, gap.start)?;
        }
        check(draft.tool("e2fsck").args(["-f", "-p", DISK]), &self.file)?;
        if len > old_len {
            // The board zeroes the new inode tables, if it ever needs them.
            draft
                .tool("resize2fs")
                .env("RESIZE2FS_FORCE_LAZY_ITABLE_INIT", "1")
                .arg(DISK)
                .run_in(step)?;
        }
        Ok(())
    }

    /// Safe to repeat, as nothing else touches the disk until it has succeeded.
    pub(super) fn finish_pending(&self) -> Result<()> {
        let pending = self.pending();
        if pending.join(DISK).try_exists()? {
            self.merge(&pending).with_context(|| {
                format!("cannot finish a change to {}; the next command will", self.file.display())
            })?;
            sync_folder_of(&self.file)?;
        }
        if pending.try_exists()? {
            remove_folder(&pending)?;
            // Or it could come back after a power cut, and undo what a board has written since.
            sync_folder_of(&self.file)?;
        }
        Ok(())
    }

    fn merge(&self, pending: &Path) -> Result<()> {
        let kept: Vec<Range<u64>> = read_json(&pending.join(KEPT))?.context("a file is missing")?;
        if kept.is_empty() && self.start == 0 {
            return Ok(fs::rename(pending.join(DISK), &self.file)?);
        }
        if !kept.is_empty() && !self.file.try_exists()? {
            // The user has deleted the disk, to begin again.
            return Ok(());
        }
        let draft = File::open(pending.join(DISK))?;
        let mut options = File::options();
        let disk = options.read(true).write(true).create(true).truncate(false).open(&self.file)?;
        let len = draft.metadata()?.len();
        disk.set_len(disk.metadata()?.len().max(self.start + len))?;
        for gap in gaps(kept, len) {
            mirror(&draft, gap.clone(), &disk, self.start + gap.start)?;
        }
        disk.sync_all()?;
        fs::remove_file(pending.join(DISK))?;
        sync_folder_of(&pending.join(DISK))
    }

    /// In place, as Linux would. That too can be cut short and repeated.
    pub(super) fn replay_journal(&self) -> Result<()> {
        // e2fsck would take a full disk for a damaged file system.
        let host = statvfs(&self.file)?;
        ensure!(
            host.blocks_available() * host.fragment_size() >= JOURNAL_MIB * MIB,
            "this machine's disk that holds {} is full: recovery from the last stop needs {} free",
            self.file.display(),
            Size(JOURNAL_MIB * MIB)
        );
        // e2fsprogs takes what follows a `?` in a path for options.
        let scratch = Scratch::beside(&self.file)?;
        symlink(std::path::absolute(&self.file)?, scratch.path(DISK))?;
        let tool = |name: &str, options: &[&str]| {
            let mut tool = command(name);
            tool.current_dir(scratch.folder()).env("LC_ALL", "C").args(options);
            tool.arg(format!("{DISK}?offset={}", self.start));
            tool
        };
        let outcome = check(&mut tool("e2fsck", &["-p"]), &self.file);
        if outcome.is_ok() || self.start == 0 {
            return outcome;
        }
        // After a replay e2fsck opens the file again without the offset, and so cannot finish.
        let facts = tool("dumpe2fs", &["-h"]).read().unwrap_or_default();
        if !facts.lines().any(|line| line.split_whitespace().eq(["Journal", "start:", "0"])) {
            return outcome;
        }
        tool("debugfs", &["-w", "-R", "feature -needs_recovery"]).read()?;
        check(&mut tool("e2fsck", &["-f", "-p"]), &self.file)
    }
}

fn check(e2fsck: &mut Command, disk: &Path) -> Result<()> {
    const REPAIRED: i32 = 1;
    let output = e2fsck.output().context("cannot run e2fsck")?;
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let is_sound = matches!(output.status.code(), Some(0 | REPAIRED));
    ensure!(is_sound, "{} needs e2fsck: {report}", disk.display());
    Ok(())
}

fn placement(contents: &Contents) -> Result<Placement> {
    let volumes = [contents.catalog.volumes.clone(), contents.loose_uploads()?].concat();
    let successors = volumes.iter().filter_map(|volume| Some(&volume.successor.as_ref()?.file));
    let files = volumes.iter().map(|volume| &volume.file).chain(successors);
    place(&contents.files, files)
}

fn place<'a>(files: &FileSystem, paths: impl Iterator<Item = &'a PathBuf>) -> Result<Placement> {
    let mut placement = Placement::new();
    for path in paths {
        if let Some(inode) = files.find(path)?.filter(|inode| inode.kind == FileKind::File) {
            placement.push((path.clone(), files.data_blocks(&inode)?));
        }
    }
    Ok(placement)
}

fn ranges(placement: &Placement) -> Vec<Range<u64>> {
    placement.iter().flat_map(|(_, ranges)| ranges.clone()).collect()
}

/// What `ranges` leave of the first `len` bytes.
fn gaps(mut ranges: Vec<Range<u64>>, len: u64) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    let starts = [0].into_iter().chain(ranges.iter().map(|range| range.end));
    let ends = ranges.iter().map(|range| range.start).chain([len]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
}

struct Draft {
    folder: PathBuf,
    is_new: bool,
}

impl Draft {
    fn tool(&self, name: &str) -> Command {
        let mut tool = command(name);
        tool.current_dir(&self.folder).env("LC_ALL", "C");
        if self.is_new {
            tool.env("E2FSPROGS_FAKE_TIME", "1");
        }
        tool
    }

    fn format(&self, step: &mut Step) -> Result<()> {
        // Inodes are all written now, so that the service VM has no work left to do.
        let extended =
            format!("lazy_itable_init=0,lazy_journal_init=1,root_owner=0:0,hash_seed={UUID}");
        let mut mke2fs = self.tool("mke2fs");
        mke2fs.args("-t ext4 -b 4096 -i 262144 -m 0 -L trestle-data".split(' '));
        mke2fs.args(["-J", &format!("size={JOURNAL_MIB}")]);
        mke2fs.args(["-U", UUID, "-E", &extended, DISK]).run_in(step)
    }

    fn files(&self) -> Result<FileSystem> {
        FileSystem::open(View::of_file(File::open(self.folder.join(DISK))?, 0)?)
    }

    fn has_unmoved(&self, before: &Placement) -> Result<bool> {
        Ok(place(&self.files()?, before.iter().map(|(file, _)| file))? == *before)
    }

    /// Deletes the discarded files that it can. The board deletes discarded folders.
    fn apply(&self, edit: &Edit) -> Result<()> {
        let (files, mut script) = (self.files()?, Vec::new());
        let is_file =
            |path: &Path| Ok(files.find(path)?.is_some_and(|it| it.kind == FileKind::File));
        if files.find(VOLUME_FOLDER.as_ref())?.is_none() {
            script.push(format!(
                "mkdir {VOLUME_FOLDER}\nset_inode_field {VOLUME_FOLDER} mode 040700"
            ));
        }
        let catalog = (CATALOG_FILE.into(), self.folder.join(CATALOG_FILE));
        fs::write(&catalog.1, edit.catalog.to_json()?)?;
        let written: Vec<_> = edit.new_files.iter().chain([&catalog]).collect();
        for file in edit.catalog.discarded.iter().chain(written.iter().map(|(file, _)| file)) {
            let is_there: Result<bool> = is_file(file);
            script.extend(is_there?.then(|| in_its_folder("rm", file)));
        }
        for (number, (file, source)) in written.into_iter().enumerate() {
            symlink(source.canonicalize()?, self.folder.join(number.to_string()))?;
            script.push(in_its_folder(&format!("write {number}"), file));
            script.push(in_its_folder("set_inode_field", file) + " mode 0100600");
        }
        self.debugfs(&script.join("\n"))?;
        self.tool("e2fsck")
            .args(["-f", "-n", DISK])
            .read()
            .context("the draft is damaged")
            .map(drop)
    }

    /// debugfs always succeeds, so its complaints are the only sign of failure.
    fn debugfs(&self, script: &str) -> Result<()> {
        fs::write(self.folder.join("script"), format!("{script}\n"))?;
        let output = self.tool("debugfs").args(["-w", "-f", "script", DISK]).output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        let is_complaint = |line: &&str| !line.starts_with("debugfs ") && !line.is_empty();
        if let Some(complaint) = errors.lines().find(is_complaint) {
            bail!("cannot write the board's disk: {complaint}");
        }
        ensure!(output.status.success(), "debugfs ended with {}", output.status);
        Ok(())
    }

    /// Makes it last, once it is sure that there is room to finish.
    fn seal(&self, kept: &Placement, will_be_copied: bool) -> Result<()> {
        let disk = File::open(self.folder.join(DISK))?;
        disk.sync_all()?;
        let (host, needed) = (statvfs(&self.folder)?, disk.metadata()?.blocks() * 512);
        ensure!(
            !will_be_copied || host.blocks_available() * host.fragment_size() >= needed,
            "no space is left on this machine's disk: the change needs {} more",
            Size(needed.next_multiple_of(MIB))
        );
        write_json(&self.folder.join(KEPT), &ranges(kept))
    }
}

fn in_its_folder(request: &str, file: &Path) -> String {
    let quoted = |path: &Path| format!("\"{}\"", path.display().to_string().replace('"', "\"\""));
    let folder = Path::new("/").join(file.parent().unwrap_or(file));
    let name = Path::new(".").join(file.file_name().unwrap_or_default());
    format!("cd {}\n{request} {}", quoted(&folder), quoted(&name))
}
