//! The system file's keys, with the place of each value.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use super::{Address, SharedMemory};
use crate::Size;

type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct System {
    #[serde(default)]
    pub boot: Boot,
    #[serde(default)]
    pub service: BTreeMap<Text, Vm>,
    #[serde(default)]
    pub vm: BTreeMap<Text, Vm>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Boot {
    pub prompt: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as [vm.NAME]")]
pub struct Vm {
    pub memory: Option<Spanned<Size>>,
    pub cores: Option<Spanned<Vec<u8>>>,
    pub passthrough: Vec<Text>,
    pub packages: Vec<Text>,
    pub files: BTreeMap<Text, Text>,
    pub shell: bool,
    pub address: Option<Spanned<Address>>,
    pub cmdline: Option<Text>,
    pub shared_memory: Option<Spanned<SharedMemory>>,
    pub kernel: Option<Text>,
    pub initrd: Option<Text>,
    pub device: Vec<Spanned<Device>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[vm.NAME.device]] table")]
pub struct Device {
    pub r#type: Text,
    pub service: Option<Text>,
    pub backend: Option<Text>,
    pub polling: Option<Spanned<bool>>,
    pub image: Option<Text>,
    pub size: Option<Spanned<Size>>,
    pub read_only: Option<Spanned<bool>>,
    pub mac: Option<Text>,
    pub address: Option<Spanned<Address>>,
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
            .or(key("device", self.device.first()))
    }
}

impl Device {
    /// The keys that are set and that only some types take.
    pub fn specific_keys(&self) -> impl Iterator<Item = Key> {
        [
            key("backend", self.backend.as_ref()),
            key("image", self.image.as_ref()),
            key("size", self.size.as_ref()),
            key("read_only", self.read_only.as_ref()),
            key("mac", self.mac.as_ref()),
            key("address", self.address.as_ref()),
        ]
        .into_iter()
        .flatten()
    }
}
