//! The system file's keys, with the place of each value.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use vm_config::Restart;

use super::contents::Command;
use super::time::Time;
use super::{Address, Profile, SharedMemory};
use crate::Size;

type Text = Spanned<String>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct System {
    pub boot: Boot,
    pub service: BTreeMap<Text, Vm>,
    pub vm: BTreeMap<Text, Vm>,
    pub network: BTreeMap<Text, Network>,
    pub pd: BTreeMap<Text, Component>,
    pub region: BTreeMap<Text, Region>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [boot]")]
pub struct Boot {
    pub prompt: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as [vm.NAME]")]
pub struct Vm {
    pub memory: Option<Spanned<Size>>,
    pub cores: Option<Spanned<Vec<u8>>>,
    pub priority: Option<Spanned<u8>>,
    pub budget: Option<Spanned<Time>>,
    pub period: Option<Spanned<Time>>,
    pub passthrough: Vec<Text>,
    pub regions: Vec<Text>,
    pub watchdog: Option<Spanned<Time>>,
    pub restart: Restart,
    pub cmdline: Option<Text>,

    pub packages: Vec<Text>,
    pub files: BTreeMap<Text, Text>,
    pub firmware: BTreeMap<Text, Text>,
    pub kernel_config: Vec<Text>,
    pub startup: Vec<Spanned<Command>>,
    pub services: Vec<Spanned<Command>>,
    pub shell: bool,

    pub address: Option<Spanned<Address>>,
    pub profile: Option<Spanned<Profile>>,
    pub manages: Vec<Text>,
    pub ssh_keys: Vec<Text>,

    pub shared_memory: Option<Spanned<SharedMemory>>,
    pub kernel: Option<Text>,
    pub initrd: Option<Text>,
    pub autostart: Option<Spanned<bool>>,
    pub public_key: Option<Text>,
    pub load_unsigned: Option<Spanned<bool>>,
    pub image_room: Option<Spanned<Size>>,
    pub device: Vec<Spanned<DeviceKeys>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [network.NAME]")]
pub struct Network {
    pub service: Option<Text>,
    pub port: Option<Text>,
    pub vlan: Option<Spanned<u16>>,
    pub mtu: Option<Spanned<u16>>,
    pub address: Option<Spanned<Address>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [pd.NAME]")]
pub struct Component {
    pub program: Text,
    pub core: Option<Spanned<u8>>,
    pub priority: Option<Spanned<u8>>,
    pub budget: Option<Spanned<Time>>,
    pub period: Option<Spanned<Time>>,
    pub stack: Option<Spanned<Size>>,
    pub log: Option<Log>,
    #[serde(default)]
    pub regions: Vec<Attachment>,
    #[serde(default)]
    pub devices: Vec<Attachment>,
    #[serde(default)]
    pub data: BTreeMap<Text, Text>,
}

/// How a component's program knows its log.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `symbol` and `channel`")]
pub struct Log {
    pub symbol: Text,
    pub channel: Spanned<u8>,
}

/// How a component's program knows a region or a device.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `name`, `symbol` and `channel`")]
pub struct Attachment {
    pub name: Text,
    /// The variable that gets its address.
    pub symbol: Text,
    /// Of its doorbell, or of its first interrupt.
    pub channel: Spanned<u8>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [region.NAME]")]
pub struct Region {
    pub size: Spanned<Size>,
}

/// Tables in the order of the file.
pub fn in_order<T>(tables: BTreeMap<Text, T>) -> Vec<(Text, T)> {
    let mut tables: Vec<_> = tables.into_iter().collect();
    tables.sort_by_key(|(name, _)| name.span().start);
    tables
}

/// Which keys a device takes depends on its type.
pub type DeviceKeys = BTreeMap<Text, Spanned<toml::Value>>;

/// A key's value, or the default.
pub fn value<T: Clone + Default>(key: &Option<Spanned<T>>) -> T {
    key.clone().map(Spanned::into_inner).unwrap_or_default()
}

type Key = (&'static str, Range<usize>);

fn key<T>(name: &'static str, value: Option<&Spanned<T>>) -> Option<Key> {
    value.map(|value| (name, value.span()))
}

impl Vm {
    pub fn guest_only_key(&self) -> Option<Key> {
        key("shared_memory", self.shared_memory.as_ref())
            .or(key("kernel", self.kernel.as_ref()))
            .or(key("initrd", self.initrd.as_ref()))
            .or(key("autostart", self.autostart.as_ref()))
            .or(key("public_key", self.public_key.as_ref()))
            .or(key("load_unsigned", self.load_unsigned.as_ref()))
            .or(key("image_room", self.image_room.as_ref()))
            .or(key("device", self.device.first()))
    }

    pub fn service_only_key(&self) -> Option<Key> {
        key("profile", self.profile.as_ref())
            .or(key("manages", self.manages.first()))
            .or(key("ssh_keys", self.ssh_keys.first()))
    }

    pub fn built_in_only_key(&self) -> Option<Key> {
        key("firmware", self.firmware.keys().next())
            .or(key("kernel_config", self.kernel_config.first()))
            .or(key("startup", self.startup.first()))
            .or(key("services", self.services.first()))
    }
}
