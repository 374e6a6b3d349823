//! Devices that a stock vhost-user daemon serves. A file in `images/devices` describes each type,
//! and `type = "custom"` takes the same facts from the system file.

use std::collections::BTreeMap;
use std::path::Path;

use sel4_virt_sys::{CONFIG_BYTES, MAX_QUEUES};
use serde::Deserialize;
use service_manifest::{Argv, BridgeOptions, ImageFormat};
use toml::Spanned;

use super::storage::{read_disk, read_share};
use super::{Disk, check_packages, file, own_guest};
use crate::error::Source;
use crate::placement::LARGE_PAGE;
use crate::{Crate, Error, Size};

macro_rules! types {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../../images/devices/", $name, ".toml")))),*]
    };
}

const TYPES: &[(&str, &str)] =
    types!("can", "console", "fs", "gpio", "gpu", "i2c", "input", "rng", "scsi", "sound", "vsock");
const DRIVERS: &str = include_str!("../../../../images/devices/kernel.config");
const BLOCK_ID: u32 = 2;
const BLOCK_CONFIG_WCE: u32 = 11;
const MAX_TAG_BYTES: usize = 36;

/// The keys that a placeholder in the command brings with it.
const KEYS: [(&str, &[&str]); 5] = [
    ("{source}", &["source"]),
    ("{image}", &["image", "size"]),
    ("{folder}", &["folder", "size", "mount"]),
    ("{tag}", &["tag"]),
    ("{cid}", &["cid"]),
];
const CUSTOM_KEYS: [&str; 10] = [
    "device_files",
    "virtio_id",
    "queues",
    "command",
    "socket_suffix",
    "config_size",
    "window",
    "packages",
    "files",
    "kernel_config",
];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    pub virtio_id: u32,
    /// The most entries in each queue.
    pub queues: Vec<u16>,
    /// Smaller ones, that the window can hold when they are full.
    pub window_queues: Option<Vec<u16>>,
    window: Option<Size>,
    pub config_size: u32,
    pub hidden_features: Vec<u32>,
    pub command: Argv,
    read_only_arguments: Argv,
    raw_images_only: bool,
    /// Two such devices cannot have one source.
    exclusive_source: bool,
    pub socket_suffix: String,
    /// What the daemon may open under `/dev`. A `*` at the end stands for anything.
    device_files: Vec<String>,
    /// Beyond what all types share.
    kernel_config: Vec<String>,
    /// For the service VM, by path.
    files: BTreeMap<String, String>,
    pub packages: Vec<String>,
    #[serde(rename = "crate")]
    pub from_crate: Option<Crate>,
    /// Dropped if the system file names a `source`.
    pub mock: Option<Mock>,
}

/// What stands in for hardware.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mock {
    source: String,
    /// Run in the service VM, once however many devices ask for them.
    pub setup: Vec<Argv>,
    pub files: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Daemon {
    pub recipe: Recipe,
    /// Its image or its folder.
    pub storage: Option<Disk>,
    /// Where the built-in guest mounts its folder.
    pub mount: Option<String>,
    pub tag: String,
    pub cid: u32,
    /// A vsock that the service VM's kernel serves, in place of the daemon.
    pub is_in_kernel: bool,
    source: String,
    /// For the service VM.
    pub files: BTreeMap<String, Vec<u8>>,
    /// For the built-in kernels at both ends.
    pub kernel_config: Vec<String>,
}

/// The options of the one larger kernel that every VM gets which needs any of them.
pub(crate) fn extended_kernel() -> impl Iterator<Item = String> {
    DRIVERS.lines().filter(|line| line.starts_with("CONFIG_")).map(String::from)
}

pub(super) fn type_names() -> impl Iterator<Item = &'static str> {
    TYPES.iter().map(|(name, _)| *name).chain(["custom"])
}

