//! The system file's keys, with the place of each value. Their comments are the help that editors
//! show, through `trestle schema`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;

use schemars::JsonSchema;
use serde::Deserialize;
use vm_config::Restart;

use super::schema::{self, SizeText};
use super::service::{Command, ContainerKeys, ServiceKeys, ShortOrTable};
use super::time::Time;
use super::{Address, Profile, SharedMemory};
use crate::{Size, Spanned};

type Text = Spanned<String>;

/// A Trestle system.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct System {
    /// How the board starts.
    pub boot: Boot,
    /// Lets the board take signed updates, and go back from one that fails.
    pub update: Option<Spanned<Update>>,
    /// Service VMs, by name. They drive the board's devices and run the guests' backends.
    pub service: BTreeMap<Text, Vm>,
    /// Guests, by name.
    pub vm: BTreeMap<Text, Vm>,
    /// Networks, by name. They replace their service VM's one default network.
    pub network: BTreeMap<Text, Network>,
    /// Native seL4 components, by name.
    pub pd: BTreeMap<Text, Component>,
    /// Memory that two VMs or components share, by name.
    pub region: BTreeMap<Text, Region>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "the table [boot]")]
pub struct Boot {
    /// Whether a key stops U-Boot at its prompt.
    pub prompt: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "the table [update]")]
pub struct Update {
    /// The board takes only systems that are signed with this key, from `make-key`.
    pub public_key: Text,
    /// This system's. The board takes none that is older than the one that it has confirmed.
    pub version: u64,
    /// How long this system may take to come up after an update. The default is "5min".
    pub confirm_within: Option<Spanned<Time>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table such as [vm.NAME]")]
pub struct Vm {
    /// Its RAM, such as "256MiB". Every VM needs this key.
    #[schemars(with = "Option<SizeText>")]
    pub memory: Option<Spanned<Size>>,
    /// One vCPU for each entry, on the core of that number. The default is `[0]`.
    pub cores: Option<Spanned<Vec<u8>>>,
    /// From 0 to 20, by default 10. The highest on a core runs.
    pub priority: Option<Spanned<u8>>,
    /// How long it may run in each `period`, such as "2ms".
    pub budget: Option<Spanned<Time>>,
    /// The period of its `budget`, by default "10ms".
    pub period: Option<Spanned<Time>>,
    /// The board's devices that it owns, such as "net" and "storage".
    pub passthrough: Vec<Text>,
    /// The regions that it shares.
    pub regions: Vec<Text>,
    /// How long it may hang before it is restarted: 2 to 120 seconds, or "off".
    pub watchdog: Option<Spanned<Time>>,
    /// When it is started again. The default is "on-failure".
    #[schemars(schema_with = "schema::restart")]
    pub restart: Restart,
    /// Added to the built-in kernel's command line. With `kernel`, the whole line.
    pub cmdline: Option<Text>,

    /// Debian 13 packages to install.
    pub packages: Vec<Text>,
    /// Files and folders to add: from the path in the VM to the one beside this file.
    pub files: BTreeMap<Text, Text>,
    /// Files for its drivers, by their names under /lib/firmware.
    pub firmware: BTreeMap<Text, Text>,
    /// Lines such as "CONFIG_DUMMY=y", or files of them, for its built-in kernel.
    pub kernel_config: Vec<Text>,
    /// Commands that run once, in order, as it starts.
    pub startup: Vec<Spanned<Command>>,
    /// Commands that stay in the foreground, and are started again if they end.
    pub services: Vec<Spanned<ShortOrTable<Command, ServiceKeys>>>,
    /// Whether an image from `build-image` has a root shell on its console.
    pub shell: bool,
    /// With true, it does not wait for the board's caretaker, and takes no time or identity from it.
    pub standalone: bool,

    /// A service VM's own: "dhcp", "none", or one such as "192.168.1.2/24".
    pub address: Option<Spanned<Address>>,
    /// A service VM's default route, with a fixed `address`.
    pub gateway: Option<Spanned<Ipv4Addr>>,
    /// A service VM's name servers.
    pub dns: Vec<Spanned<Ipv4Addr>>,
    /// How much a service VM has.
    pub profile: Option<Spanned<Profile>>,
    /// The guests that this service VM's `trestlectl` controls.
    pub manages: Vec<Text>,
    /// Files of public keys that may reach `trestlectl` over ssh.
    pub ssh_keys: Vec<Text>,
    /// Makes this service VM the board's caretaker, which can reset the board, reads every console, and sets every clock. [update] implies it.
    pub controls_board: Option<Spanned<bool>>,
    /// The caretaker's time servers, each as HOST or HOST:PORT.
    pub ntp: Vec<Text>,

