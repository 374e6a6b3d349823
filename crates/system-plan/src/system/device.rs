//! A guest's virtio devices, and what each type needs.

use std::ops::Deref;
use std::path::Path;

use service_manifest::{BlockBackend, ImageFormat, Limits, NetBackend};
use toml::Spanned;

use super::stock::{self, Daemon, Recipe};
use super::storage::read_disk;
use super::{Address, Disk, SharedMemory, System, file};
use crate::Error;
use crate::error::{Source, choices};

#[derive(Clone, Debug)]
pub struct Device {
    /// The value of `type`.
    pub type_name: Spanned<String>,
    /// The index of its service VM.
    pub service: usize,
    /// False if the file turns it off.
    pub may_poll: bool,
    pub limits: Limits,
    pub kind: DeviceKind,
}

#[derive(Clone, Debug)]
pub enum DeviceKind {
    Block(Block),
    Net(Nic),
    Daemon(Box<Daemon>),
}

#[derive(Clone, Debug)]
pub struct Block {
    pub disk: Disk,
    pub backend: BlockBackend,
}

impl Deref for Block {
    type Target = Disk;

    fn deref(&self) -> &Disk {
        &self.disk
    }
}

#[derive(Clone, Debug)]
pub struct Nic {
    pub mac: Option<Spanned<[u8; 6]>>,
    pub allows_any_mac: bool,
    pub allows_any_ip: bool,
    /// None for its service VM's default one.
    pub network: Option<usize>,
    pub address: Address,
    pub backend: NetBackend,
}

impl Device {
    pub fn virtio_id(&self) -> u32 {
        match &self.kind {
            DeviceKind::Daemon(daemon) => daemon.recipe.virtio_id,
            DeviceKind::Net(_) => 1,
            DeviceKind::Block(_) => 2,
        }
    }

    pub fn queue_sizes(&self, sharing: SharedMemory) -> Vec<u16> {
        match &self.kind {
            DeviceKind::Daemon(daemon) => match (&daemon.recipe.window_queues, sharing) {
                (Some(smaller), SharedMemory::Window) => smaller.clone(),
                _ => daemon.recipe.queues.clone(),
            },
            DeviceKind::Block(_) => vec![128],
            DeviceKind::Net(_) => vec![1024, 128],
        }
    }

    /// Enough for every queue to be full of the largest requests.
    pub fn pool_size(&self) -> u64 {
        match &self.kind {
            DeviceKind::Block(_) | DeviceKind::Net(_) => 20 << 20,
            DeviceKind::Daemon(daemon) => daemon.recipe.window_size(),
        }
    }

    /// What it keeps on its service VM's disk.
    pub fn storage(&self) -> Option<&Disk> {
        match &self.kind {
            DeviceKind::Block(block) => Some(block),
            DeviceKind::Net(_) => None,
            DeviceKind::Daemon(daemon) => daemon.storage.as_ref(),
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
                takes(&[
                    "backend",
                    "image",
                    "size",
                    "read_only",
                    "bytes_per_second",
                    "requests_per_second",
                ])?;
                DeviceKind::Block(read_block(source, &table, folder)?)
            }
            "net" => {
                takes(&[
                    "backend",
                    "mac",
                    "any_mac",
                    "any_ip",
                    "network",
                    "address",
                    "bytes_per_second",
                    "requests_per_second",
                ])?;
                DeviceKind::Net(read_nic(system, &table)?)
            }
            other => {
                let Some(recipe) = Recipe::find(source, &table)? else {
                    let hint =
                        choices(other, ["block", "net"].into_iter().chain(stock::type_names()));
                    return Err(source.at(&type_name, format!("no device type `{other}`; {hint}")));
                };
                takes(&recipe.keys(&table))?;
                // Below 3 are the hypervisor's and the host's.
                let cid = (3..)
                    .zip(system.vms.iter().filter(|vm| !vm.is_service))
                    .last()
                    .map_or(3, |(cid, _)| cid + 1);
                DeviceKind::Daemon(Daemon::read(source, &table, recipe, cid, folder)?.into())
            }
        };
        let limits = Limits {
            bytes_per_second: table
                .bytes_per_second
                .as_ref()
                .and_then(|size| size.get_ref().0.try_into().ok()),
            requests_per_second: table.requests_per_second.clone().map(Spanned::into_inner),
        };
        let can_poll = limits == Limits::default()
            && match &kind {
                DeviceKind::Block(disk) => disk.backend == BlockBackend::TrestleBlock,
                DeviceKind::Net(nic) => nic.backend == NetBackend::TrestleNet,
                DeviceKind::Daemon(_) => false,
            };
        let may_poll = match &table.polling {
            Some(polling) if *polling.get_ref() && !can_poll => {
                return Err(source
                    .at(polling, "only Trestle's own backends can poll, and only without limits"));
            }
            polling => polling.as_ref().map_or(can_poll, |polling| *polling.get_ref()),
        };
        let service = match &kind {
            DeviceKind::Net(Nic { network: Some(index), .. }) => system.networks[*index].service,
            _ => find_service(system, table.service.as_ref(), &type_name)?,
        };
        let is_unplaced = matches!(&kind, DeviceKind::Net(nic) if nic.network.is_none() && nic.backend != NetBackend::Passt);
        if is_unplaced && system.networks.iter().any(|network| network.service == service) {
            return Err(source
                .at(&type_name, "its service VM has named networks, so this NIC needs `network`"));
        }
        Ok(Self { service, type_name, may_poll, limits, kind })
    }
}

