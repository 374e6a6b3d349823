//! Images on the service VM's disk, and the block devices that serve them.

use std::fs::{self, File};
use std::io::{self, Write, stdout};
use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use service_manifest::{
    BRIDGE_MANIFEST, DeviceRequest, DeviceStatus, DiskChange, IMAGE_DIRECTORY, RUN_DIRECTORY,
    ServedDevice, Size, Storage,
};

use crate::guest::Guest;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a disk another image, from now on
    Attach {
        /// GUEST.NUMBER
        disk: String,
        /// A relative path is in /data/images
        image: PathBuf,
    },
    /// Make a disk larger
    Resize {
        /// GUEST.NUMBER
        disk: String,
        size: Size,
    },
    /// Save standard input as a new file in /data/images
    Put { name: String },
    /// Delete a file in /data/images that no disk is using
    Remove { name: String },
}

pub fn ask(label: &str, request: &DeviceRequest) -> Result<DeviceStatus> {
    let socket = DeviceRequest::socket(Path::new(RUN_DIRECTORY), label);
    let stream = UnixStream::connect(socket)
        .with_context(|| format!("this service VM is not serving {label}"))?;
    serde_json::to_writer(&stream, request)?;
    stream.shutdown(Shutdown::Write)?;
    let reply: Result<DeviceStatus, String> = serde_json::from_reader(stream)?;
    reply.map_err(Error::msg).context(label.to_owned())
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

/// Fails if any disk but `except` has this file, or would get it back from the system file.
fn check_unused(file: &Path, except: &str) -> Result<()> {
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    let devices: Vec<ServedDevice> =
        fs::read(BRIDGE_MANIFEST).map_or(Ok(Vec::new()), |json| serde_json::from_slice(&json))?;
    for device in devices.iter().filter(|device| device.label != except) {
        let Some(Storage::Image(declared)) = &device.storage else { continue };
        let images =
            [Some(declared.path.clone()), ask(&device.label, &DeviceRequest::Status)?.image];
        if images.iter().flatten().any(|image| identity(image) == identity(file)) {
            bail!("{} belongs to {}", file.display(), device.label);
        }
    }
    Ok(())
}

fn in_directory(name: &str) -> Result<PathBuf> {
    ensure!(
        !name.is_empty() && !name.contains('/') && !name.starts_with('.'),
        "`{name}` is not a plain file name"
    );
    Ok(Path::new(IMAGE_DIRECTORY).join(name))
}

/// The file gets its name only when it is whole.
fn put(target: &Path) -> Result<()> {
    ensure!(!target.exists(), "{} exists already", target.display());
    ensure!(
        Path::new(IMAGE_DIRECTORY).parent().is_some_and(Path::exists),
        "this service VM has no disk"
    );
    fs::create_dir_all(IMAGE_DIRECTORY)?;
    let mut file = tempfile::NamedTempFile::new_in(IMAGE_DIRECTORY)?;
    io::copy(&mut io::stdin(), &mut file)?;
    file.as_file().sync_all()?;
    file.persist_noclobber(target)?;
    Ok(File::open(IMAGE_DIRECTORY)?.sync_all()?)
}

impl Command {
    pub fn run(self, as_json: bool) -> Result<()> {
        let existing =
            |path: PathBuf| path.canonicalize().with_context(|| path.display().to_string());
        match self {
            Self::Attach { disk, image } => {
                let image = existing(Path::new(IMAGE_DIRECTORY).join(image))?;
                check_unused(&image, &disk)?;
                change(&disk, DiskChange::Attach(image), as_json)
            }
            Self::Resize { disk, size } => change(&disk, DiskChange::Grow(size.0), as_json),
            Self::Put { name } => put(&in_directory(&name)?),
            Self::Remove { name } => {
                let file = in_directory(&name)?;
                check_unused(&existing(file.clone())?, "")?;
                Ok(fs::remove_file(file)?)
            }
        }
    }
}