    /// A Docker or OCI archive, whose entry point runs as this guest's service.
    pub container: Option<Spanned<ShortOrTable<String, ContainerKeys>>>,
    /// A root file system, as a tar archive or a folder, whose /sbin/init runs.
    pub root: Option<Text>,
    /// What service VMs map of this guest's memory.
    pub shared_memory: Option<Spanned<SharedMemory>>,
    /// Your own kernel or U-Boot, in place of the built-in Linux.
    pub kernel: Option<Text>,
    /// Goes with `kernel`.
    pub initrd: Option<Text>,
    /// With false, the guest waits for its manager to start it.
    pub autostart: Option<Spanned<bool>>,
    /// Lets its manager load images that are signed with this key.
    pub public_key: Option<Text>,
    /// Lets its manager load any image.
    pub load_unsigned: Option<Spanned<bool>>,
    /// The most that a loaded kernel and initrd take, by default "64MiB".
    #[schemars(with = "Option<SizeText>")]
    pub image_room: Option<Spanned<Size>>,
    /// The guest's virtio devices, in the order in which it finds them.
    #[schemars(schema_with = "super::device::list_schema")]
    pub device: Vec<Spanned<DeviceKeys>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as [network.NAME]")]
pub struct Network {
    /// The service VM that holds it, if there are several.
    pub service: Option<Text>,
    /// A NIC in that VM's `passthrough`. Without one, the network is isolated.
    pub port: Option<Text>,
    /// The 802.1Q tag that its frames have on `port`.
    pub vlan: Option<Spanned<u16>>,
    /// Its largest packet, by default 1500 bytes.
    pub mtu: Option<Spanned<u16>>,
    /// The service VM's own, by default "none".
    pub address: Option<Spanned<Address>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as [pd.NAME]")]
pub struct Component {
    /// Its Microkit program, an ELF file.
    pub program: Text,
    /// The core that it runs on, by default 0.
    pub core: Option<Spanned<u8>>,
    /// From 0 to 20, by default 10. The highest on a core runs.
    pub priority: Option<Spanned<u8>>,
    /// How long it may run in each `period`, such as "2ms".
    pub budget: Option<Spanned<Time>>,
    /// The period of its `budget`, by default "10ms".
    pub period: Option<Spanned<Time>>,
    /// The size of its stack.
    #[schemars(with = "Option<SizeText>")]
    pub stack: Option<Spanned<Size>>,
    /// Gives it a log on the serial line.
    pub log: Option<Log>,
    /// The regions that it shares.
    #[serde(default)]
    pub regions: Vec<Attachment>,
    /// The board's devices that it owns.
    #[serde(default)]
    pub devices: Vec<Attachment>,
    /// Files to map: from the variable that gets the address to the file.
    #[serde(default)]
    pub data: BTreeMap<Text, Text>,
}

/// How a component's program knows its log.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `symbol` and `channel`")]
pub struct Log {
    /// The variable that gets its address.
    pub symbol: Text,
    /// The channel to notify after a write.
    pub channel: Spanned<u8>,
}

/// How a component's program knows a region or a device.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `name`, `symbol` and `channel`")]
pub struct Attachment {
    /// The region's or the device's.
    pub name: Text,
    /// The variable that gets its address.
    pub symbol: Text,
    /// Of its doorbell, or of its first interrupt.
    pub channel: Spanned<u8>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as [region.NAME]")]
pub struct Region {
    /// Such as "4KiB".
    #[schemars(with = "SizeText")]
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
            .or(key("container", self.container.as_ref()))
            .or(key("root", self.root.as_ref()))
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
            .or(key("controls_board", self.controls_board.as_ref()))
            .or(key("ntp", self.ntp.first()))
    }

    /// A guest has these in its NIC's table.
    pub fn address_key(&self) -> Option<Key> {
        key("address", self.address.as_ref())
            .or(key("gateway", self.gateway.as_ref()))
            .or(key("dns", self.dns.first()))
    }

    pub fn built_in_only_key(&self) -> Option<Key> {
        key("firmware", self.firmware.keys().next())
            .or(key("kernel_config", self.kernel_config.first()))
            .or(key("container", self.container.as_ref()))
            .or(key("root", self.root.as_ref()))
            .or(key("startup", self.startup.first()))
            .or(key("services", self.services.first()))
    }
}
