//! What a device type is. Each has one description, `images/devices/TYPE.toml`, which the planner
//! and the bridge obey. Text in it may hold placeholders for the device's keys.

use std::collections::BTreeMap;

use include_dir::{Dir, include_dir};
use serde::Deserialize;
use service_manifest::{Argv, Carries, Hang, Launch, Recovery};

use crate::{Size, Spanned};

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../images/devices");

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeviceType {
    pub virtio_id: u32,
    #[serde(default)]
    pub protocol: Protocol,
    pub queues: Vec<Queue>,
    /// Enough for every queue to be full of the largest requests.
    pub window: Size,
    /// The largest request that a block driver is allowed through a window.
    pub window_request: Option<Size>,
    pub storage: Option<Storage>,
    /// How the built-in guest mounts it. The device then takes the key `mount`.
    pub mount: Option<Mount>,
    /// The device takes `bytes_per_second` and `requests_per_second`.
    #[serde(default)]
    pub takes_limits: bool,
    /// Its image takes `sector_size`, and `{sector_size}` has a value.
    #[serde(default)]
    pub takes_sector_size: bool,
    #[serde(default)]
    pub keys: BTreeMap<String, Key>,
    #[serde(default)]
    pub drivers: Drivers,
    /// The system file's own options, for the built-in kernels at both ends.
    #[serde(skip)]
    pub kernel_config: Vec<Spanned<String>>,
    pub mock: Option<Mock>,
    /// The first that suits a device is its default.
    #[serde(rename = "backend")]
    pub backends: Vec<Backend>,
}

/// Which part of the virtio specification the bridge has to know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    #[default]
    Plain,
    Block,
    /// The device takes the keys of a NIC, and `{mtu}` has a value.
    Net,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    pub carries: Carries,
    pub entries: u16,
    /// Fewer, which a window can hold when they are all in use.
    pub in_window: Option<u16>,
    /// The same for a guest with pages of 16 or 64 KiB.
    pub with_large_pages: Option<u16>,
}

/// What the device keeps on its service VM's disk. It takes `size` and `read_only`, and the key
/// `image` or `folder`, whose placeholder is the path for the backend. An image is always raw, and
/// `{serial}` is its serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Storage {
    Image,
    /// A manager may replace or grow it.
    AttachableImage,
    Folder,
}

impl Storage {
    pub fn kind(self) -> volumes::Kind {
        match self {
            Self::Image | Self::AttachableImage => volumes::Kind::Disk,
            Self::Folder => volumes::Kind::Folder,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Mount {
    /// The file system on its image, which is made if that is blank.
    Ext4,
    /// One that the driver knows by a name.
    Tag { file_system: String, source: String },
}

/// A key of the type's own.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    pub value: ValueType,
    /// What editors show for it.
    #[serde(default)]
    pub help: String,
    /// It may use `{run}`, `{folder_name}` and `{guest_number}`, which counts from 3. Without a
    /// default the key is required.
    pub default: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum ValueType {
    Text {
        max_bytes: Option<usize>,
        starts_with: Option<String>,
    },
    Number {
        min: i64,
        max: i64,
    },
    OneOf(Vec<i64>),
    /// `ADAPTER:ADDRESS:ADDRESS`, with commas between several adapters.
    I2cClients,
}

/// Lines of a kernel's configuration for the built-in VM at each end, beyond `linux/base.config`.
/// The standard kernel gets them as modules, and loads those that are `=y` when it boots.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Drivers {
    pub guest: Vec<String>,
    pub service: Vec<String>,
}

/// What stands in for hardware in the service VM, unless the system file sets `key`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mock {
    pub key: String,
    /// Run once, however many devices ask for them.
    pub setup: Vec<Argv>,
    #[serde(default)]
    pub files: Files,
}

/// From a path in the service VM to one under `images/devices`.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Files(BTreeMap<String, String>);

/// There is no default for `recovery` or `hang`, as a wrong one would hide a failure.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backend {
    pub name: String,
    pub launch: Launch,
    pub recovery: Recovery,
    pub hang: Hang,
    /// Added to the command if that flag is set: `read_only`, `is_on_card` or `is_on_sel4`.
    #[serde(default)]
    pub arguments_if: BTreeMap<String, Argv>,
    /// Set if it can do without kicks, and added to the command to make it.
    pub polling_arguments: Option<Argv>,
    /// It serves the type's queues once for each vCPU, and `{queue_sets}` says how often. A NIC's
    /// control queue follows them.
    #[serde(default)]
    pub queues_for_each_vcpu: bool,
    /// It turns a NIC's packets into the service VM's own sockets, and so has no tap.
    #[serde(default)]
    pub uses_own_sockets: bool,
    /// Two devices with this backend, in one service VM, cannot agree in any of these.
    #[serde(default)]
    pub exclusive_keys: Vec<String>,
    #[serde(default)]
    pub hidden_features: Vec<u32>,
    /// What it may open under `/dev`. A `*` at the end stands for anything.
    #[serde(default)]
    pub device_files: Vec<String>,
    /// A file that its first start waits a few seconds for.
    pub awaits: Option<String>,
    /// Trestle's own.
    #[serde(default)]
    pub programs: Vec<String>,
    /// Debian's.
    #[serde(default)]
    pub packages: Vec<String>,
    #[serde(rename = "crate")]
    pub from_crate: Option<Crate>,
    #[serde(default)]
    pub files: Files,
}

