//! `type = "custom"`: a description that is made from the device's own table.

use std::collections::BTreeMap;
use std::path::Path;

use sel4_virt_sys::{CONFIG_BYTES, MAX_QUEUES};
use service_manifest::{Argv, Carries, ConfigWrites, Daemon, Hang, Launch, Quirks, Recovery};
use volumes::{Form, Kind, Name};

use super::Table;
use crate::device_type::{
    Backend, DeviceType, Drivers, Key, Mount, Protocol, Queue, Storage, ValueType,
};
use crate::system::{UserFiles, VolumeUse, check_packages, contents, user_files};
use crate::{Error, Size, Spanned};

pub(super) const NAME: &str = "custom";
pub(super) const KEYS: [&str; 11] = [
    "virtio_id",
    "queues",
    "command",
    "socket_suffix",
    "config_size",
    "window",
    "recovery",
    "device_files",
    "packages",
    "files",
    "kernel_config",
];
/// The keys that a command gets by naming them.
const PLACEHOLDER_KEYS: [(&str, ValueType, Option<&str>); 3] = [
    ("source", ValueType::Text { max_bytes: None, starts_with: None }, None),
    ("tag", ValueType::Text { max_bytes: Some(36), starts_with: None }, Some("{folder_name}")),
    ("cid", ValueType::Number { min: 3, max: 0xffff_fffe }, Some("{guest_number}")),
];
const DEFAULT_WINDOW: Size = Size(20 << 20);
/// Nothing is known of the daemon, so it gets long.
const HANG: Hang = Hang { request_seconds: 90, ping_seconds: Some(30) };

pub(super) fn describe(table: &Table, folder: Option<&Path>) -> Result<DeviceType, Error> {
    let (Some(id), Some(sizes), Some(command)) =
        (table.get::<u32>("virtio_id")?, table.get("queues")?, table.get::<Argv>("command")?)
    else {
        return Err(table.error("a custom device needs `virtio_id`, `queues` and `command`"));
    };
    let uses = |name: &str| command.get_ref().iter().any(|it| it.contains(&format!("{{{name}}}")));
    if *id.get_ref() == 0 {
        return Err(table.source.at(&id, "virtio's device IDs start at 1"));
    } else if !uses("socket") {
        let message = "put {socket} where the daemon takes its socket's path";
        return Err(table.source.at(&command, message));
    }
    // Whichever daemon serves it, the guest has the same driver, and a disk is still a disk.
    let mut stock_types = DeviceType::names().filter_map(DeviceType::named);
    let stock = stock_types.find(|stock| stock.virtio_id == *id.get_ref());
    let disk = stock.as_ref().filter(|stock| stock.protocol == Protocol::Block);
    let storage = [("image", Storage::Image), ("folder", Storage::Folder)];
    let storage = storage.into_iter().find(|(name, _)| uses(name)).map(|(_, storage)| storage);
    Ok(DeviceType {
        virtio_id: *id.get_ref(),
        protocol: disk.map_or(Protocol::Plain, |disk| disk.protocol),
        queues: queues(table, &sizes, disk.map_or(Carries::Buffers, |it| it.queues[0].carries))?,
        window: table.value("window")?.unwrap_or(DEFAULT_WINDOW),
        window_request: disk.and_then(|disk| disk.window_request),
        drivers: stock.map(|stock| stock.drivers).unwrap_or_default(),
        kernel_config: contents::kernel_options(
            table.source,
            &table.texts("kernel_config")?,
            folder,
        )?,
        backends: vec![backend(table, &command, sizes.get_ref().len())?],
        ..with_placeholders(storage, uses)
    })
}

/// What follows from the placeholders that a command `uses`.
fn with_placeholders(storage: Option<Storage>, uses: impl Fn(&str) -> bool) -> DeviceType {
    let keys = PLACEHOLDER_KEYS.into_iter().filter(|(name, ..)| uses(name));
    let keys = keys.map(|(name, value, default)| {
        let help = format!("Replaces {{{name}}} in `command`.");
        (name.into(), Key { value, help, default: default.map(String::from) })
    });
    let mount = Mount::Tag {
        file_system: "virtiofs".into(),
        source: if uses("tag") { "{tag}" } else { "{folder_name}" }.into(),
    };
    DeviceType {
        virtio_id: 0,
        protocol: Protocol::Plain,
        queues: Vec::new(),
        window: DEFAULT_WINDOW,
        window_request: None,
        storage,
        mount: (storage == Some(Storage::Folder)).then_some(mount),
        takes_limits: false,
        takes_sector_size: false,
        keys: keys.collect(),
        drivers: Drivers::default(),
        kernel_config: Vec::new(),
        mock: None,
        backends: Vec::new(),
    }
}

/// Between them, these have every key that a command can bring.
pub(super) fn widest() -> [DeviceType; 2] {
    [Storage::Image, Storage::Folder].map(|storage| with_placeholders(Some(storage), |_| true))
}

pub(super) fn read_packages(table: &Table) -> Result<Vec<Spanned<String>>, Error> {
    let packages = table.texts("packages")?;
    check_packages(table.source, &packages).map(|()| packages)
}

