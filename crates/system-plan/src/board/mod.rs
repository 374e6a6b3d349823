//! Boards, as the files in `images/boards` describe them.

mod memory;
mod tree;

use std::collections::BTreeMap;

pub use memory::KernelMemory;
use serde::Deserialize;
use toml::{Table, Value};
pub(crate) use tree::device_nodes;
use vm_config::PhysicalAddress;
use vm_config::pd::{Alarm, BootWords, Entropy, FACT_BYTES, Power, RegisterWrite, Rtc, Uart};
use vm_config::{DeviceMap, PAGE, PhysicalRange, Trigger};

use crate::error::choices;

const BOARDS: [(&str, &str); 2] = [
    ("qemu-virt", include_str!("../../../../images/boards/qemu-virt.toml")),
    ("rpi4", include_str!("../../../../images/boards/rpi4.toml")),
];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Board {
    pub name: String,
    pub sdk_board: String,
    pub cores: u8,
    /// The most that VMs can have. A build narrows it to what its SDK's kernel leaves.
    pub ram: Vec<PhysicalRange>,
    pub load_address: u64,
    pub virtual_cpu_interface: u64,
    /// The size of each of that interface's two frames, if it is more than a page.
    pub gic_frame_size: Option<u64>,
    pub emulated_devices: u64,
    /// Where the boot script leaves properties of the firmware's device tree.
    pub firmware_facts: Option<u64>,
    /// RAM that seL4 leaves alone, where an emulator can put the VMs' images.
    pub preload: Option<PhysicalRange>,
    /// A file in a service VM that tells this board from others. The default is the NIC's address.
    pub identity: Option<String>,
    /// The file in `images/linux` that has the drivers for its devices.
    pub kernel_config: Option<String>,
    pub card: Option<Card>,
    pub update: Option<Updating>,
    /// What a system with a caretaker needs.
    pub power: Option<Power>,
    pub emulator: Option<Emulator>,
    pub console: Console,
    pub timer: Timer,
    pub devices: BTreeMap<String, Hardware>,
}

/// Arguments of `fdtput`, less the file.
pub type TreeEdits = Vec<Vec<String>>;

/// What goes on the boot partition of a board that starts from an SD card.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    pub packages: Vec<String>,
    /// Paths in those packages.
    pub files: Vec<String>,
    pub u_boot: String,
    /// Under Linux's `arch/arm64/boot/dts`.
    pub device_tree: String,
    pub device_tree_edits: TreeEdits,
    /// The lines of `config.txt`.
    pub config: Vec<String>,
}