/// `user` is what needs one.
pub(super) fn find_service(
    system: &System,
    wanted: Option<&Spanned<String>>,
    user: &Spanned<String>,
) -> Result<usize, Error> {
    let services = system.vms.iter().filter(|vm| vm.is_service);
    let names: Vec<&str> = services.map(|vm| vm.name.get_ref().as_str()).collect();
    let Some(wanted) = wanted else {
        let problem = match names.len() {
            1 => return Ok(0),
            0 => "this needs a service VM; add a [service.NAME] table",
            _ => "there are several service VMs, so this needs `service`",
        };
        return Err(system.source.at(user, problem));
    };
    names.iter().position(|name| name == wanted.get_ref()).ok_or_else(|| {
        let hint = choices(wanted.get_ref(), names.iter().copied());
        system.source.at(wanted, format!("no service VM `{wanted}`; {hint}"))
    })
}

/// The backend that `table` names. The first of `known` is the default.
pub(super) fn backend<T: Copy>(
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

fn read_nic(system: &System, table: &file::Device) -> Result<Nic, Error> {
    let source = &system.source;
    let mac = table.mac.as_ref().map(|text| {
        let octet = |part: &str| u8::from_str_radix(part, 16).ok().filter(|_| part.len() == 2);
        let octets: Option<Vec<u8>> = text.get_ref().trim().split([':', '-']).map(octet).collect();
        match octets.and_then(|octets| <[u8; 6]>::try_from(octets).ok()) {
            Some(mac) if mac[0] & 1 == 0 && mac != [0; 6] => Ok(Spanned::new(text.span(), mac)),
            _ => Err(source.at(text, "write a unicast MAC address, such as \"52:54:00:12:34:56\"")),
        }
    });
    let backends = [
        ("vhost-net", NetBackend::VhostNet),
        ("trestle-net", NetBackend::TrestleNet),
        ("passt", NetBackend::Passt),
    ];
    let address = table.address.clone().map_or(Address::Dhcp, Spanned::into_inner);
    let backend = backend(source, table, &backends)?;
    if let Some(network) =
        table.network.as_ref().filter(|_| backend == NetBackend::Passt || table.service.is_some())
    {
        return Err(source.at(
            network,
            "a NIC on a `network` takes that one's service VM, and cannot use passt",
        ));
    }
    let network = table.network.as_ref().map(|name| system.find_network(name)).transpose()?;
    if let Some(any_ip) = table.any_ip.as_ref().filter(|_| backend == NetBackend::Passt) {
        return Err(source.at(any_ip, "a NIC with passt is on no network, so it has no `any_ip`"));
    }
    let allows_any_mac = file::value(&table.any_mac);
    if let Some(any_ip) = table.any_ip.as_ref().filter(|it| allows_any_mac && !*it.get_ref()) {
        return Err(source
            .at(any_ip, "a NIC with `any_mac` carries others' IP addresses too; remove `any_ip`"));
    }
    Ok(Nic {
        mac: mac.transpose()?,
        allows_any_mac,
        allows_any_ip: allows_any_mac || file::value(&table.any_ip),
        network,
        address,
        backend,
    })
}

fn read_block(
    source: &Source,
    table: &file::Device,
    folder: Option<&Path>,
) -> Result<Block, Error> {
    let disk = read_disk(source, table, folder)?;
    let backends = [
        ("trestle-block", BlockBackend::TrestleBlock),
        ("qemu-storage-daemon", BlockBackend::QemuStorageDaemon),
    ];
    let able = &backends[usize::from(disk.format == Some(ImageFormat::Qcow2))..];
    Ok(Block { disk, backend: backend(source, table, able)? })
}

/// Two writers would damage an image, and two NICs with one address would lose packets.
pub(super) fn check_unique(system: &System) -> Result<(), Error> {
    let devices: Vec<&Device> = system.vms.iter().flat_map(|vm| &vm.devices).collect();
    for (index, device) in devices.iter().enumerate() {
        for earlier in &devices[..index] {
            if let Some((a, b)) = earlier.storage().zip(device.storage())
                && a.name == b.name
                && !((a.format, &a.source) == (b.format, &b.source)
                    && (a.format.is_none() || a.read_only && b.read_only))
            {
                let message = format!(
                    "another disk is named {}; only read-only ones, and folders, may share",
                    b.name
                );
                return Err(system.source.at(&b.name, message));
            }
            if let (
                DeviceKind::Net(Nic { mac: Some(a), .. }),
                DeviceKind::Net(Nic { mac: Some(b), .. }),
            ) = (&earlier.kind, &device.kind)
                && a == b
            {
                return Err(system.source.at(b, "another NIC has this address"));
            }
            if let (DeviceKind::Daemon(a), DeviceKind::Daemon(b)) = (&earlier.kind, &device.kind)
                && earlier.service == device.service
                && let Some(key) = a.clash(b)
            {
                let message = format!("another device has the same `{key}`; give this one its own");
                return Err(system.source.at(&device.type_name, message));
            }
        }
    }
    Ok(())
}
