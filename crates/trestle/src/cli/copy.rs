//! `cp`: files travel as a tar archive, which the built-in BusyBox reads or writes in the VM.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use console_wire::agent::Program;

use super::{StateArgument, SystemArgument};
use crate::host::files::Scratch;
use crate::run::control::{Remote, Route};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    system: SystemArgument,
    #[command(flatten)]
    state: StateArgument,
    /// A file or a folder: PATH, or VM:PATH
    source: PathBuf,
    /// Its new path, or a folder to put it in: PATH, or VM:PATH
    target: PathBuf,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let state_folder = &self.state.folder(&self.system);
        let remote = |vm| Remote { state_folder, vm };
        match (in_vm(&self.source), in_vm(&self.target)) {
            (None, Some((vm, target))) => upload(&self.source, remote(vm), &target),
            (Some((vm, source)), None) => download(remote(vm), &source, &self.target),
            (Some((from, source)), Some((to, target))) => {
                let stop = tempfile::tempdir()?;
                download(remote(from), &source, stop.path())?;
                upload(&stop.path().join(name_of(&source)?), remote(to), &target)
            }
            (None, None) => bail!("write the source or the target as VM:PATH"),
        }
    }
}

/// As with scp, a `/` before the colon makes it a path here. One there is from root's home.
fn in_vm(place: &Path) -> Option<(&str, PathBuf)> {
    let mut parts = place.as_os_str().as_bytes().splitn(2, |byte| *byte == b':');
    let vm = str::from_utf8(parts.next()?).ok().filter(|vm| !vm.contains('/'))?;
    Some((vm, Path::new("/root").join(OsStr::from_bytes(parts.next()?))))
}

fn name_of(path: &Path) -> Result<&OsStr> {
    path.file_name().with_context(|| format!("{} does not end in a name", path.display()))
}

fn names_a_folder(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}

/// Returns the status, and what it has complained of.
fn try_busybox(
    remote: Remote,
    words: &[&dyn AsRef<OsStr>],
    input: impl Read + Send + 'static,
    output: &mut (dyn Write + Send),
) -> Result<(u8, String)> {
    let route = if words[0].as_ref() == "tar" { Route::Network } else { Route::SerialLine };
    let words = words.iter().map(|word| word.as_ref().as_bytes().into()).collect();
    let mut errors = Vec::new();
    let status = remote.run((Program::BusyBox(words), route), input, output, &mut errors)?;
    Ok((status, String::from_utf8_lossy(&errors).trim().replace(char::is_control, " ")))
}

fn busybox(
    remote: Remote,
    words: &[&dyn AsRef<OsStr>],
    input: impl Read + Send + 'static,
    output: &mut (dyn Write + Send),
) -> Result<()> {
    let (status, errors) = try_busybox(remote, words, input, output)?;
    ensure!(status == 0, "{}: {errors}", remote.vm);
    Ok(())
}

/// Each file takes its place only once all have arrived.
fn upload(source: &Path, remote: Remote, target: &Path) -> Result<()> {
    let real =
        source.canonicalize().with_context(|| format!("cannot read {}", source.display()))?;
    let is_folder =
        try_busybox(remote, &[&"test", &"-d", &target], io::empty(), &mut io::sink())?.0 == 0;
    ensure!(
        is_folder || !names_a_folder(target),
        "{} has no folder {}",
        remote.vm,
        target.display()
    );
    let name = name_of(source).or_else(|_| name_of(&real))?;
    let target = if is_folder { target.join(name) } else { target.into() };

    let mut archive = tar::Builder::new(BufWriter::new(tempfile::tempfile()?));
    archive.follow_symlinks(false);
    archive.sparse(false);
    let draft = PathBuf::from(format!(".trestle-cp-{}", std::process::id()));
    let packed = match real.is_dir() {
        true => archive.append_dir_all(&draft, &real),
        false => archive.append_path_with_name(&real, &draft),
    };
    packed.with_context(|| format!("cannot read {}", source.display()))?;
    let mut archive = archive.into_inner()?.into_inner()?;
    archive.rewind()?;

    let (folder, draft) = (target.parent().unwrap_or(&target), target.with_file_name(draft));
    let quietly =
        |words: &[&dyn AsRef<OsStr>]| busybox(remote, words, io::empty(), &mut io::sink());
    let unpacked =
        busybox(remote, &[&"tar", &"-xof", &"-", &"-C", &folder], archive, &mut io::sink());
    let outcome = unpacked.and_then(|()| match real.is_dir() {
        // Links, so that it joins a folder that is there already, and takes no more room.
        true => quietly(&[&"cp", &"-aflT", &draft, &target]),
        false => quietly(&[&"mv", &"-fT", &draft, &target]),
    });
    let has_leftovers = outcome.is_err() || real.is_dir();
    outcome.and(if has_leftovers { quietly(&[&"rm", &"-rf", &draft]) } else { Ok(()) })
}

/// The VM chooses the archive's contents, so it is unpacked in a folder of its own.
fn download(remote: Remote, source: &Path, target: &Path) -> Result<()> {
    ensure!(target.is_dir() || !names_a_folder(target), "there is no folder {}", target.display());
    let target = if target.is_dir() { target.join(name_of(source)?) } else { target.into() };
    let mut real = Vec::new();
    busybox(remote, &[&"realpath", &source], io::empty(), &mut real)?;
    let real = Path::new(OsStr::from_bytes(real.strip_suffix(b"\n").unwrap_or(&real)));

    let (scratch, name) = (Scratch::beside(&target)?, name_of(real)?);
    let mut archive =
        File::options().read(true).write(true).create_new(true).open(scratch.path("tar"))?;
    let (folder, member) = (real.parent().unwrap_or(real), Path::new(".").join(name));
    busybox(remote, &[&"tar", &"-cf", &"-", &"-C", &folder, &member], io::empty(), &mut archive)?;
    archive.rewind()?;
    tar::Archive::new(io::BufReader::new(archive)).unpack(scratch.path("files"))?;
    let copy = scratch.path("files").join(name);
    ensure!(!copy.symlink_metadata()?.is_symlink(), "{} has sent a link", remote.vm);
    ensure!(!target.is_dir(), "the folder {} exists already", target.display());
    fs::rename(copy, &target).with_context(|| format!("cannot write {}", target.display()))
}