/// What a system with `[update]` needs.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Updating {
    /// What messages call the board. An update for another name is refused.
    pub target: Option<String>,
    /// U-Boot's. `images/u-boot` has the changes to it.
    pub defconfig: String,
    /// U-Boot's command for the medium that has the system slots.
    pub interface: String,
    /// Linux's name for that medium, and the board's device that it is.
    pub medium: String,
    pub device: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Emulator {
    pub model: String,
    /// QEMU's arguments.
    pub machine: Vec<String>,
    /// More of them, for the single-core kernel.
    pub single_core: Vec<String>,
    pub device_tree_edits: TreeEdits,
    /// Devices that a system may ask for, and will not get.
    pub absent: Vec<String>,
    /// Replaces parts of the board.
    pub board: Table,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Console {
    pub uart: Uart,
    pub interrupt: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timer {
    pub alarm: Alarm,
    pub interrupt: u32,
    /// How often deadlines are checked even if the alarm does not ring.
    pub backstop_microseconds: u32,
    pub rtc: Option<Rtc>,
    pub entropy: Option<Entropy>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hardware {
    /// A system file cannot name it; it comes with the devices that need it.
    pub is_internal: bool,
    pub needs: Vec<String>,
    pub pages: Vec<PhysicalRange>,
    pub interrupts: Vec<Interrupt>,
    /// The end of the memory that the device can reach, if it does DMA.
    pub dma_limit: Option<PhysicalAddress>,
    /// Ends that DMA, whatever the device is doing.
    pub stop: Vec<RegisterWrite>,
    /// Linux's name for it, if it is a NIC.
    pub interface: Option<String>,
    /// Linux's name for it, if it is the data disk or the card.
    pub disk: Option<String>,
    /// For the built-in kernel of its VM.
    pub cmdline: Option<String>,
    /// Lines for `config.txt`, if any VM has it.
    pub config: Vec<String>,
    pub from_firmware: Vec<Fact>,
    /// A shell command that succeeds if it works.
    pub self_test: Option<String>,
    /// Its device tree nodes. A table is a node, and any other value a property.
    pub tree: Table,
}

/// A property that the firmware's tree, if it has it, supplies at boot.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fact {
    pub source: String,
    /// A top-level node of the device.
    pub node: String,
    pub property: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Interrupt {
    /// The GIC's interrupt ID.
    pub number: u32,
    pub trigger: Trigger,
}

impl Board {
    pub fn names() -> impl Iterator<Item = &'static str> {
        BOARDS.iter().map(|(name, _)| *name)
    }

    /// The real board, in its default model unless one is given.
    pub fn real(name: &str, model: Option<&str>) -> Result<Self, String> {
        Self::load(name, model, Table::new())
    }

    /// Every model of every board.
    pub fn all() -> impl Iterator<Item = Self> {
        BOARDS.iter().flat_map(|(name, text)| {
            let table: Table = toml::from_str(text).unwrap_or_default();
            let models = table.get("models").and_then(Value::as_table).into_iter().flatten();
            let models = models.map(|(model, _)| Some(model.as_str())).chain([None]);
            Vec::from_iter(models.filter_map(|model| Self::real(name, model).ok()))
        })
    }

    /// The board as QEMU has it.
    pub fn emulated(name: &str) -> Result<Self, String> {
        let real = Self::real(name, None)?;
        let Some(emulator) = real.emulator.clone() else { return Ok(real) };
        let mut board = Self::load(name, Some(&emulator.model), emulator.board)?;
        board.devices.extend(emulator.absent.into_iter().map(|name| (name, Hardware::default())));
        Ok(board)
    }

    fn load(name: &str, model: Option<&str>, changes: Table) -> Result<Self, String> {
        let Some((_, text)) = BOARDS.iter().find(|(known, _)| *known == name) else {
            return Err(format!("no board `{name}`; {}", choices(name, Self::names())));
        };
        let broken = |error: toml::de::Error| format!("the board {name} is malformed: {error}");
        let mut table: Table = toml::from_str(text).map_err(broken)?;
        let [default, models] = ["default_model", "models"].map(|key| table.remove(key));
        let models = models.as_ref().and_then(Value::as_table).cloned().unwrap_or_default();
        if let Some(wanted) = model.or(default.as_ref().and_then(Value::as_str)) {
            // `2`, `2G` and `2 GB` all mean the model `2gb`.
            let size =
                |name: &str| name.to_lowercase().trim_end_matches([' ', 'g', 'i', 'b']).to_owned();
            let Some((_, Value::Table(model))) =
                models.iter().find(|(name, _)| size(name) == size(wanted))
            else {
                return Err(format!(
                    "{name} has no model `{wanted}`; {}",
                    choices(wanted, models.keys().map(String::as_str))
                ));
            };
            merge(&mut table, model.clone());
        }
        merge(&mut table, changes);
        table.try_into().map_err(broken)
    }

    /// A large frame repeats its one page, so the last of the first frame adjoins the second.
    pub fn cpu_interface_pages(&self) -> PhysicalRange {
        let base = self.virtual_cpu_interface + self.gic_frame_size.unwrap_or(PAGE) - PAGE;
        PhysicalRange { base: PhysicalAddress(base), size: DeviceMap::CPU_INTERFACE_SIZE }
    }

    /// Where the boot script puts each fact. The random seed and the serial number come first.
    pub fn facts(&self) -> Vec<(u64, Fact)> {
        let Some(first) = self.firmware_facts else { return Vec::new() };
        let standard = [("/chosen", "", "rng-seed"), ("/", "board", "serial-number")];
        let standard = standard.map(|(source, node, property)| Fact {
            source: source.into(),
            node: node.into(),
            property: property.into(),
        });
        let wanted = self.devices.values().flat_map(|device| &device.from_firmware);
        let facts = standard.iter().chain(wanted.filter(|fact| !standard.contains(fact)));
        (0..).map(|index| first + index * FACT_BYTES).zip(facts.cloned()).collect()
    }

    /// Where the [`BootWords`] are, in the facts' page.
    pub fn boot_words(&self) -> Option<u64> {
        self.firmware_facts.map(|first| first - BootWords::BYTES)
    }

    pub fn serial_number_fact(&self) -> Option<u64> {
        self.firmware_facts.map(|first| first + FACT_BYTES)
    }
}

/// Tables merge, except that a device tree is replaced whole.
fn merge(table: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (table.get_mut(&key), change) {
            (Some(Value::Table(inner)), Value::Table(change)) if key != "tree" => {
                merge(inner, change)
            }
            (_, change) => _ = table.insert(key, change),
        }
    }
}