/// The daemon of such an image has been told to expect qcow2.
pub(super) fn check_raw(table: &Table, storage: Option<&VolumeUse>) -> Result<(), Error> {
    let is_qcow2 = |name: &Name| Form::of_disk_named(name.as_str().as_ref()) == Form::Qcow2;
    match storage.filter(|it| it.kind == Kind::Disk && table.type_name.get_ref() == NAME) {
        Some(VolumeUse { name, .. }) if is_qcow2(name.get_ref()) => {
            let message = format!(
                "a custom daemon is given a raw image; tell it so, and give the image another \
                 ending, with `renamed_from = \"{name}\"` to keep its data"
            );
            Err(table.source.at(name, message))
        }
        _ => Ok(()),
    }
}

fn queues(table: &Table, sizes: &Spanned<Vec<u16>>, carries: Carries) -> Result<Vec<Queue>, Error> {
    let list = sizes.get_ref();
    if !(1..=MAX_QUEUES).contains(&list.len()) || !list.iter().all(|size| size.is_power_of_two()) {
        let message = format!("list 1 to {MAX_QUEUES} queue sizes, each a power of two");
        return Err(table.source.at(sizes, message));
    }
    let queue = |&entries| Queue { carries, entries, in_window: None, with_large_pages: None };
    Ok(list.iter().map(queue).collect())
}

fn backend(table: &Table, command: &Spanned<Argv>, queue_count: usize) -> Result<Backend, Error> {
    let config_size = table.get::<u32>("config_size")?;
    if let Some(size) = config_size.as_ref().filter(|it| *it.get_ref() as usize > CONFIG_BYTES) {
        return Err(table.source.at(size, format!("config space is at most {CONFIG_BYTES} bytes")));
    }
    let (quirks, words) =
        split_quirks(command.get_ref()).map_err(|message| table.source.at(command, message))?;
    if let Some(queue) = quirks.late_calls.filter(|&queue| queue >= queue_count) {
        let last = queue_count - 1;
        let message =
            format!("--late-calls names queue {queue}, but the last of `queues` is queue {last}");
        return Err(table.source.at(command, message));
    }
    Ok(Backend {
        name: NAME.into(),
        launch: Launch::Daemon(Daemon {
            command: words.into(),
            socket_suffix: table.value("socket_suffix")?.unwrap_or_default(),
            config_size: config_size.map_or(0, Spanned::into_inner),
            quirks,
            confines_itself: false,
        }),
        recovery: read_recovery(table)?,
        hang: HANG,
        arguments_if: BTreeMap::new(),
        polling_arguments: None,
        queues_for_each_vcpu: false,
        uses_own_sockets: false,
        exclusive_keys: Vec::new(),
        hidden_features: Vec::new(),
        device_files: table.value("device_files")?.unwrap_or_default(),
        awaits: None,
        programs: Vec::new(),
        packages: Vec::new(),
        from_crate: None,
        files: Default::default(),
    })
}

fn read_recovery(table: &Table) -> Result<Recovery, Error> {
    let Some(value) = table.get::<toml::Value>("recovery")? else { return Ok(Recovery::None) };
    let recovery = value.get_ref().clone().try_into();
    recovery.map_err(|_| table.source.at(&value, r#"`recovery` is "none", "relay" or "resume""#))
}

/// The contents of `files`, by their paths in the service VM.
pub(super) fn read_files(table: &Table, folder: Option<&Path>) -> Result<UserFiles, Error> {
    let Some(files) = table.get::<BTreeMap<String, String>>("files")? else {
        return Ok(BTreeMap::new());
    };
    let placed = |text: &String| Spanned::new(files.span(), text.clone());
    let files = files.get_ref().iter().map(|(target, path)| (placed(target), placed(path)));
    user_files::read(table.source, files, folder)
}

/// The options for the bridge at the start of a command, and the rest of it.
fn split_quirks(command: &[String]) -> Result<(Quirks, &[String]), String> {
    let count = command.iter().take_while(|word| word.starts_with("--")).count();
    let mut quirks = Quirks::default();
    for word in &command[..count] {
        take_quirk(&mut quirks, word).ok_or_else(|| {
            format!(
                "`{word}` is not a program, nor one of --config-writes=ignore, \
                 --config-writes=whole, --config-word=OFFSET:VALUE, --display=PATH and \
                 --late-calls=QUEUE"
            )
        })?;
    }
    Ok((quirks, &command[count..]))
}

fn take_quirk(quirks: &mut Quirks, word: &str) -> Option<()> {
    match word.split_once('=')? {
        ("--config-writes", "ignore") => quirks.config_writes = ConfigWrites::Ignore,
        ("--config-writes", "whole") => quirks.config_writes = ConfigWrites::Whole,
        ("--config-word", text) => {
            let (offset, value) = text.split_once(':')?;
            let offset = offset.parse().ok().filter(|offset| offset % 4 == 0)?;
            quirks.config_words.push((offset, value.parse().ok()?));
        }
        ("--display", path) => quirks.display = Some(path.into()),
        ("--late-calls", queue) => quirks.late_calls = Some(queue.parse().ok()?),
        _ => return None,
    }
    Some(())
}
