//! What devices keep on their service VM's disk: images, and shared folders.

use std::fs::File;
use std::path::{Path, PathBuf};

use service_manifest::{ImageFormat, qcow2};
use toml::Spanned;

use super::device::Table;
use crate::device_type::ValueType;
use crate::error::Source;
use crate::{Error, Size};

const SECTOR: u32 = 512;
const LARGE_SECTOR: u32 = 4096;
const DEFAULT_FOLDER_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug)]
pub struct Disk {
    /// The file's name on the service VM's disk.
    pub name: Spanned<String>,
    /// None for a folder.
    pub format: Option<ImageFormat>,
    pub size: Option<u64>,
    /// What the guest sees of an image.
    pub sector_size: u32,
    /// The file to import, if there is one.
    pub source: Option<PathBuf>,
    /// The larger of `size` and what the import holds.
    pub capacity: u64,
    pub read_only: bool,
}

impl Disk {
    /// The folder of all images and shared folders, from the root of the data partition.
    pub const FOLDER: &str = "disks";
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

pub(super) fn read_share(table: &Table, folder: Option<&Path>) -> Result<Disk, Error> {
    let source = table.source;
    let Some(path) = &table.get("folder")? else {
        return Err(table.error("this device needs `folder`, a folder's name"));
    };
    let (name, import) = locate(source, path, folder)?;
    if let Some(import) = import.as_ref().filter(|import| !import.is_dir()) {
        return Err(source.at(path, format!("{} is not a folder", import.display())));
    }
    Ok(Disk {
        name,
        format: None,
        size: None,
        sector_size: SECTOR,
        source: import,
        capacity: table.value("size")?.map_or(DEFAULT_FOLDER_BYTES, |Size(bytes)| bytes),
        read_only: table.value("read_only")?.unwrap_or(false),
    })
}

pub(super) fn read_disk(table: &Table, folder: Option<&Path>) -> Result<Disk, Error> {
    let source = table.source;
    let Some(image) = &table.get("image")? else {
        return Err(table.error("this device needs `image`, a file name"));
    };
    let (name, import) = locate(source, image, folder)?;
    let is_qcow2 = name.get_ref().to_lowercase().ends_with(".qcow2");
    let sector_size = read_sector_size(table)?;
    let size = read_size(table, sector_size)?;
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
        sector_size,
        source: import,
        capacity: imported_size.max(size.unwrap_or(0)),
        read_only: table.value("read_only")?.unwrap_or(false),
    })
}

fn read_sector_size(table: &Table) -> Result<u32, Error> {
    let sizes = ValueType::OneOf(vec![SECTOR.into(), LARGE_SECTOR.into()]);
    let size = table.own_key("sector_size", &sizes, Some(SECTOR.to_string()))?;
    Ok(size.parse().expect("it is one of those"))
}

fn read_size(table: &Table, sector_size: u32) -> Result<Option<u64>, Error> {
    let Some(size) = table.get::<Size>("size")? else { return Ok(None) };
    let whole = Size(size.get_ref().0.next_multiple_of(sector_size.into()));
    // With the usual sectors it is rounded up, so that a size such as "0.1G" works.
    if whole != *size.get_ref() && sector_size != SECTOR {
        let message = format!(
            "`size` must be a multiple of `sector_size`, {sector_size}; the next is \"{whole}\""
        );
        return Err(table.source.at(&size, message));
    }
    Ok(Some(whole.0))
}

/// Returns the size of the disk that the image holds, if it is what its name says.
fn inspect_image(path: &Path, is_qcow2: bool) -> Result<u64, String> {
    let metadata = path.metadata().map_err(|error| error.to_string())?;
    if !metadata.is_file() {
        return Err("it is not a regular file".into());
    }
    let image = File::open(path).map_err(|error| error.to_string())?;
    match (is_qcow2, qcow2::has_magic(&image)) {
        (true, _) => {
            let size = qcow2::disk_size(&image).map_err(|error| error.to_string())?;
            Ok(size.max(metadata.len()))
        }
        (false, true) => Err("it is a qcow2 image, so its name must end in .qcow2".into()),
        (false, false) if metadata.len() == 0 || !metadata.len().is_multiple_of(SECTOR.into()) => {
            Err(format!("its size, {}, is not a whole number of sectors", Size(metadata.len())))
        }
        (false, false) => Ok(metadata.len()),
    }
}