impl Recipe {
    /// None if there is no such type.
    pub(super) fn find(source: &Source, table: &file::Device) -> Result<Option<Self>, Error> {
        if table.r#type.get_ref() == "custom" {
            return Self::custom(source, table).map(Some);
        }
        let text = TYPES.iter().find(|(name, _)| name == table.r#type.get_ref());
        Ok(text.map(|(_, text)| toml::from_str(text).expect("a test reads every type")))
    }

    fn custom(source: &Source, table: &file::Device) -> Result<Self, Error> {
        let (Some(id), Some(queues), Some(command)) =
            (&table.virtio_id, &table.queues, &table.command)
        else {
            let message = "a custom device needs `virtio_id`, `queues` and `command`";
            return Err(source.at(&table.r#type, message));
        };
        let sizes = queues.get_ref();
        if *id.get_ref() == 0 {
            return Err(source.at(id, "virtio's device IDs start at 1"));
        } else if !(1..=MAX_QUEUES).contains(&sizes.len())
            || !sizes.iter().all(|size| size.is_power_of_two())
        {
            let message = format!("list 1 to {MAX_QUEUES} queue sizes, each a power of two");
            return Err(source.at(queues, message));
        } else if !command.get_ref().iter().any(|word| word.contains("{socket}")) {
            return Err(source.at(command, "put {socket} where the daemon takes its socket's path"));
        } else if let Err(message) = BridgeOptions::split(command.get_ref()) {
            return Err(source.at(command, message));
        } else if let Some(size) = &table.config_size
            && *size.get_ref() as usize > CONFIG_BYTES
        {
            return Err(source.at(size, format!("config space is at most {CONFIG_BYTES} bytes")));
        }
        let packages = file::value(&table.packages);
        check_packages(source, &packages)?;
        Ok(Self {
            virtio_id: *id.get_ref(),
            queues: sizes.clone(),
            window: table.window.clone().map(Spanned::into_inner).or(Some(Size(20 << 20))),
            config_size: file::value(&table.config_size),
            // Linux would believe a daemon that reports no cache, and never flush.
            hidden_features: (*id.get_ref() == BLOCK_ID)
                .then_some(BLOCK_CONFIG_WCE)
                .into_iter()
                .collect(),
            command: command.get_ref().clone(),
            device_files: file::value(&table.device_files),
            socket_suffix: file::value(&table.socket_suffix),
            packages: packages.into_iter().map(Spanned::into_inner).collect(),
            ..Self::default()
        })
    }

    pub fn window_size(&self) -> u64 {
        self.window.map_or(LARGE_PAGE, |size| size.0.next_multiple_of(LARGE_PAGE))
    }

    pub fn uses(&self, placeholder: &str) -> bool {
        self.command.iter().any(|word| word.contains(placeholder))
    }

    /// The keys that a device of this type takes.
    pub(super) fn keys(&self, table: &file::Device) -> Vec<&'static str> {
        let used = KEYS.iter().filter(|(placeholder, _)| self.uses(placeholder));
        let custom = CUSTOM_KEYS.into_iter().filter(|_| table.r#type.get_ref() == "custom");
        let read_only = (!self.read_only_arguments.is_empty()).then_some("read_only");
        let backend = (table.r#type.get_ref() == "vsock").then_some("backend");
        used.flat_map(|(_, keys)| keys.iter().copied())
            .chain(custom)
            .chain(read_only)
            .chain(backend)
            .collect()
    }
}

impl Daemon {
    /// `cid` is the default one.
    pub(super) fn read(
        source: &Source,
        table: &file::Device,
        mut recipe: Recipe,
        cid: u32,
        folder: Option<&Path>,
    ) -> Result<Self, Error> {
        let storage = match (recipe.uses("{image}"), recipe.uses("{folder}")) {
            (true, _) => Some(read_disk(source, table, folder)?),
            (_, true) => Some(read_share(source, table, folder)?),
            _ => None,
        };
        if let Some(disk) = storage.as_ref().filter(|_| recipe.raw_images_only)
            && disk.format != Some(ImageFormat::Raw)
        {
            return Err(source.at(&disk.name, "this type of device takes only raw images"));
        }
        let tag = table.tag.as_ref().or(storage.as_ref().map(|storage| &storage.name));
        if let Some(tag) = tag.filter(|_| recipe.uses("{tag}"))
            && !(1..=MAX_TAG_BYTES).contains(&tag.get_ref().len())
        {
            return Err(source.at(tag, format!("`tag` must have 1 to {MAX_TAG_BYTES} bytes")));
        } else if let Some(cid) = &table.cid
            && !(3..u32::MAX).contains(cid.get_ref())
        {
            return Err(source.at(cid, "a guest's `cid` is 3 or more"));
        } else if let Some(mount) = table.mount.as_ref().filter(|it| !it.get_ref().starts_with('/'))
        {
            return Err(source.at(mount, "write the folder's full path in the guest"));
        }
        let backing = match (&table.source, &recipe.mock) {
            (Some(named), _) => {
                recipe.mock = None;
                named.get_ref().clone()
            }
            (None, None) if recipe.uses("{source}") => {
                return Err(source.at(&table.r#type, "this device needs `source`"));
            }
            (None, mock) => mock.as_ref().map(|mock| mock.source.clone()).unwrap_or_default(),
        };
        if file::value(&table.read_only) {
            recipe.command.append(&mut recipe.read_only_arguments);
        }
        let files = file::Vm { files: file::value(&table.files), ..file::Vm::default() };
        let mut files = own_guest::read_files(source, &files, folder)?;
        files.extend(recipe.files.iter().map(|(path, text)| (path.clone(), text.clone().into())));
        let mut kernel_config =
            super::contents::kernel_options(source, &file::value(&table.kernel_config), folder)?;
        kernel_config.append(&mut recipe.kernel_config);
        if recipe.virtio_id > BLOCK_ID {
            kernel_config.extend(extended_kernel());
        }
        let backends = [("vhost-device-vsock", false), ("vhost-vsock", true)];
        let is_in_kernel = super::device::backend(source, table, &backends)?;
        recipe.from_crate.take_if(|_| is_in_kernel);
        Ok(Self {
            recipe,
            is_in_kernel,
            tag: tag.map(Spanned::to_string).unwrap_or_default(),
            storage,
            mount: table.mount.clone().map(Spanned::into_inner),
            cid: table.cid.as_ref().map_or(cid, |cid| *cid.get_ref()),
            source: backing,
            files,
            kernel_config,
        })
    }

    /// The key whose value it cannot share with `other` in one service VM, if both have the same.
    pub(super) fn clash(&self, other: &Self) -> Option<&'static str> {
        let [a, b] = [self, other].map(|it| it.fill(std::slice::from_ref(&it.source)));
        if self.recipe.exclusive_source && other.recipe.exclusive_source && a == b {
            return Some("source");
        }
        (self.is_in_kernel && other.is_in_kernel && self.cid == other.cid).then_some("cid")
    }

    /// With only those placeholders left that the bridge fills.
    pub fn command(&self) -> Argv {
        self.fill(&self.recipe.command)
    }

    pub fn device_files(&self) -> Vec<String> {
        self.fill(&self.recipe.device_files)
    }

    fn fill(&self, words: &[String]) -> Vec<String> {
        let cid = self.cid.to_string();
        let values = [("{source}", &self.source), ("{tag}", &self.tag), ("{cid}", &cid)];
        let fill = |word: &String| {
            values.iter().fold(word.clone(), |word, (name, value)| word.replace(name, value))
        };
        words.iter().map(fill).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_has_a_socket_and_queues_that_a_link_carries() {
        for (name, text) in TYPES {
            let recipe: Recipe = toml::from_str(text).unwrap();
            assert!(recipe.uses("{socket}") && recipe.virtio_id != 0, "{name}");
            assert!(BridgeOptions::split(&recipe.command).is_ok(), "{name}");
            assert!((1..=MAX_QUEUES).contains(&recipe.queues.len()), "{name}");
        }
    }
}
