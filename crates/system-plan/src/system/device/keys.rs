//! Which keys each type of device takes, for the reader and for the schema alike.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::num::NonZeroU64;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};
use volumes::Kind;

use super::{custom, nic};
use crate::device_type::{DeviceType, Key, Protocol, ValueType};
use crate::system::Address;
use crate::system::schema::SizeText;
use crate::system::storage::WITHOUT_LOCKS;

pub(super) fn of(description: &DeviceType) -> Vec<&str> {
    let mut keys = vec!["type", "service", "backend"];
    if let Some(storage) = description.storage {
        keys.extend(match storage.kind() {
            Kind::Disk => &["image"][..],
            Kind::Folder => &["folder", WITHOUT_LOCKS],
        });
        keys.extend(["size", "read_only", "renamed_from"]);
    }
    if description.protocol == Protocol::Net {
        keys.extend(nic::KEYS);
    }
    if description.takes_limits {
        keys.extend(["bytes_per_second", "requests_per_second"]);
    }
    keys.extend(description.takes_sector_size.then_some("sector_size"));
    keys.extend(description.mount.as_ref().map(|_| "mount"));
    keys.extend(description.keys.keys().map(String::as_str));
    let can_poll = description.backends.iter().any(|it| it.polling_arguments.is_some());
    keys.extend(can_poll.then_some("polling"));
    keys
}

/// Every key that is not a type's own.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Common {
    /// The service VM that serves it, if there are several.
    service: String,
    /// The disk's name. A file with this path is imported once.
    image: String,
    /// The folder's name. A folder with this path is imported once.
    folder: String,
    /// Lets several guests write to the folder, though a lock holds in only one.
    allow_writers_without_locks: bool,
    /// A disk is made at this size, or grown to it. A folder holds no more than this.
    size: SizeText,
    /// The guest cannot write to it.
    read_only: bool,
    /// The name under which the board has this data so far.
    renamed_from: String,
    /// What the guest sees: 512, the default, or 4096.
    #[schemars(extend("enum" = [512, 4096]))]
    sector_size: u64,
    /// Where the built-in guest mounts it. A blank disk gets an ext4 first.
    mount: String,
    /// Its MAC address. The default is a hash of the board's and of the device's name.
    mac: String,
    /// Lets the guest send from other MAC addresses, as a bridge does.
    any_mac: bool,
    /// Lets the guest use any IP address, as a router or a DHCP server must.
    any_ip: bool,
    /// The network that it is on.
    network: String,
    /// The guest's address: "dhcp", "none", or one such as "192.168.1.3/24".
    address: Address,
    /// The guest's default route, with a fixed `address`.
    gateway: Ipv4Addr,
    /// The guest's name servers.
    dns: Vec<Ipv4Addr>,
    /// A limit on its bytes.
    bytes_per_second: SizeText,
    /// A limit on its requests or packets.
    requests_per_second: NonZeroU64,
    /// With false, its backend always waits to be kicked.
    polling: bool,
    /// From the virtio specification.
    virtio_id: u32,
    /// The size of each queue.
    queues: Vec<u16>,
    /// The vhost-user daemon, with {socket} where it takes its socket's path.
    command: Vec<String>,
    /// What the daemon adds to the socket's path.
    socket_suffix: String,
    /// The bytes of config space.
    config_size: u32,
    /// Must hold all that the driver has in flight. The default is "20MiB".
    window: SizeText,
    /// What follows when the daemon dies.
    #[schemars(extend("enum" = ["none", "relay", "resume"]))]
    recovery: String,
    /// What the daemon may open under /dev.
    device_files: Vec<String>,
    /// Debian packages for the service VM.
    packages: Vec<String>,
    /// Files and folders for the service VM: from the path there to the one beside this file.
    files: BTreeMap<String, String>,
    /// Options for the built-in kernels at both ends.
    kernel_config: Vec<String>,
}

/// Of a guest's list of devices.
pub fn list_schema(generator: &mut SchemaGenerator) -> Schema {
    let common = Common::json_schema(generator).to_value()["properties"].take();
    let stock = DeviceType::names().filter_map(|name| Some((name, DeviceType::named(name)?)));
    let mut tables: Vec<Value> = stock.map(|(name, it)| table(name, &[it], &[], &common)).collect();
    tables.push(table(custom::NAME, &custom::widest(), &custom::KEYS, &common));
    json_schema!({ "type": "array", "items": { "oneOf": tables } })
}

/// With the keys of any of `descriptions`, and `more`.
fn table(name: &str, descriptions: &[DeviceType], more: &[&str], common: &Value) -> Value {
    let mut properties = Map::new();
    for description in descriptions {
        let backends: Vec<&str> = description.backends.iter().map(|it| it.name.as_str()).collect();
        for &key in of(description).iter().chain(more).chain(&["polling"]) {
            let schema = match (key, description.keys.get(key)) {
                (_, Some(own)) => own_key(own),
                ("type", _) => json!({ "const": name, "description": "The type of the device." }),
                ("backend", _) if backends.is_empty() => continue,
                ("backend", _) => json!({
                    "enum": backends,
                    "description": "What serves it in the service VM. The first is the default.",
                }),
                _ => common[key].clone(),
            };
            properties.insert(key.into(), schema);
        }
    }
    json!({
        "title": name,
        "type": "object",
        "properties": properties,
        "required": ["type"],
        "additionalProperties": false,
    })
}

fn own_key(key: &Key) -> Value {
    let mut schema = match &key.value {
        ValueType::Text { .. } | ValueType::I2cClients => json!({ "type": "string" }),
        // With or without quotes.
        ValueType::Number { min, max } => {
            json!({ "type": ["integer", "string"], "minimum": min, "maximum": max })
        }
        ValueType::OneOf(numbers) => json!({ "type": ["integer", "string"], "examples": numbers }),
    };
    schema["description"] = key.help.as_str().into();
    schema
}
