use system_plan::board::KernelMemory;
use system_plan::emit;
use system_plan::emit::microkit::ImageStore;
use system_plan::{Access, Board, DEFAULT_SYSTEM, Hypervisor, Layout, System};
use vm_config::PhysicalAddress;
use vm_config::PhysicalRange;
use vm_config::pd::FACT_BYTES;

const GIB: u64 = 1 << 30;

fn layout(model: &str, text: &str) -> Result<Layout, String> {
    let system = System::parse("s.toml", text, None).map_err(|error| error.to_string())?;
    Layout::new(system, Board::real("rpi4", Some(model))?, Hypervisor::Sel4)
        .map_err(|error| error.to_string())
}

fn two_owners(first: &str, second: &str) -> Result<Layout, String> {
    let vm = |name, device| format!("[vm.{name}]\nmemory = '64M'\npassthrough = ['{device}']\n");
    layout("4", &(vm("a", first) + &vm("b", second)))
}

#[test]
fn a_page_or_a_dependency_is_never_split() {
    let refusal = |first, second| two_owners(first, second).unwrap_err();
    assert!(refusal("uart", "uart5").starts_with("s.toml:6: `uart5` shares a page with `uart`"));
    assert!(refusal("storage", "usb").contains("`usb` needs `mailbox`, which a has already"));
    assert!(refusal("net", "mailbox").contains("no device `mailbox`"));
    assert!(two_owners("i2c", "uart").is_ok());
}

#[test]
fn an_interrupt_is_never_split() {
    let mut board = Board::real("rpi4", None).unwrap();
    board.devices.get_mut("uart5").unwrap().pages.clear();
    let text =
        "[vm.a]\nmemory='64M'\npassthrough=['uart']\n[vm.b]\nmemory='64M'\npassthrough=['uart5']";
    let error = Layout::new(System::parse("s.toml", text, None).unwrap(), board, Hypervisor::Sel4)
        .unwrap_err();
    assert!(error.to_string().contains("shares an interrupt"));
}

#[test]
fn the_sd_cards_owner_and_its_windows_lie_in_the_first_gib_on_every_model() {
    for model in ["1gb", "2gb", "4gb", "8gb"] {
        let layout = layout(model, DEFAULT_SYSTEM).unwrap();
        let reached = layout.vms[1].windows.iter().chain([&layout.vms[0].ram]);
        // The GPU has the top 76 MiB.
        assert!(
            reached.into_iter().all(|range| range.end() <= PhysicalAddress(GIB - (76 << 20))),
            "{model}"
        );
        assert_eq!(layout.vms[0].config.ram, layout.vms[0].ram.seen_in_place());
    }
}

#[test]
fn the_owner_of_usb_lies_where_the_mailbox_and_pcie_both_reach() {
    assert!(two_owners("usb", "net").unwrap().vms[0].ram.end() <= PhysicalAddress(GIB));
}

#[test]
fn a_system_that_cannot_fit_is_explained() {
    let error = layout("8", &DEFAULT_SYSTEM.replace("256MiB", "1GiB")).unwrap_err();
    assert!(
        error.contains("io needs 1 GiB below 1 GiB, which is all that its devices can reach"),
        "{error}"
    );
    assert!(layout("3", DEFAULT_SYSTEM).unwrap_err().contains("no model `3`"));
}

#[test]
fn devices_are_mapped_uncached_and_none_claims_to_be_coherent() {
    let layout = layout("4", DEFAULT_SYSTEM).unwrap();
    let images = ImageStore::default().add(("kernel", 1), [("initrd", 1)]);
    let images = vec![images; 2];
    let regions =
        emit::microkit::describe(&layout, &images, Default::default(), Access::AsDeclared).regions;
    let devices: Vec<_> = regions
        .iter()
        .filter(|region| region.physical >= Some(PhysicalAddress(0xfc00_0000)))
        .collect();
    assert!(devices.len() >= 7 && devices.iter().all(|region| !region.cached));
    assert!(!format!("{:?}", layout.vms[0].config.passthrough_nodes).contains("dma-coherent"));
}

#[test]
fn the_firmwares_facts_fit_above_its_spin_table_in_the_first_page() {
    let board = Board::real("rpi4", None).unwrap();
    assert!(
        board
            .facts()
            .iter()
            .all(|(address, _)| *address >= 0x800 && address + FACT_BYTES <= 0x1000)
    );
    let script = emit::card::boot_script(&layout("4", DEFAULT_SYSTEM).unwrap());
    assert!(
        ["/emmc2bus dma-ranges", "/ serial-number", "/chosen rng-seed"]
            .iter()
            .all(|fact| script.contains(fact))
    );
}

#[test]
fn every_board_loads_with_no_more_interrupts_than_a_vm_can_take() {
    for board in Board::names().flat_map(|name| [Board::real(name, None), Board::emulated(name)]) {
        let interrupts = board.unwrap().devices.into_values().flat_map(|device| device.interrupts);
        assert!(interrupts.count() <= vm_config::MAX_PASSTHROUGH_INTERRUPTS);
    }
}

#[test]
fn the_processor_is_not_left_at_its_idle_clock() {
    let config = emit::card::firmware_config(&layout("4", DEFAULT_SYSTEM).unwrap());
    assert!(config.lines().any(|line| line == "force_turbo=1"));
}

#[test]
fn vms_get_only_ram_that_the_sdks_kernel_has() {
    let refit = |start: u64, end: u64| {
        let banks = vec![PhysicalRange { base: PhysicalAddress(start), size: end - start }];
        let memory = KernelMemory {
            banks,
            kernel_base: PhysicalAddress(start),
            loader_base: start + (256 << 20),
        };
        let layout = layout("4", "[vm.a]\nmemory = '64M'").unwrap().for_build(0, &memory);
        layout.map(|layout| (layout.board.ram[0].base.0, layout.vms[0].ram.end().0))
    };
    assert_eq!(refit(2 << 20, 512 << 20).unwrap(), (16 << 20, 496 << 20));
    assert_eq!(refit(64 << 20, 640 << 20).unwrap(), (64 << 20, 624 << 20));
    assert!(refit(0, 512 << 20).unwrap_err().to_string().contains("firmware leaves at 0x800"));
}
