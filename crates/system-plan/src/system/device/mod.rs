//! A guest's virtio device: a type's description, filled in from the device's table.

mod custom;
mod keys;
mod nic;
mod table;

use std::path::Path;

pub(super) use keys::list_schema;
pub use nic::Nic;
use service_manifest::{Limits, RUN_DIRECTORY, Values, expand};
pub(super) use table::Table;
use volumes::{Kind, Name};

use super::{System, UserFiles, VolumeUse, file};
use crate::device_type::{Backend, DeviceType, Mount, Protocol, Storage};
use crate::error::{Source, choices};
use crate::{Error, Size, Spanned};

/// As vsock counts its guests.
const FIRST_GUEST_NUMBER: usize = 3;

#[derive(Clone, Debug)]
pub struct Device {
    /// Names it in logs and paths, such as `guest.0`.
    pub label: String,
    /// The value of `type`.
    pub type_name: Spanned<String>,
    /// Without its mock, if the file names real hardware.
    pub description: DeviceType,
    pub backend: Backend,
    /// For the description's placeholders.
    pub values: Values,
    /// The index of its service VM.
    pub service: usize,
    /// False if the file turns it off.
    pub may_poll: bool,
    pub limits: Limits,
    /// What it keeps on its service VM's disk.
    pub storage: Option<VolumeUse>,
    /// Where the built-in guest mounts it.
    pub mount: Option<String>,
    pub nic: Option<Nic>,
    /// The user's own, for the service VM.
    pub files: UserFiles,
    pub packages: Vec<Spanned<String>>,
}

impl Device {
    pub(super) fn read(
        system: &System,
        label: String,
        keys: Spanned<file::DeviceKeys>,
        folder: Option<&Path>,
    ) -> Result<Self, Error> {
        let table = Table::new(&system.source, keys)?;
        let mut description = describe(&table, folder)?;
        description.mock.take_if(|mock| table.has(&mock.key));
        let kind = description.storage.map(Storage::kind);
        let storage = kind.map(|kind| VolumeUse::read(&table, kind, folder)).transpose()?;
        custom::check_raw(&table, storage.as_ref())?;
        let backend = choose_backend(&table, &description)?;
        let is_nic = description.protocol == Protocol::Net;
        let nic = is_nic.then(|| Nic::read(system, &table, &backend)).transpose()?;
        let limits = Limits {
            bytes_per_second: table
                .value("bytes_per_second")?
                .and_then(|Size(it)| it.try_into().ok()),
            requests_per_second: table.value("requests_per_second")?,
        };
        Ok(Self {
            values: read_values(system, &table, &description, &label, storage.as_ref())?,
            service: read_service(system, &table, nic.as_ref())?,
            may_poll: read_polling(&table, &backend, limits)?,
            mount: read_mount(&table)?,
            files: custom::read_files(&table, folder)?,
            packages: custom::read_packages(&table)?,
            type_name: table.type_name,
            label,
            description,
            backend,
            limits,
            storage,
            nic,
        })
    }

    /// Fills the placeholders of some text in its description.
    pub fn expand(&self, template: &str) -> String {
        expand(template, &self.values)
    }
}

/// Also refuses any key that a device of this type does not take.
fn describe(table: &Table, folder: Option<&Path>) -> Result<DeviceType, Error> {
    let name = table.type_name.get_ref();
    let description = if name == custom::NAME {
        custom::describe(table, folder)?
    } else {
        DeviceType::named(name).ok_or_else(|| {
            let hint = choices(name, DeviceType::names().chain([custom::NAME]));
            table.error(format!("no device type `{name}`; {hint}"))
        })?
    };
    if let Some(mtu) =
        table.get::<toml::Value>("mtu")?.filter(|_| description.protocol == Protocol::Net)
    {
        return Err(table.source.at(&mtu, "`mtu` goes in the NIC's [network.NAME] table"));
    }
    let mut keys = keys::of(&description);
    keys.extend(custom::KEYS.iter().filter(|_| name == custom::NAME));
    // Any device may say `polling = false`.
    table.allow_only(&keys, &["polling"])?;
    Ok(description)
}

fn choose_backend(table: &Table, description: &DeviceType) -> Result<Backend, Error> {
    let able = description.backends.iter();
    let Some(wanted) = table.get::<String>("backend")? else {
        let default = description.backends.first().cloned();
        return default.ok_or_else(|| table.error("this type of device has no backend"));
    };
    able.clone().find(|backend| backend.name == *wanted.get_ref()).cloned().ok_or_else(|| {
        let hint = choices(wanted.get_ref(), able.map(|backend| backend.name.as_str()));
        table.source.at(&wanted, format!("`{wanted}` cannot serve this device; {hint}"))
    })
}

