//! A guest's virtio devices, and what each type needs.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use service_manifest::{BlockBackend, ImageFormat, NetBackend, RequestLimit};
use toml::Spanned;

use super::{Address, System, file};
use crate::error::{Source, choices};
use crate::{Error, Size};

const SECTOR: u64 = 512;
const QCOW2_MAGIC: &[u8] = b"QFI\xfb";

#[derive(Clone, Debug)]
pub struct Device {
    /// The value of `type`.
    pub type_name: Spanned<String>,
    /// The index of its service VM.
    pub service: usize,
    /// False if the file turns it off.
    pub may_poll: bool,
    pub kind: DeviceKind,
}

#[derive(Clone, Debug)]
pub enum DeviceKind {
    Block(Disk),
    Net(Nic),
}

#[derive(Clone, Debug)]
pub struct Disk {
    /// The file's name on the service VM's disk.
    pub name: Spanned<String>,
    pub format: ImageFormat,
    pub size: Option<u64>,
    /// The file to import, if there is one.
    pub source: Option<PathBuf>,
    /// The larger of `size` and what the import holds.
    pub capacity: u64,
    pub read_only: bool,
    pub backend: BlockBackend,
}

#[derive(Clone, Debug)]
pub struct Nic {
    pub mac: Option<Spanned<[u8; 6]>>,
    pub address: Address,
    pub backend: NetBackend,
}

impl Disk {
    /// Keeps a full queue inside the pool: 128 requests of 128 KiB, and their headers.
    pub const WINDOW_LIMIT: RequestLimit = RequestLimit { segments: 32, segment_bytes: 4096 };
}

impl Device {
    pub fn virtio_id(&self) -> u32 {
        match self.kind {
            DeviceKind::Net(_) => 1,
            DeviceKind::Block(_) => 2,
        }
    }

    pub fn queue_sizes(&self) -> Vec<u16> {
        match self.kind {
            DeviceKind::Block(_) => vec![128],
            DeviceKind::Net(_) => vec![1024, 128],
        }
    }

    /// Enough for every queue to be full of the largest requests.
    pub fn pool_size(&self) -> u64 {
        match self.kind {
            DeviceKind::Block(_) | DeviceKind::Net(_) => 20 << 20,
        }
    }

    pub(super) fn read(
        system: &System,
        table: Spanned<file::Device>,
        folder: Option<&Path>,
    ) -> Result<Self, Error> {
        let (source, table) = (&system.source, table.into_inner());
        let type_name = table.r#type.clone();
        let takes = |keys: &[&str]| match table.specific_keys().find(|(key, _)| !keys.contains(key))
        {
            Some((key, span)) => {
                Err(source.error(Some(span), format!("a {type_name} device has no `{key}`")))
            }
            None => Ok(()),
        };
        let kind = match type_name.get_ref().as_str() {
            "block" => {
                takes(&["backend", "image", "size", "read_only"])?;
                DeviceKind::Block(read_disk(source, &table, folder)?)
            }
            "net" => {
                takes(&["backend", "mac", "address"])?;
                DeviceKind::Net(read_nic(source, &table)?)
            }
            other => {
                let hint = choices(other, ["block", "net"]);
                return Err(source.at(&type_name, format!("no device type `{other}`; {hint}")));
            }
        };
        let can_poll = match &kind {
            DeviceKind::Block(disk) => disk.backend == BlockBackend::TrestleBlock,
            DeviceKind::Net(nic) => nic.backend == NetBackend::TrestleNet,
        };
        let may_poll = match &table.polling {
            Some(polling) if *polling.get_ref() && !can_poll => {
                return Err(source.at(polling, "only Trestle's own backends can poll"));
            }
            polling => polling.as_ref().map_or(can_poll, |polling| *polling.get_ref()),
        };
        Ok(Self { service: find_service(system, &table)?, type_name, may_poll, kind })
    }
}

