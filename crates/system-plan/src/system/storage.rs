//! What devices keep on their service VM's disk: images, and shared folders.

use std::fs::File;
use std::path::{Path, PathBuf};

use volumes::{Declared, Form, Format, Kind, Name, SECTOR, qcow2};

use super::System;
use super::device::{Device, Table};
use crate::device_type::ValueType;
use crate::{Error, Size, Spanned};

const LARGE_SECTOR: u64 = 4096;
pub(super) const WITHOUT_LOCKS: &str = "allow_writers_without_locks";

/// One device's use of a volume.
#[derive(Clone, Debug)]
pub struct VolumeUse {
    pub name: Spanned<Name>,
    pub kind: Kind,
    pub size: Option<u64>,
    /// What the guest sees of an image.
    pub sector_size: u64,
    /// The file or folder to import, if there is one.
    pub source: Option<PathBuf>,
    pub renamed_from: Option<Spanned<Name>>,
    pub read_only: bool,
    allows_other_writers: bool,
}

/// A volume, as all of its devices describe it.
#[derive(Clone, Debug)]
pub struct SystemVolume {
    pub declared: Declared,
    pub source: Option<PathBuf>,
}

impl VolumeUse {
    pub(super) fn read(table: &Table, kind: Kind, folder: Option<&Path>) -> Result<Self, Error> {
        let (key, what) = match kind {
            Kind::Disk => ("image", "a file name"),
            Kind::Folder => ("folder", "a folder's name"),
        };
        let name = read_name(table, key)?;
        let name = name.ok_or_else(|| table.error(format!("this device needs `{key}`, {what}")))?;
        let source = folder.map(|folder| folder.join(name.get_ref().as_str()));
        let source = source.filter(|path| path.symlink_metadata().is_ok());
        if let Some(path) = &source {
            let problem =
                |problem| table.source.at(&name, format!("{}: {problem}", path.display()));
            check_source(path, kind).map_err(problem)?;
        }
        let sector_size = read_sector_size(table)?;
        let (size, renamed_from) =
            (read_size(table, sector_size)?, read_name(table, "renamed_from")?);
        Ok(Self {
            name,
            kind,
            size,
            sector_size,
            source,
            renamed_from,
            read_only: table.value("read_only")?.unwrap_or(false),
            allows_other_writers: table.value(WITHOUT_LOCKS)?.unwrap_or(false),
        })
    }

    /// A board may have this disk, or be given another for it, as a qcow2 image.
    pub fn has_qcow2_name(&self) -> bool {
        let mut names = [&self.name].into_iter().chain(&self.renamed_from);
        let is_qcow2 = |name: &Name| Form::of_disk_named(name.as_str().as_ref()) == Form::Qcow2;
        self.kind == Kind::Disk && names.any(|name| is_qcow2(name.get_ref()))
    }
}

fn read_name(table: &Table, key: &str) -> Result<Option<Spanned<Name>>, Error> {
    let Some(path) = table.get::<String>(key)? else { return Ok(None) };
    let name = path.get_ref().parse().map_err(|problem: String| table.source.at(&path, problem))?;
    Ok(Some(Spanned::new(path.span(), name)))
}

fn read_sector_size(table: &Table) -> Result<u64, Error> {
    let sizes = ValueType::OneOf([SECTOR, LARGE_SECTOR].map(u64::cast_signed).into());
    let size = table.own_key("sector_size", &sizes, Some(SECTOR.to_string()))?;
    Ok(size.parse().expect("it is one of those"))
}

fn read_size(table: &Table, sector_size: u64) -> Result<Option<u64>, Error> {
    let Some(size) = table.get::<Size>("size")? else { return Ok(None) };
    let whole = Size(size.get_ref().0.next_multiple_of(sector_size));
    // With the usual sectors it is rounded up, so that a size such as "0.1G" works.
    if whole != *size.get_ref() && sector_size != SECTOR {
        let message = format!(
            "`size` must be a multiple of `sector_size`, {sector_size}; the next is \"{whole}\""
        );
        return Err(table.source.at(&size, message));
    }
    Ok(Some(whole.0))
}

/// As far as its first bytes tell. The import looks deeper.
fn check_source(path: &Path, kind: Kind) -> anyhow::Result<()> {
    let found = path.metadata()?;
    if kind == Kind::Folder {
        anyhow::ensure!(found.is_dir(), "it is not a folder");
        return Ok(());
    }
    anyhow::ensure!(found.is_file(), "it is not a regular file");
    match Format::of_file(path)? {
        Format::Qcow2 => drop(qcow2::disk_size(&File::open(path)?)?),
        format @ (Format::Bzip2 | Format::Zip) => anyhow::bail!("it is a {format} file; unpack it"),
        Format::Raw if Form::of_disk_named(path) == Form::Qcow2 => {
            anyhow::bail!("it is not a qcow2 image")
        }
        Format::Raw if found.len() == 0 => anyhow::bail!("it is empty"),
        Format::Raw if !found.len().is_multiple_of(SECTOR) => {
            anyhow::bail!("its size, {}, is not a whole number of sectors", Size(found.len()))
        }
        _ => {}
    }
    Ok(())
}

