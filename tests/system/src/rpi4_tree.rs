//! What the emulator cannot show, checked against the device tree in Linux's own sources.

use std::collections::BTreeMap;
use vm_config::GuestAddress;
use vm_config::PhysicalAddress;

use anyhow::{Context, Error, Result};
use fdt::Fdt;
use fdt::node::FdtNode;
use system_plan::{Board, Hypervisor, Layout, System};
use vm_config::pd::{Alarm, Uart};
use vm_config::{BootLayout, Line, PhysicalRange, Trigger};

use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![case!(Kvm, the_rpi4_board_file_agrees_with_linuxs_device_tree)]
}

/// Properties whose values do not depend on the tree that they are in.
const PLAIN: [&str; 8] = [
    "compatible",
    "dma-ranges",
    "dma-coherent",
    "phy-mode",
    "broken-cd",
    "interrupt-names",
    "brcm,enable-ssc",
    "arm,primecell-periphid",
];

fn cells(node: FdtNode, name: &str) -> Vec<u32> {
    let bytes = node.property(name).map_or(&[][..], |property| property.value);
    bytes.as_chunks().0.iter().map(|cell| u32::from_be_bytes(*cell)).collect()
}

fn number(cells: &[u32]) -> u64 {
    cells.iter().fold(0, |value, &cell| value << 32 | u64::from(cell))
}

/// Each device on the root or on a bus there, with its parent, by physical address.
fn devices<'a, 'b>(tree: &'b Fdt<'a>) -> Result<BTreeMap<u64, [FdtNode<'b, 'a>; 2]>> {
    let root = tree.find_node("/").context("no root")?;
    let is_bus =
        |node: &FdtNode| node.compatible().is_some_and(|names| names.first() == "simple-bus");
    let mut found = BTreeMap::new();
    for bus in root.children().filter(is_bus).chain([root]) {
        let (width, size_width) = (bus.cell_sizes().address_cells, bus.cell_sizes().size_cells);
        let ranges = cells(bus, "ranges");
        for node in bus.children().filter(|node| node.property("reg").is_some()) {
            let address = number(&cells(node, "reg")[..width]);
            let translated = ranges.chunks(width + 2 + size_width).find_map(|range| {
                let offset = address.checked_sub(number(&range[..width]))?;
                (offset < number(&range[width + 2..]))
                    .then(|| number(&range[width..width + 2]) + offset)
            });
            found.insert(translated.unwrap_or(address), [node, bus]);
        }
    }
    Ok(found)
}

/// The GIC's IDs of a node's interrupts, which must all be level-triggered SPIs.
fn level_interrupts(node: FdtNode) -> Vec<u32> {
    let specifiers = cells(node, "interrupts");
    specifiers
        .chunks(3)
        .inspect(|cells| assert_eq!([cells[0], cells[2]], [0, 4]))
        .map(|cells| cells[1] + 32)
        .collect()
}

fn the_rpi4_board_file_agrees_with_linuxs_device_tree(lab: &Lab) -> Result<()> {
    let board = Board::real("rpi4", None).map_err(Error::msg)?;
    let file =
        lab.builder.linux.device_trees.join(&board.card.as_ref().context("no card")?.device_tree);
    let bytes = std::fs::read(file)?;
    let linux = Fdt::new(&bytes).map_err(Error::msg)?;
    let theirs = devices(&linux)?;

    let (Uart::BcmMini { address: uart }, Alarm::BcmSystemTimer { address: timer }) =
        (board.console.uart, board.timer.alarm)
    else {
        anyhow::bail!("the Pi has other devices")
    };
    assert_eq!(level_interrupts(theirs[&uart][0]), [board.console.interrupt]);
    assert_eq!(level_interrupts(theirs[&timer][0])[1], board.timer.interrupt);
    let gic = cells(theirs[&0xff84_1000][0], "reg");
    assert_eq!(0xff84_1000 + u64::from(gic[6] - gic[0]), board.virtual_cpu_interface);
    board
        .facts()
        .iter()
        .for_each(|(_, fact)| assert!(linux.find_node(&fact.source).is_some(), "{fact:?}"));

    let named: Vec<&String> = board
        .devices
        .iter()
        .filter(|(_, device)| !device.is_internal)
        .map(|(name, _)| name)
        .collect();
    let system =
        System::parse("test", &format!("[vm.all]\nmemory = '64M'\npassthrough = {named:?}"), None)?;
    let layout = Layout::new(system, board.clone(), Hypervisor::Sel4)?;
    let (vm, boot_layout) = (
        &layout.vms[0],
        BootLayout {
            device_tree: GuestAddress(0),
            kernel: GuestAddress(0),
            initrd: Default::default(),
            page_bytes: 0,
        },
    );
    let bytes = vm_config::device_tree(&vm.config, &boot_layout, Default::default())
        .map_err(|error| Error::msg(error.to_string()))?;
    let generated = Fdt::new(&bytes).map_err(Error::msg)?;
    let pages: Vec<PhysicalRange> =
        board.devices.values().flat_map(|device| device.pages.clone()).collect();
    let ours = devices(&generated)?;
    let ours: Vec<_> = ours.range(0xfc00_0000..0x1_0000_0000).collect();
    assert_eq!(ours.len(), 10);
    for (address, [node, bus]) in ours {
        let [their_node, their_bus] = theirs[address];
        for name in PLAIN {
            assert_eq!(cells(*node, name), cells(their_node, name), "{} {name}", node.name);
            assert_eq!(
                node.property(name).is_some(),
                their_node.property(name).is_some(),
                "{} {name}",
                node.name
            );
        }
        let size = cells(*node, "reg").pop();
        assert_eq!(size, cells(their_node, "reg").pop(), "{}", node.name);
        assert!(pages.iter().any(|page| page.base <= PhysicalAddress(*address)
            && address + u64::from(size.unwrap_or(0)) <= page.end().0));
        if bus.property("dma-ranges").is_some() {
            assert_eq!(cells(*bus, "dma-ranges"), cells(their_bus, "dma-ranges"), "{}", node.name);
        }
        let real = |specifier: &[u32]| {
            let index = (0..vm.interrupts.len()).position(|index| {
                Line::Passthrough(index, Trigger::Level).cells() == specifier[1..]
            });
            index.map(|index| vm.interrupts[index].number)
        };
        let interrupts: Vec<u32> =
            cells(*node, "interrupts-extended").chunks(4).filter_map(real).collect();
        assert!(level_interrupts(their_node).starts_with(&interrupts), "{}", node.name);
        assert_eq!(interrupts.is_empty(), level_interrupts(their_node).is_empty(), "{}", node.name);
    }
    Ok(())
}
