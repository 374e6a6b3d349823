use system_plan::emit;
use system_plan::emit::microkit::{Description, ImageStore, Permissions};
use system_plan::{Access, Board, DEFAULT_SYSTEM, Hypervisor, Layout, System};

fn describe(text: &str) -> (Layout, Description) {
    describe_on(Board::real("qemu-virt", None).unwrap(), text)
}

fn describe_on(board: Board, text: &str) -> (Layout, Description) {
    let system = System::parse("s.toml", text, None).unwrap();
    let layout = Layout::new(system, board, Hypervisor::Sel4).unwrap();
    let images = ImageStore::default().add(("kernel", 1), [("initrd", 1)]);
    let images = vec![images; layout.vms.len()];
    let description =
        emit::microkit::describe(&layout, &images, Default::default(), Access::AsDeclared);
    (layout, description)
}

/// The memory, as against devices, in a VM's stage-2 tables.
fn reach<'a>(description: &'a Description, name: &str) -> Vec<(&'a str, Permissions)> {
    let mut vms = description.pds.iter().filter_map(|pd| pd.vm.as_ref());
    let maps = vms.find(|vm| vm.name == name).unwrap().maps.iter();
    let regions = maps.map(|map| (description.regions[map.region].name.as_str(), map.permissions));
    let mut regions: Vec<_> = regions.filter(|(name, _)| !name.starts_with("device-")).collect();
    regions.sort_by_key(|(name, _)| *name);
    regions
}

#[test]
fn with_the_window_a_service_vm_maps_no_other_guest_memory() {
    let (_, description) = describe(DEFAULT_SYSTEM);
    let names: Vec<_> = reach(&description, "io").into_iter().map(|(name, _)| name).collect();
    assert_eq!(
        names,
        [
            "events-io",
            "link-guest.0",
            "link-guest.1",
            "ram-io",
            "stub-io",
            "window-guest.0",
            "window-guest.1"
        ]
    );
}

#[test]
fn sharing_all_maps_the_guests_ram_once() {
    let (_, description) = describe(&DEFAULT_SYSTEM.replace("= \"window\"", "= \"all\""));
    let names: Vec<_> = reach(&description, "io").into_iter().map(|(name, _)| name).collect();
    assert_eq!(
        names,
        ["events-io", "link-guest.0", "link-guest.1", "ram-guest", "ram-io", "stub-io"]
    );
}

#[test]
fn a_guest_can_only_read_its_registers_and_cannot_see_its_links() {
    use Permissions::*;
    let (_, description) = describe(DEFAULT_SYSTEM);
    let expected = [
        ("ram-guest", WriteExecute),
        ("registers-guest.0", Read),
        ("registers-guest.1", Read),
        ("stub-guest", Execute),
        ("window-guest.0", Write),
        ("window-guest.1", Write),
    ];
    assert_eq!(reach(&description, "guest"), expected);
}

