//! What devices keep on their service VM's disk: images, and shared folders.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use service_manifest::{ImageFormat, RequestLimit};
use toml::Spanned;

use super::file;
use crate::error::Source;
use crate::{Error, Size};

const SECTOR: u64 = 512;
const QCOW2_MAGIC: &[u8] = b"QFI\xfb";
const DEFAULT_FOLDER_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug)]
pub struct Disk {
    /// The file's name on the service VM's disk.
    pub name: Spanned<String>,
    /// None for a folder.
    pub format: Option<ImageFormat>,
    pub size: Option<u64>,
    /// The file to import, if there is one.
    pub source: Option<PathBuf>,
    /// The larger of `size` and what the import holds.
    pub capacity: u64,
    pub read_only: bool,
}

impl Disk {
    /// The folder of all images and shared folders, from the root of the data partition.
    pub const FOLDER: &str = "disks";
    /// Keeps a full queue inside the pool: 128 requests of 128 KiB, and their headers.
    pub const WINDOW_LIMIT: RequestLimit = RequestLimit { segments: 32, segment_bytes: 4096 };
}

/// The last part of `path`, and the file on this machine to import, if there is one.
fn locate(
    source: &Source,
    path: &Spanned<String>,
    folder: Option<&Path>,
) -> Result<(Spanned<String>, Option<PathBuf>), Error> {
    let name = Path::new(path.get_ref()).file_name().and_then(|name| name.to_str());
    let Some(name) = name.filter(|name| name.len() <= 200 && !name.contains(char::is_control))
    else {
        return Err(source.at(path, "the path must end in a name of at most 200 bytes"));
    };
    let import = folder.map(|folder| folder.join(path.get_ref()));
    Ok((Spanned::new(path.span(), name.into()), import.filter(|it| it.symlink_metadata().is_ok())))
}

pub(super) fn read_share(
    source: &Source,
    table: &file::Device,
    folder: Option<&Path>,
) -> Result<Disk, Error> {
    let Some(path) = &table.folder else {
        return Err(source.at(&table.r#type, "this device needs `folder`, a folder's name"));
    };
    let (name, import) = locate(source, path, folder)?;
    if let Some(import) = import.as_ref().filter(|import| !import.is_dir()) {
        return Err(source.at(path, format!("{} is not a folder", import.display())));
    }
    Ok(Disk {
        name,
        format: None,
        size: None,
        source: import,
        capacity: table.size.as_ref().map_or(DEFAULT_FOLDER_BYTES, |size| size.get_ref().0),
        read_only: file::value(&table.read_only),
    })
}

pub(super) fn read_disk(
    source: &Source,
    table: &file::Device,
    folder: Option<&Path>,
) -> Result<Disk, Error> {
    let Some(image) = &table.image else {
        return Err(source.at(&table.r#type, "this device needs `image`, a file name"));
    };
    let (name, import) = locate(source, image, folder)?;
    let is_qcow2 = name.get_ref().to_lowercase().ends_with(".qcow2");
    let size = table.size.as_ref().map(|size| size.get_ref().0.next_multiple_of(SECTOR));
    let imported_size = match &import {
        Some(path) => inspect_image(path, is_qcow2)
            .map_err(|problem| source.at(image, format!("{}: {problem}", path.display())))?,
        None if size.is_some() => 0,
        None => {
            return Err(source.at(image, format!("no file {image}, and no `size` to create it")));
        }
    };
    Ok(Disk {
        name,
        format: Some(if is_qcow2 { ImageFormat::Qcow2 } else { ImageFormat::Raw }),
        size,
        source: import,
        capacity: imported_size.max(size.unwrap_or(0)),
        read_only: file::value(&table.read_only),
    })
}

/// Returns the size of the disk that the image holds, if it is what its name says.
fn inspect_image(path: &Path, is_qcow2: bool) -> Result<u64, String> {
    let metadata = path.metadata().map_err(|error| error.to_string())?;
    if !metadata.is_file() {
        return Err("it is not a regular file".into());
    }
    let mut header = Vec::new();
    File::open(path)
        .and_then(|file| file.take(32).read_to_end(&mut header))
        .map_err(|error| error.to_string())?;
    let field = |index: usize| header.as_chunks().0.get(index).copied().map(u64::from_be_bytes);
    match (is_qcow2, header.starts_with(QCOW2_MAGIC)) {
        (true, false) => Err("it is not a qcow2 image".into()),
        (false, true) => Err("it is a qcow2 image, so its name must end in .qcow2".into()),
        (true, true) if field(1) != Some(0) => {
            Err("it has a backing file; flatten it with `qemu-img convert`".into())
        }
        (true, true) => {
            field(3).map(|size| size.max(metadata.len())).ok_or("it is cut short".into())
        }
        (false, false) if metadata.len() == 0 || !metadata.len().is_multiple_of(SECTOR) => {
            Err(format!("its size, {}, is not a whole number of sectors", Size(metadata.len())))
        }
        (false, false) => Ok(metadata.len()),
    }
}
