//! What is on the service VM's disk, and the block devices that serve it.

use std::fs;
use std::io::{Write, stdout};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use service_manifest::{
    DeviceRequest, DeviceStatus, DiskChange, IMAGE_DIRECTORY, Listed, Listing, RUN_DIRECTORY, Size,
    VOLUME_MANIFEST,
};
use store::Store;
use volumes::{Declared, Id};

use crate::guest::Guest;
use crate::put;

const BRIDGE_LIMIT: Duration = Duration::from_secs(60);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the disks, folders and files that the board keeps
    Disks,
    /// Give a stopped guest's disk another image, from now on
    Attach {
        /// GUEST.NUMBER
        disk: String,
        /// A relative path is in /data/images
        image: PathBuf,
    },
    /// Give a stopped guest's disk its own image again
    Detach {
        /// GUEST.NUMBER
        disk: String,
    },
    /// Make a disk larger
    Resize {
        /// GUEST.NUMBER
        disk: String,
        size: Size,
    },
    /// Save standard input as a new file in /data/images
    Put(put::Arguments),
    /// Delete a file in /data/images that no disk is using
    Remove {
        name: String,
        /// Delete a disk or folder that the system file no longer names, and not a file
        #[arg(long)]
        unused: bool,
    },
}

pub fn ask(label: &str, request: &DeviceRequest) -> Result<DeviceStatus> {
    let socket = DeviceRequest::socket(Path::new(RUN_DIRECTORY), label);
    let stream = UnixStream::connect(socket)
        .ok()
        .with_context(|| format!("this service VM serves no device {label}"))?;
    serde_json::to_writer(&stream, request)?;
    stream.shutdown(Shutdown::Write)?;
    let reply: Result<DeviceStatus, String> = serde_json::from_reader(stream)?;
    reply.map_err(Error::msg).context(label.to_owned())
}

/// For when the bridge may still be starting.
pub fn ask_patiently(label: &str, request: &DeviceRequest) -> Result<()> {
    let begun = Instant::now();
    while ask(label, &DeviceRequest::Status).is_err() && begun.elapsed() < BRIDGE_LIMIT {
        std::thread::sleep(Duration::from_millis(20));
    }
    ask(label, request).map(drop)
}

fn change(label: &str, change: DiskChange, as_json: bool) -> Result<()> {
    Guest::named(
        label.rsplit_once('.').context("name a disk as GUEST.NUMBER, such as guest.0")?.0,
    )?;
    let status = ask(label, &DeviceRequest::Change(change))?;
    if as_json {
        writeln!(stdout(), "{}", serde_json::to_string(&status)?)?;
    }
    Ok(())
}

fn system() -> Result<Vec<Declared>> {
    Ok(serde_json::from_slice(&fs::read(VOLUME_MANIFEST).context("this service VM has no disk")?)?)
}

fn list(store: &Store, as_json: bool) -> Result<()> {
    let (system, catalog) = (system()?, store.catalog()?);
    // One whose file is gone is listed too, so that it can be removed.
    let len = |file: &Path| store.path(file).metadata().map_or(0, |found| found.len());
    let volumes = catalog.volumes.iter();
    let volumes = volumes.map(|it| Listed::volume(it, len(&it.file), &catalog, &system));
    let uploads = store.loose_uploads()?.into_iter();
    let uploads = uploads.map(|file| Listed::upload(&Id::Upload(file.clone()), len(&file)));
    let listing = Listing::of(volumes.chain(uploads).collect());
    if as_json {
        return Ok(writeln!(stdout(), "{}", serde_json::to_string(&listing)?)?);
    }
    Ok(writeln!(stdout(), "{listing}{} MiB are spare.", store.spare_bytes()? >> 20)?)
}

/// A qcow2 image keeps its name once it has been converted, but has no file there.
fn find_image(image: &Path, store: &Store) -> Result<PathBuf> {
    let path = Path::new(IMAGE_DIRECTORY).join(image);
    let is_known = store.catalog()?.volumes.iter().any(|volume| match &volume.id {
        Id::Upload(file) => store.path(file) == path,
        Id::Named(_) => false,
    });
    if is_known {
        Ok(path)
    } else {
        path.canonicalize().with_context(|| path.display().to_string())
    }
}

impl Command {
    pub fn run(self, as_json: bool) -> Result<()> {
        let store = Store::default();
        match self {
            Self::Disks => list(&store, as_json),
            Self::Attach { disk, image } => {
                change(&disk, DiskChange::Attach(Some(find_image(&image, &store)?)), as_json)
            }
            Self::Detach { disk } => change(&disk, DiskChange::Attach(None), as_json),
            Self::Resize { disk, size } => change(&disk, DiskChange::Grow(size.0), as_json),
            Self::Put(arguments) => arguments.run(&store),
            Self::Remove { name, unused: false } => store.remove_upload(&name),
            Self::Remove { name, unused: true } => {
                store.remove_volume(&name.parse().map_err(Error::msg)?, &system()?)
            }
        }
    }
}
