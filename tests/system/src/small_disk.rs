//! A file system on this machine that a test can fill. Only the commands that enter it see it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::unistd::geteuid;
use trestle::host::process::{Background, command, join_namespaces};

use crate::script;

const SIZE: &str = "256m";
const FILLER: &str = "filler";

pub struct SmallDisk {
    pub folder: PathBuf,
    holder: Background,
}

impl SmallDisk {
    pub fn check_allowed() -> Result<()> {
        Self::mount(tempfile::tempdir()?.path()).map(drop)
    }

    pub fn mount(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let mut unshare = command("unshare");
        unshare.args((!geteuid().is_root()).then_some("--map-root-user"));
        unshare.args(["--mount", "sh", "-c", &script!("hold-small-disk", folder.display(), SIZE)]);
        let mut holder = Background(unshare.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?);
        let mut said = String::new();
        BufReader::new(holder.0.stdout.take().context("no pipe")?).read_line(&mut said)?;
        if said.is_empty() {
            holder.0.stderr.take().context("no pipe")?.read_to_string(&mut said)?;
            bail!("this machine does not allow a tmpfs in a mount namespace: {}", said.trim());
        }
        Ok(Self { folder: folder.canonicalize()?, holder })
    }

    /// `command` then starts in the root folder.
    pub fn enter(&self, command: &mut Command) -> Result<()> {
        let kinds: &[&str] = if geteuid().is_root() { &["mnt"] } else { &["user", "mnt"] };
        let open = |kind| File::open(format!("/proc/{}/ns/{kind}", self.holder.0.id()));
        join_namespaces(command, kinds.iter().map(open).collect::<Result<_, _>>()?);
        Ok(())
    }

    /// Where this process finds a file of the small disk.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.holder.0.id(), self.folder.display()).into()
    }

    pub fn fill(&self) -> Result<()> {
        let (mut filler, bytes) = (File::create(self.path(FILLER))?, vec![1; 1 << 20]);
        loop {
            match filler.write_all(&bytes) {
                Err(error) if error.kind() == ErrorKind::StorageFull => return Ok(()),
                written => written?,
            }
        }
    }

    pub fn make_room(&self) -> Result<()> {
        Ok(fs::remove_file(self.path(FILLER))?)
    }
}