#[test]
fn no_two_regions_share_a_physical_page() {
    let (_, description) = describe(DEFAULT_SYSTEM);
    let placed =
        description.regions.iter().filter_map(|region| Some((region.physical?, region.size)));
    let mut placed: Vec<_> = placed.collect();
    placed.sort_unstable();
    assert!(placed.len() > 4 && placed.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
}

#[test]
fn a_vm_that_does_dma_sees_real_addresses_and_windows_are_aligned() {
    let (layout, _) = describe(DEFAULT_SYSTEM);
    let (io, guest) = (&layout.vms[0], &layout.vms[1]);
    assert_eq!(io.config.ram, io.ram.seen_in_place());
    let in_place = guest.windows.iter().map(|window| window.seen_in_place());
    assert!(io.config.served.iter().map(|link| link.window).eq(in_place));
    assert!(guest.windows.iter().all(|window| window.base.0 % (2 << 20) == 0));
}

#[test]
fn an_image_has_a_shell_and_an_agent_only_where_the_file_asks() {
    let (layout, _) = describe(&DEFAULT_SYSTEM.replacen("shell = true", "", 1));
    let open = [0, 1].map(|vm| {
        let init = emit::root::software(&layout, vm, Access::AsDeclared).unwrap().init;
        (
            init.shell,
            init.agent.is_some(),
            emit::vmm::config(&layout, vm, Access::AsDeclared).has_agent,
        )
    });
    assert_eq!(open, [(false, false, false), (true, true, true)]);
}

#[test]
fn no_two_vmms_share_an_endpoint() {
    let (_, description) = describe(DEFAULT_SYSTEM);
    let vmms = description.pds.iter().filter(|pd| pd.vm.is_some());
    let parents: Vec<_> = vmms.map(|pd| pd.parent.as_deref()).collect();
    assert_eq!(parents, [Some("supervisor-io"), Some("supervisor-guest")]);
    assert_eq!(description.pds.iter().filter(|pd| pd.parent.is_some()).count(), 2);
    assert!(!description.to_string().contains(" pp="));
}

#[test]
fn only_the_timer_and_one_vmm_map_the_page_of_a_seed() {
    let (_, description) = describe(DEFAULT_SYSTEM);
    let users = description.pds.iter().filter(|pd| {
        let maps = pd.maps.iter().chain(pd.vm.iter().flat_map(|vm| &vm.maps));
        maps.map(|map| &description.regions[map.region].name).any(|name| name == "timer-guest")
    });
    assert!(users.map(|pd| &pd.name).eq(["timer", "vmm-guest"]));
}

#[test]
fn the_console_runs_ahead_of_every_vmm() {
    let (_, description) =
        describe(&DEFAULT_SYSTEM.replace("[service.io]", "[service.io]\npriority = 20"));
    let console = description.pds.iter().find(|pd| pd.name == "console").unwrap();
    let mut vmms = description.pds.iter().filter(|pd| pd.vm.is_some());
    assert!(vmms.all(|pd| pd.priority < console.priority));
}

#[test]
fn a_gic_with_large_frames_is_mapped_where_its_two_pages_meet() {
    for (gic_frame_size, base) in [(None, 0x0804_0000), (Some(0x1_0000), 0x0804_f000)] {
        let board = Board { gic_frame_size, ..Board::real("qemu-virt", None).unwrap() };
        let (layout, description) = describe_on(board, DEFAULT_SYSTEM);
        let mut maps = description.pds.iter().flat_map(|pd| &pd.vm).flat_map(|vm| &vm.maps);
        let map =
            maps.find(|map| map.address == layout.vms[0].config.map.cpu_interface().0).unwrap();
        let region = &description.regions[map.region];
        assert_eq!(
            (region.physical, region.size),
            (Some(vm_config::PhysicalAddress(base)), 0x2000)
        );
    }
}

#[test]
fn check_says_who_can_draw_a_guests_traffic() {
    let report = |key| {
        let router = format!("[vm.router]\nmemory = '64M'\ndevice = [{{ type = 'net', {key} }}]");
        emit::report::Report { layout: &describe(&format!("{DEFAULT_SYSTEM}\n{router}")).0 }
            .to_string()
    };
    let counts = ["any_ip = false", "any_ip = true", "any_mac = true"]
        .map(|key| report(key).matches("can draw its network traffic").count());
    // The other guest, and the service VM.
    assert_eq!(counts, [0, 2, 2]);
}

#[test]
fn only_the_caretaker_reads_the_logbook_and_a_guest_reads_only_its_own_notice() {
    use Permissions::*;
    let (_, description) = describe(
        "[service.io]\nmemory = '64M'\npassthrough = ['storage']\ncontrols_board = true
         [vm.a]\nmemory = '64M'\n[vm.b]\nmemory = '64M'\nstandalone = true",
    );
    let seen = ["io", "a", "b"].map(|vm| {
        let mut regions = reach(&description, vm);
        regions.retain(|(name, _)| name.starts_with("notice") || *name == "logbook");
        regions
    });
    let all = ["logbook", "notice-a", "notice-b", "notice-io"].map(|name| (name, Write));
    assert_eq!(seen, [all.into(), vec![("notice-a", Read)], vec![]]);
}
