//! A board's device tree nodes, from their TOML form.

use toml::{Table, Value};
use vm_config::{FIRST_FREE_PHANDLE, Line, Node, interrupt_parent};

use super::{Hardware, Interrupt};

/// The nodes of one VM's devices, whose interrupts it knows by their place in `interrupts`.
///
/// In a list of cells, `"interrupt N"` stands for the controller and the cells of the board's
/// interrupt N, and `"&name"` for the node that has `phandle = ["&name"]`.
pub(crate) fn device_nodes(
    devices: &[&Hardware],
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