/// A program from crates.io, which is built unmodified and installed in `/usr/bin`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Crate {
    pub name: String,
    pub version: String,
    /// In place of its default ones.
    pub features: Vec<String>,
}

fn file(path: &str) -> Option<&'static str> {
    FILES.get_file(path)?.contents_utf8()
}

impl DeviceType {
    pub fn names() -> impl Iterator<Item = &'static str> {
        FILES.files().filter_map(|file| file.path().to_str()?.strip_suffix(".toml"))
    }

    pub fn named(name: &str) -> Option<Self> {
        let parsed = toml::from_str(file(&format!("{name}.toml"))?);
        Some(parsed.unwrap_or_else(|error| panic!("{name}.toml is malformed: {error}")))
    }
}

impl Files {
    pub fn contents(&self) -> impl Iterator<Item = (String, Vec<u8>)> {
        let read = |name| file(name).unwrap_or_else(|| panic!("images/devices has no {name}"));
        self.0.iter().map(move |(path, name)| (path.clone(), read(name).into()))
    }
}

#[cfg(test)]
mod tests {
    use sel4_virt_sys::MAX_QUEUES;

    use super::*;

    fn all() -> impl Iterator<Item = (&'static str, DeviceType)> {
        DeviceType::names().map(|name| (name, DeviceType::named(name).unwrap()))
    }

    #[test]
    fn every_type_has_queues_that_a_link_carries_and_files_that_exist() {
        for (name, described) in all() {
            assert!((1..=MAX_QUEUES).contains(&described.queues.len()), "{name}");
            let mocks = described.mock.iter().map(|mock| &mock.files);
            let files = described.backends.iter().map(|backend| &backend.files).chain(mocks);
            assert!(files.flat_map(Files::contents).all(|(_, text)| !text.is_empty()), "{name}");
        }
    }

    #[test]
    fn late_calls_are_for_a_queue_that_the_type_has() {
        for (name, described) in all() {
            for backend in &described.backends {
                let Launch::Daemon(daemon) = &backend.launch else { continue };
                assert!(daemon.quirks.late_calls < Some(described.queues.len()), "{name}");
            }
        }
    }

    #[test]
    fn a_hang_of_any_daemon_can_be_noticed() {
        for (name, described) in all() {
            let has_requests = described.queues.iter().any(|queue| queue.carries.owes_answers());
            let mut daemons =
                described.backends.iter().filter(|it| matches!(it.launch, Launch::Daemon(_)));
            assert!(has_requests || daemons.all(|it| it.hang.ping_seconds.is_some()), "{name}");
        }
    }

    #[test]
    fn a_description_has_to_answer_for_recovery_and_for_hangs() {
        for key in ["recovery", "hang"] {
            let lines = file("rng.toml").unwrap().lines().filter(|line| !line.starts_with(key));
            let error = toml::from_str::<DeviceType>(&lines.collect::<Vec<_>>().join("\n"));
            assert_eq!(error.unwrap_err().message(), format!("missing field `{key}`"));
        }
    }
}