fn find_service(system: &System, table: &file::Device) -> Result<usize, Error> {
    let services = system.vms.iter().filter(|vm| vm.is_service);
    let names: Vec<&str> = services.map(|vm| vm.name.get_ref().as_str()).collect();
    let Some(wanted) = &table.service else {
        let problem = match names.len() {
            1 => return Ok(0),
            0 => "a device needs a service VM; add a [service.NAME] table",
            _ => "there are several service VMs, so this device needs `service`",
        };
        return Err(system.source.at(&table.r#type, problem));
    };
    names.iter().position(|name| name == wanted.get_ref()).ok_or_else(|| {
        let hint = choices(wanted.get_ref(), names.iter().copied());
        system.source.at(wanted, format!("no service VM `{wanted}`; {hint}"))
    })
}

/// The backend that `table` names. The first of `known` is the default.
fn backend<T: Copy>(
    source: &Source,
    table: &file::Device,
    known: &[(&str, T)],
) -> Result<T, Error> {
    let Some(wanted) = &table.backend else { return Ok(known[0].1) };
    known.iter().find(|(name, _)| name == wanted.get_ref()).map(|known| known.1).ok_or_else(|| {
        let hint = choices(wanted.get_ref(), known.iter().map(|known| known.0));
        source.at(wanted, format!("`{wanted}` cannot serve this device; {hint}"))
    })
}

fn read_nic(source: &Source, table: &file::Device) -> Result<Nic, Error> {
    let mac = table.mac.as_ref().map(|text| {
        let octet = |part: &str| u8::from_str_radix(part, 16).ok().filter(|_| part.len() == 2);
        let octets: Option<Vec<u8>> = text.get_ref().trim().split([':', '-']).map(octet).collect();
        match octets.and_then(|octets| <[u8; 6]>::try_from(octets).ok()) {
            Some(mac) if mac[0] & 1 == 0 && mac != [0; 6] => Ok(Spanned::new(text.span(), mac)),
            _ => Err(source.at(text, "write a unicast MAC address, such as \"52:54:00:12:34:56\"")),
        }
    });
    let backends = [("vhost-net", NetBackend::VhostNet), ("trestle-net", NetBackend::TrestleNet)];
    let address = table.address.clone().map_or(Address::Dhcp, Spanned::into_inner);
    Ok(Nic { mac: mac.transpose()?, address, backend: backend(source, table, &backends)? })
}

fn read_disk(source: &Source, table: &file::Device, folder: Option<&Path>) -> Result<Disk, Error> {
    let Some(image) = &table.image else {
        return Err(source.at(&table.r#type, "a block device needs `image`, a file name"));
    };
    let path = Path::new(image.get_ref());
    let name = path.file_name().and_then(|name| name.to_str());
    let Some(name) = name.filter(|name| name.len() <= 200 && !name.contains(char::is_control))
    else {
        return Err(source.at(image, "`image` must end in a file name of at most 200 bytes"));
    };
    let is_qcow2 = name.to_lowercase().ends_with(".qcow2");
    let size = table.size.as_ref().map(|size| size.get_ref().0.next_multiple_of(SECTOR));
    let import =
        folder.map(|folder| folder.join(path)).filter(|path| path.symlink_metadata().is_ok());
    let imported_size = match &import {
        Some(path) => inspect_image(path, is_qcow2)
            .map_err(|problem| source.at(image, format!("{}: {problem}", path.display())))?,
        None if size.is_some() => 0,
        None => {
            return Err(source.at(image, format!("no file {image}, and no `size` to create it")));
        }
    };
    let backends = [
        ("trestle-block", BlockBackend::TrestleBlock),
        ("qemu-storage-daemon", BlockBackend::QemuStorageDaemon),
    ];
    Ok(Disk {
        name: Spanned::new(image.span(), name.into()),
        format: if is_qcow2 { ImageFormat::Qcow2 } else { ImageFormat::Raw },
        size,
        source: import,
        capacity: imported_size.max(size.unwrap_or(0)),
        read_only: table.read_only.as_ref().is_some_and(|flag| *flag.get_ref()),
        backend: backend(source, table, &backends[usize::from(is_qcow2)..])?,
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

/// Two writers would damage an image, and two NICs with one address would lose packets.
pub(super) fn check_unique(system: &System) -> Result<(), Error> {
    let devices: Vec<&Device> = system.vms.iter().flat_map(|vm| &vm.devices).collect();
    for (index, device) in devices.iter().enumerate() {
        for earlier in &devices[..index] {
            match (&earlier.kind, &device.kind) {
                (DeviceKind::Block(a), DeviceKind::Block(b))
                    if a.name == b.name
                        && !(a.read_only && b.read_only && a.source == b.source) =>
                {
                    let message =
                        format!("another disk is named {}; only read-only ones may share", b.name);
                    return Err(system.source.at(&b.name, message));
                }
                (
                    DeviceKind::Net(Nic { mac: Some(a), .. }),
                    DeviceKind::Net(Nic { mac: Some(b), .. }),
                ) if a == b => {
                    return Err(system.source.at(b, "another NIC has this address"));
                }
                _ => {}
            }
        }
    }
    Ok(())
}
