//! What the board ought to hold, and the system file that it ought to show that through.

use std::collections::{BTreeMap, BTreeSet};

use ::volumes::Name;

pub const BLOCK: u32 = 4096;
pub const UPLOADS: &str = "/data/images/";

/// The value in each block or file that has one.
pub type Values = BTreeMap<u32, u32>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Disk {
    pub blocks: u32,
    pub values: Values,
}

#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    /// None for a folder.
    pub blocks: Option<u32>,
    pub renamed_from: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Guest {
    pub name: String,
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, Default)]
pub struct World {
    pub guests: Vec<Guest>,
    /// Uploads too, and the disks that no device names.
    pub disks: BTreeMap<String, Disk>,
    pub folders: BTreeMap<String, Values>,
    /// From a disk to the upload in its place.
    pub attached: BTreeMap<String, String>,
}

/// A block says where it belongs, so one that has strayed is seen.
pub fn block_text(block: u32, value: u32) -> String {
    format!("block {block} is {value}")
}

pub fn serial(name: &str) -> String {
    name.parse::<Name>().expect("the model's names are good").serial()
}

impl Disk {
    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; (self.blocks * BLOCK) as usize];
        for (&block, &value) in &self.values {
            let line = block_text(block, value) + "\n";
            bytes[(block * BLOCK) as usize..][..line.len()].copy_from_slice(line.as_bytes());
        }
        bytes
    }
}

impl World {
    pub fn system_file(&self) -> String {
        let names: Vec<&String> = self.guests.iter().map(|guest| &guest.name).collect();
        let mut text = format!(
            "[service.io]\nmemory = '192M'\npassthrough = ['storage']\nmanages = {names:?}\n"
        );
        for Guest { name: guest, devices } in &self.guests {
            text += &format!("[vm.{guest}]\nmemory = '96M'\n");
            for Device { name, blocks, renamed_from } in devices {
                let tag = serial(name);
                text += &format!("[[vm.{guest}.device]]\n");
                text += &match blocks {
                    Some(blocks) => {
                        format!("type = 'block'\nimage = '{name}'\nsize = '{}B'\n", blocks * BLOCK)
                    }
                    None => format!(
                        "type = 'fs'\nfolder = '{name}'\nsize = '8M'\ntag = '{tag}'\nmount = '/mnt/{tag}'\n"
                    ),
                };
                text.extend(renamed_from.iter().map(|old| format!("renamed_from = '{old}'\n")));
            }
        }
        text
    }

    /// Each with its guest, and its number there.
    pub fn devices(&self) -> Vec<(String, usize, Device)> {
        let numbered = |guest: &Guest| {
            let devices = guest.devices.iter().cloned().enumerate();
            devices.map(|(number, device)| (guest.name.clone(), number, device)).collect::<Vec<_>>()
        };
        self.guests.iter().flat_map(numbered).collect()
    }

    /// What a guest that has the disk of this name sees.
    pub fn served(&mut self, name: &str) -> &mut Disk {
        let name = self.attached.get(name).map_or(name, String::as_str);
        self.disks.get_mut(name).expect("the disk has been made")
    }

    /// Makes and grows what the system file names.
    pub fn settle(&mut self) {
        for (_, _, Device { name, blocks, .. }) in self.devices() {
            match blocks {
                None => drop(self.folders.entry(name).or_default()),
                Some(_) if self.attached.contains_key(&name) => {}
                Some(blocks) => {
                    let disk = self.disks.entry(name).or_default();
                    disk.blocks = disk.blocks.max(blocks);
                }
            }
        }
    }

    /// What `describe-volumes.sh` prints in each guest, and what `trestlectl disks` lists.
    pub fn appearance(&self) -> BTreeSet<String> {
        let mut lines = BTreeSet::new();
        for (guest, _, Device { name, blocks, .. }) in self.devices() {
            let serial = serial(&name);
            if blocks.is_none() {
                let files = self.folders[&name].iter();
                lines
                    .extend(files.map(|(file, value)| format!("{guest}: {serial}/{file} {value}")));
                continue;
            }
            let disk = &self.disks[self.attached.get(&name).unwrap_or(&name)];
            lines.insert(format!("{guest}: {serial} has {} blocks", disk.blocks));
            let texts = disk.values.iter().map(|(&block, &value)| block_text(block, value));
            lines.extend(texts.map(|text| format!("{guest}: {serial} {text}")));
        }
        let names = self.disks.keys().chain(self.folders.keys());
        lines.extend(names.map(|name| listed(name, self.attached.get(name).map(String::as_str))));
        lines
    }
}

pub fn listed(name: &str, attached: Option<&str>) -> String {
    format!("the board has {name}, with {attached:?} attached")
}