impl System {
    pub fn volume_uses(&self) -> impl Iterator<Item = (&Device, &VolumeUse)> {
        let devices = self.vms.iter().flat_map(|vm| &vm.devices);
        devices.filter_map(|device| Some((device, device.storage.as_ref()?)))
    }

    /// In the order in which the file first names them.
    pub fn volumes(&self) -> Vec<SystemVolume> {
        let mut volumes: Vec<SystemVolume> = Vec::new();
        for (_, used) in self.volume_uses() {
            if volumes.iter().all(|volume| volume.declared.name != *used.name.get_ref()) {
                volumes.push(SystemVolume {
                    declared: self.declared(used),
                    source: used.source.clone(),
                });
            }
        }
        volumes
    }

    /// Of the volume that `used` is one use of.
    pub fn declared(&self, used: &VolumeUse) -> Declared {
        let (devices, uses): (Vec<&Device>, Vec<&VolumeUse>) =
            self.volume_uses().filter(|(_, other)| other.name == used.name).unzip();
        let name = used.name.get_ref();
        let mut others =
            self.volume_uses().map(|(_, it)| it.name.get_ref()).filter(|it| *it != name);
        let shares_base = others.any(|other| other.base() == name.base());
        Declared {
            name: name.clone(),
            link: if shares_base { name.as_str().replace('/', "%") } else { name.base().into() },
            kind: used.kind,
            size: uses.iter().filter_map(|it| it.size).max(),
            sector_bytes: uses.iter().map(|it| it.sector_size).fold(SECTOR, u64::max),
            renamed_from: uses
                .iter()
                .find_map(|it| it.renamed_from.clone())
                .map(Spanned::into_inner),
            is_writable: uses.iter().any(|it| !it.read_only),
            users: devices.iter().map(|device| device.label.clone()).collect(),
        }
    }

    /// Fails if a new board would lack a disk. One that has imported it needs the file no more.
    pub fn check_sources(&self) -> Result<(), Error> {
        for (_, used) in self.volume_uses().filter(|(_, used)| used.kind == Kind::Disk) {
            let Declared { name, size, renamed_from, .. } = self.declared(used);
            let has_origin = used.source.is_some() || size.is_some() || renamed_from.is_some();
            if !has_origin && !name.is_root() {
                let message = format!("no file {name}, and no `size` to create it");
                return Err(self.source.at(&used.name, message));
            }
        }
        Ok(())
    }

    pub(super) fn check_volumes(&self) -> Result<(), Error> {
        let uses: Vec<_> = self.volume_uses().collect();
        for (index, &(_, ours)) in uses.iter().enumerate() {
            for &(device, theirs) in &uses[..index] {
                check_sharing(&device.label, theirs, ours)
                    .map_err(|it| self.source.at(&ours.name, it))?;
            }
            let Some(old) = &ours.renamed_from else { continue };
            for &(device, theirs) in &uses {
                check_rename(&device.label, theirs, ours, old)
                    .map_err(|it| self.source.at(old, it))?;
            }
        }
        Ok(())
    }
}

fn check_sharing(other: &str, theirs: &VolumeUse, ours: &VolumeUse) -> Result<(), String> {
    let (name, both) = (&ours.name, [theirs, ours]);
    let writers = both.iter().filter(|it| !it.read_only).count();
    Err(match ours.kind {
        _ if theirs.name != ours.name => return Ok(()),
        kind if kind != theirs.kind => format!("{other} has {name} as a {}", theirs.kind),
        Kind::Disk if writers > 0 => {
            format!("{other} has a disk named {name} too; only read-only disks may be shared")
        }
        Kind::Folder if writers == 2 && !both.iter().all(|it| it.allows_other_writers) => format!(
            "{other} writes to {name} too, and a lock in one guest does not stop another; \
             make one `read_only`, or give both `{WITHOUT_LOCKS} = true`"
        ),
        _ => return Ok(()),
    })
}

fn check_rename(
    other: &str,
    theirs: &VolumeUse,
    ours: &VolumeUse,
    old: &Spanned<Name>,
) -> Result<(), String> {
    let their_old = theirs.renamed_from.as_ref();
    if theirs.name == *old {
        Err(format!("{other} still uses {old}"))
    } else if their_old.is_some_and(|it| (it == old) != (theirs.name == ours.name)) {
        Err(format!("{other} renames {} to {}", their_old.unwrap_or(old), theirs.name))
    } else {
        Ok(())
    }
}
