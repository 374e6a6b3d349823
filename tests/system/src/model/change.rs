//! What guests and their manager do to a running board. Each change ends with a flush.

use fastrand::Rng;

use super::world::{BLOCK, Device, Disk, UPLOADS, World, block_text, serial};
use crate::script;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Write,
    Discard,
    WriteFile,
    DeleteFile,
    Resize,
    Put,
    PutQcow2,
    Attach,
    Detach,
    Remove,
}

impl Kind {
    /// In an order in which each can be done.
    pub const ALL: [Self; 11] = [
        Self::Write,
        Self::Discard,
        Self::WriteFile,
        Self::DeleteFile,
        Self::Resize,
        Self::PutQcow2,
        Self::Attach,
        Self::Write,
        Self::Detach,
        Self::Put,
        Self::Remove,
    ];
}

pub struct Change {
    pub vm: String,
    pub command: String,
    /// A guest that has to be off meanwhile.
    pub stopped: Option<String>,
    pub after: World,
}

/// None if there is nothing that such a change could be made to. `value` has not been used before.
pub fn choose(kind: Kind, before: &World, value: u32, rng: &mut Rng) -> Option<Change> {
    let mut world = before.clone();
    let suits = |device: &Device| match kind {
        Kind::WriteFile => device.blocks.is_none(),
        Kind::DeleteFile => before.folders.get(&device.name).is_some_and(|it| !it.is_empty()),
        Kind::Discard => {
            device.blocks.is_some() && !before.clone().served(&device.name).values.is_empty()
        }
        Kind::Detach => before.attached.contains_key(&device.name),
        // Only such a disk's service VM can convert an upload.
        Kind::Attach => device.name.ends_with(".qcow2"),
        _ => device.blocks.is_some(),
    };
    let devices: Vec<_> = before.devices().into_iter().filter(|it| suits(&it.2)).collect();
    let (guest, number, Device { name, .. }) = rng.choice(devices)?;
    let is_free = |upload: &&String| {
        upload.starts_with(UPLOADS) && before.attached.values().all(|it| it != *upload)
    };
    let upload = rng.choice(before.disks.keys().filter(is_free).cloned().collect::<Vec<_>>());
    let (on_disk, folder) =
        (script!("find-disk", serial(&name)), format!("/mnt/{}", serial(&name)));

    let command = match kind {
        Kind::Write => {
            let block = rng.u32(..world.served(&name).blocks);
            world.served(&name).values.insert(block, value);
            on_disk + &write_block(block, value, "$disk")
        }
        Kind::Discard => {
            let values = &mut world.served(&name).values;
            let block = *rng.choice(values.keys())?;
            values.remove(&block);
            on_disk + &format!("blkdiscard -o {} -l {BLOCK} $disk && sync $disk", block * BLOCK)
        }
        Kind::WriteFile => {
            let file = rng.u32(..4);
            world.folders.get_mut(&name)?.insert(file, value);
            format!("cd {folder} && echo {value} >new && sync new && mv new {file} && sync .")
        }
        Kind::DeleteFile => {
            let (file, _) = world.folders.get_mut(&name)?.pop_first()?;
            format!("cd {folder} && rm {file} && sync .")
        }
        Kind::Resize => {
            world.served(&name).blocks += rng.u32(1..64);
            format!("trestlectl resize {guest}.{number} {}B", world.served(&name).blocks * BLOCK)
        }
        Kind::Put | Kind::PutQcow2 => {
            let (blocks, ending) =
                (rng.u32(16..512), if let Kind::Put = kind { "img" } else { "qcow2" });
            let (block, file) = (rng.u32(..blocks), format!("{value}.{ending}"));
            let disk = Disk { blocks, values: [(block, value)].into() };
            world.disks.insert(format!("{UPLOADS}{file}"), disk);
            let format = ending.replace("img", "raw");
            format!(
                "rm -f up && truncate -s {} up && {} && qemu-img convert -f raw -O {format} up sent && \
                 trestlectl put {file} <sent",
                blocks * BLOCK,
                write_block(block, value, "up")
            )
        }
        Kind::Attach => {
            world.attached.insert(name, upload.clone()?);
            format!("trestlectl attach {guest}.{number} {}", upload?)
        }
        Kind::Detach => {
            world.attached.remove(&name);
            format!("trestlectl detach {guest}.{number}")
        }
        Kind::Remove => {
            world.disks.remove(upload.as_ref()?);
            format!("trestlectl remove {}", upload?.strip_prefix(UPLOADS)?)
        }
    };
    world.settle();
    let is_guests =
        matches!(kind, Kind::Write | Kind::Discard | Kind::WriteFile | Kind::DeleteFile);
    let stopped = matches!(kind, Kind::Attach | Kind::Detach).then(|| guest.clone());
    Some(Change { vm: if is_guests { guest } else { "io".into() }, command, stopped, after: world })
}

fn write_block(block: u32, value: u32, file: &str) -> String {
    let text = block_text(block, value);
    format!("echo {text} | dd of={file} bs={BLOCK} seek={block} conv=sync,notrunc,fsync")
}
