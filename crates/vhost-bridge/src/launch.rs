//! Starting a backend, as its device's description says.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::unistd::geteuid;
use service_manifest::{self as manifest, Launch, Values, expand};

use crate::backend::{Backend, Daemon, Site, VhostNet, VhostVsock, storage_daemon};
use crate::storage;

pub fn launch(tap: Vec<File>, site: Site) -> Result<Box<dyn Backend>> {
    let stored = site.device.storage.as_ref().map(|it| storage::expose(it, site)).transpose()?;
    let values = values(stored.clone(), site);
    match &site.device.launch {
        Launch::VhostNet => VhostNet::open(tap, site.memory),
        Launch::VhostVsock { cid } => VhostVsock::open(expand(cid, &values).parse()?, site.memory),
        Launch::QemuStorageDaemon => {
            let image = storage::disk(site).zip(stored);
            let (disk, path) = image.context("qemu-storage-daemon needs an image")?;
            let daemon =
                manifest::Daemon { config_size: storage_daemon::CONFIG_SIZE, ..Default::default() };
            let command = storage_daemon::command(disk, &path, site)?;
            Daemon::launch(command, input(tap, site)?, daemon, site)
        }
        Launch::Daemon(daemon) => {
            let mut words = daemon.command.iter().map(|word| expand(word, &values));
            let mut command = Command::new(words.next().context("its command is empty")?);
            command.args(words);
            let mut daemon = daemon.clone();
            daemon.quirks.display = daemon.quirks.display.map(|path| expand(&path, &values));
            Daemon::launch(command, input(tap, site)?, daemon, site)
        }
    }
}

fn values(stored: Option<PathBuf>, site: Site) -> Values {
    let is_folder = storage::disk(site).is_none();
    let stored = stored.map(|path| (if is_folder { "folder" } else { "image" }, path));
    let paths = [("socket", site.socket()), ("run", site.folder())].into_iter().chain(stored);
    let mut values = site.device.values.clone();
    values.extend(paths.map(|(name, path)| (name.into(), path.display().to_string())));
    values.insert("user".into(), site.device.user.unwrap_or(geteuid().as_raw()).to_string());
    values
}

fn input(mut tap: Vec<File>, site: Site) -> Result<Stdio> {
    let lease = storage::disk(site).map(|_| storage::lease(site)).transpose()?;
    Ok(tap.pop().or(lease).map_or(Stdio::null(), Stdio::from))
}
