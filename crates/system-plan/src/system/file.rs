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

/// Declares a device's table, with the keys that only some types take.
macro_rules! device {
    ($($key:ident: $value:ty,)*) => {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a [[vm.NAME.device]] table")]
        pub struct Device {
            pub r#type: Text,
            pub service: Option<Text>,
            pub polling: Option<Spanned<bool>>,
            $(pub $key: Option<Spanned<$value>>,)*
        }

        impl Device {
            /// Those that are set.
            pub fn specific_keys(&self) -> impl Iterator<Item = Key> {
                [$(key(stringify!($key), self.$key.as_ref())),*].into_iter().flatten()
            }
        }
    };
}

device! {
    backend: String,
    image: String,
    size: Size,
    read_only: bool,
    mac: String,
    address: Address,
    source: String,
    folder: String,
    tag: String,
    mount: String,
    cid: u32,
    virtio_id: u32,
    queues: Vec<u16>,
    command: Vec<String>,
    socket_suffix: String,
    config_size: u32,
    window: Size,
    packages: Vec<Text>,
    files: BTreeMap<Text, Text>,
    kernel_config: Vec<Text>,
}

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
            .or(key("device", self.device.first()))
    }
}
