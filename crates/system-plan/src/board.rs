//! Boards, as the files in `images/boards` describe them.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::{Table, Value};
use vm_config::pd::{Alarm, Entropy, Rtc, Uart};
use vm_config::{FIRST_FREE_PHANDLE, Line, Node, Range, Trigger, interrupt_parent};

const BOARDS: [(&str, &str); 1] =
    [("qemu-virt", include_str!("../../../images/boards/qemu-virt.toml"))];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Board {
    pub name: String,
    pub sdk_board: String,
    pub cores: u8,
    pub ram: Vec<Range>,
    pub load_address: u64,
    pub virtual_cpu_interface: u64,
    pub emulated_devices: u64,
    pub console: Console,
    pub timer: Timer,
    pub devices: BTreeMap<String, Device>,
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
    pub rtc: Option<Rtc>,
    pub entropy: Option<Entropy>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Device {
    pub pages: Vec<Range>,
    #[serde(default)]
    pub interrupts: Vec<Interrupt>,
    /// The end of the memory that the device can reach, if it does DMA.
    pub dma_limit: Option<u64>,
    /// Linux's name for it, if it is a NIC.
    pub interface: Option<String>,
    /// Where its data partition appears, if it is a disk.
    pub disk: Option<String>,
    /// Its device tree nodes. A table is a node, and any other value a property.
    pub tree: Table,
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

    pub fn named(name: &str) -> Option<Self> {
        let (_, text) = BOARDS.iter().find(|(known, _)| *known == name)?;
        Some(toml::from_str(text).expect("a test reads every board"))
    }
}

/// The nodes of one VM's devices, whose interrupts it knows by their place in `interrupts`.
///
/// In a list of cells, `"interrupt N"` stands for the controller and the cells of the board's
/// interrupt N, and `"&name"` for the node that has `phandle = ["&name"]`.
pub(crate) fn device_nodes(
    devices: &[&Device],
    interrupts: &[Interrupt],
    is_service: bool,
) -> Vec<Node> {
    let mut builder = Builder { interrupts, is_service, labels: Vec::new() };
    devices.iter().flat_map(|device| builder.node("", &device.tree).children).collect()
}

struct Builder<'a> {
    interrupts: &'a [Interrupt],
    is_service: bool,
    labels: Vec<String>,
}

impl Builder<'_> {
    fn node(&mut self, name: &str, table: &Table) -> Node {
        let mut node = Node { name: name.into(), ..Node::default() };
        for (key, value) in table {
            match value {
                Value::Table(child) => node.children.push(self.node(key, child)),
                _ => node.properties.push((key.clone(), self.bytes(value))),
            }
        }
        node
    }

    fn bytes(&mut self, value: &Value) -> Vec<u8> {
        match value {
            Value::Boolean(true) => Vec::new(),
            Value::Integer(cell) => u32::try_from(*cell).expect("a cell").to_be_bytes().into(),
            Value::Array(items) => items.iter().flat_map(|item| self.bytes(item)).collect(),
            Value::String(text) if text.starts_with('&') => self.phandle(text).to_be_bytes().into(),
            Value::String(text) => match text.strip_prefix("interrupt ") {
                Some(number) => {
                    self.interrupt(number).into_iter().flat_map(u32::to_be_bytes).collect()
                }
                None => format!("{text}\0").into(),
            },
            _ => panic!("a board's device tree cannot hold {value:?}"),
        }
    }

    fn phandle(&mut self, label: &str) -> u32 {
        if !self.labels.iter().any(|known| known == label) {
            self.labels.push(label.into());
        }
        let mut numbered = (FIRST_FREE_PHANDLE..).zip(&self.labels);
        numbered.find(|(_, known)| *known == label).map_or(0, |(phandle, _)| phandle)
    }

    fn interrupt(&self, number: &str) -> Vec<u32> {
        let index = self.interrupts.iter().position(|known| Ok(known.number) == number.parse());
        let index = index.expect("a device lists the interrupts that its nodes use");
        let cells = match self.is_service {
            true => vec![index.try_into().expect("a VM has few interrupts")],
            false => Line::Passthrough(index, self.interrupts[index].trigger).cells().into(),
        };
        [vec![interrupt_parent(self.is_service)], cells].concat()
    }
}
