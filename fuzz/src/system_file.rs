//! A system file, and all that is derived from it for each board.

mod folder;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use system_plan::emit;
use system_plan::emit::microkit::{Description, ImageStore, Map};
use system_plan::{Access, Board, Hypervisor, Layout, System};
use vm_config::{BootLayout, Range, device_tree};

const NAME: &str = "system.toml";
/// Microkit's limits.
const MOST_PDS: usize = 63;
const CHANNELS: usize = 62;

static BOARDS: LazyLock<Vec<Board>> =
    LazyLock::new(|| Board::names().map(|name| Board::real(name, None).unwrap()).collect());

pub fn run(bytes: &[u8]) {
    plans(bytes);
}

/// Returns the number of boards that took the file.
pub fn plans(bytes: &[u8]) -> usize {
    let Some(text) = str::from_utf8(bytes).ok().filter(|text| folder::is_confined(text)) else {
        return 0;
    };
    let names_the_file = |error: &system_plan::Error| assert!(error.to_string().starts_with(NAME));
    let Ok(system) = System::parse(NAME, text, Some(&folder::path())).inspect_err(names_the_file)
    else {
        return 0;
    };
    let layout = |board: &Board| {
        Layout::new(system.clone(), board.clone(), Hypervisor::Sel4).inspect_err(names_the_file)
    };
    BOARDS.iter().flat_map(layout).inspect(check_layout).count()
}

fn check_layout(layout: &Layout) {
    let report = emit::report::Report { layout }.to_string();
    for vm in 0..layout.vms.len() {
        assert!(report.contains(layout.name(vm)));
        emit::root::software(layout, vm, Access::AsDeclared);
        // A VMM counts on this, and panics otherwise.
        let config = emit::vmm::config(layout, vm, Access::AsDeclared);
        let boot_layout = BootLayout::new(config.ram, &fake_guest::KERNEL, 64, 0).unwrap();
        let board = vm_config::FromBoard { seed: Some([0; 32]), serial_number: Some(0) };
        device_tree(&config, &boot_layout, board).unwrap();
    }
    let images = ImageStore::default().add(("kernel", 1), [("shared", 3 << 20), ("own", 1)]);
    let images = vec![images; layout.vms.len()];
    check_description(&emit::microkit::describe(
        layout,
        &images,
        Default::default(),
        Access::AsDeclared,
    ));
}

fn check_description(description: &Description) {
    let Description { regions, pds, channels, .. } = description;
    roxmltree::Document::parse(&description.to_string()).unwrap();
    assert!(pds.len() <= MOST_PDS && are_distinct(pds.iter().map(|pd| &pd.name)));
    assert_disjoint(
        regions.iter().filter_map(|it| Some(Range { base: it.physical?.0, size: it.size })),
    );
    let range = |map: &Map| Range { base: map.address, size: regions[map.region].size };
    for pd in pds {
        assert_disjoint(pd.maps.iter().map(range));
        pd.vm.iter().for_each(|vm| assert_disjoint(vm.maps.iter().map(range)));
        let ends = channels.iter().flat_map(|it| &it.ends).filter(|(name, _)| *name == pd.name);
        let mut ids = ends.map(|&(_, id)| id).chain(pd.irqs.iter().map(|irq| irq.channel));
        assert!(are_distinct(ids.clone()) && ids.all(|id| id < CHANNELS), "{}", pd.name);
        assert!(pd.budget <= pd.period && pd.vm.iter().all(|vm| vm.budget <= vm.period));
    }
}

fn are_distinct<T: Ord>(mut items: impl Iterator<Item = T>) -> bool {
    let mut seen = BTreeSet::new();
    items.all(|item| seen.insert(item))
}

fn assert_disjoint(ranges: impl Iterator<Item = Range<u64>>) {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|range| range.base);
    ranges.windows(2).for_each(|pair| assert!(pair[0].end() <= pair[1].base, "{pair:x?} overlap"));
}