fn read_values(
    system: &System,
    table: &Table,
    description: &DeviceType,
    label: &str,
    storage: Option<&VolumeUse>,
) -> Result<Values, Error> {
    let earlier_guests = system.vms.iter().filter(|vm| !vm.is_service).count();
    let name = storage.map(|used| used.name.get_ref());
    let given = Values::from([
        ("run".into(), format!("{RUN_DIRECTORY}/{label}")),
        ("guest_number".into(), (FIRST_GUEST_NUMBER + earlier_guests).to_string()),
        ("folder_name".into(), name.map(Name::base).unwrap_or_default().into()),
        ("serial".into(), name.map(Name::serial).unwrap_or_default()),
        ("read_only".into(), storage.is_some_and(|disk| disk.read_only).to_string()),
    ]);
    let mut values = given.clone();
    if let Some(disk) = storage.filter(|_| description.takes_sector_size) {
        values.insert("sector_size".into(), disk.sector_size.to_string());
    }
    for (name, key) in &description.keys {
        let default = key.default.as_ref().map(|template| expand(template, &given));
        values.insert(name.clone(), table.own_key(name, &key.value, default)?);
    }
    Ok(values)
}

fn read_service(system: &System, table: &Table, nic: Option<&Nic>) -> Result<usize, Error> {
    if let Some(network) = nic.and_then(|nic| nic.network) {
        return Ok(system.networks[network].service);
    }
    let service = find_service(system, table.get("service")?.as_ref(), &table.type_name)?;
    let has_named_networks = system.networks.iter().any(|network| network.service == service);
    if has_named_networks && nic.is_some_and(|nic| nic.is_on_network) {
        return Err(table.error("its service VM has named networks, so this NIC needs `network`"));
    }
    Ok(service)
}

fn read_polling(table: &Table, backend: &Backend, limits: Limits) -> Result<bool, Error> {
    let can_poll = backend.polling_arguments.is_some() && limits == Limits::default();
    match table.get::<bool>("polling")? {
        Some(polling) if *polling.get_ref() && !can_poll => {
            let message = "only trestle-block, -net and -folder can poll, and only without limits";
            Err(table.source.at(&polling, message))
        }
        polling => Ok(polling.map_or(can_poll, Spanned::into_inner)),
    }
}

fn read_mount(table: &Table) -> Result<Option<String>, Error> {
    match table.get::<String>("mount")? {
        Some(path) if !path.get_ref().starts_with('/') => {
            Err(table.source.at(&path, "write the folder's full path in the guest"))
        }
        Some(path) if path.get_ref().trim_matches('/').is_empty() => {
            Err(table.source.at(&path, "a device cannot be mounted at /; see `root`"))
        }
        path => Ok(path.map(Spanned::into_inner)),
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

/// `devices` are those that one guest's table lists.
pub(super) fn check_one_guests(source: &Source, devices: &[Device]) -> Result<(), Error> {
    let gateway = |device: &Device| device.nic.as_ref()?.routing.gateway;
    for (index, device) in devices.iter().enumerate() {
        let earlier = || devices[..index].iter();
        let place = device.mount.as_ref().map(Path::new);
        let problem = if device.storage.as_ref().is_some_and(|it| it.name.get_ref().is_root()) {
            "that name is kept for the disks of `container` and `root`"
        } else if place.is_some() && earlier().any(|it| it.mount.as_ref().map(Path::new) == place) {
            "another device has the same `mount`"
        } else if place.is_some() && device.storage.as_ref().is_some_and(is_too_small_to_format) {
            "a disk with `mount` needs a `size` of at least 16 MiB"
        } else if gateway(device).is_some() && earlier().any(|it| gateway(it).is_some()) {
            "another NIC of this guest has a `gateway` already"
        } else {
            continue;
        };
        return Err(source.at(&device.type_name, problem));
    }
    Ok(())
}

/// For an ext4 with a journal.
fn is_too_small_to_format(used: &VolumeUse) -> bool {
    used.kind == Kind::Disk
        && used.source.is_none()
        && used.size.is_some_and(|size| size < 16 << 20)
}

/// A guest could mount only one of two folders with one tag, and two NICs with one address would
/// lose packets.
pub(super) fn check_unique(system: &System) -> Result<(), Error> {
    let devices: Vec<&Device> = system.vms.iter().flat_map(|vm| &vm.devices).collect();
    for (index, device) in devices.iter().enumerate() {
        devices[..index].iter().try_for_each(|earlier| check_pair(system, earlier, device))?;
    }
    Ok(())
}

fn check_pair(system: &System, earlier: &Device, device: &Device) -> Result<(), Error> {
    let [theirs, ours] = [earlier, device].map(|it| {
        let guest = it.label.rsplit_once('.')?.0;
        let Mount::Tag { source, .. } = it.description.mount.as_ref()? else { return None };
        Some((guest, it.expand(source)))
    });
    if let Some((_, tag)) = ours.filter(|ours| Some(ours) == theirs.as_ref()) {
        let message =
            format!("{} has the tag `{tag}` too; give this one its own `tag`", earlier.label);
        return Err(system.source.at(&device.type_name, message));
    }
    let [their_mac, our_mac] = [earlier, device].map(|it| it.nic.as_ref()?.mac.as_ref());
    if let Some(mac) = our_mac.filter(|_| our_mac == their_mac) {
        return Err(system.source.at(mac, "another NIC has this address"));
    }
    let are_alike = earlier.service == device.service
        && earlier.type_name == device.type_name
        && earlier.backend.name == device.backend.name;
    let clashes = |key: &&String| are_alike && earlier.values.get(*key) == device.values.get(*key);
    device.backend.exclusive_keys.iter().find(clashes).map_or(Ok(()), |key| {
        let message = format!("another device has the same `{key}`; give this one its own");
        Err(system.source.at(&device.type_name, message))
    })
}
