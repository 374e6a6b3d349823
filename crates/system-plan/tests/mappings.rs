use system_plan::microkit::{Description, ImageFile, Permissions, VmImages};
use system_plan::{Access, Board, DEFAULT_SYSTEM, Plan, System};

fn describe(text: &str) -> (Plan, Description) {
    let system = System::parse("s.toml", text, None).unwrap();
    let plan = Plan::new(system, Board::real("qemu-virt", None).unwrap()).unwrap();
    let file = ImageFile { name: "image".into(), len: 1 };
    let images = vec![VmImages { kernel: file.clone(), initrd: file }; plan.vms.len()];
    let description = plan.microkit(&images, Default::default(), Access::AsDeclared);
    (plan, description)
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
        ["events-io", "link-guest.0", "link-guest.1", "ram-io", "window-guest.0", "window-guest.1"]
    );
}

#[test]
fn sharing_all_maps_the_guests_ram_once() {
    let (_, description) = describe(&DEFAULT_SYSTEM.replace("= \"window\"", "= \"all\""));
    let names: Vec<_> = reach(&description, "io").into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["events-io", "link-guest.0", "link-guest.1", "ram-guest", "ram-io"]);
}

#[test]
fn a_guest_can_only_read_its_registers_and_cannot_see_its_links() {
    use Permissions::*;
    let (_, description) = describe(DEFAULT_SYSTEM);
    let expected = [
        ("ram-guest", WriteExecute),
        ("registers-guest.0", Read),
        ("registers-guest.1", Read),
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
    let (plan, _) = describe(DEFAULT_SYSTEM);
    let (io, guest) = (&plan.vms[0], &plan.vms[1]);
    assert_eq!(io.config.ram, io.ram);
    assert_eq!(io.config.served.iter().map(|link| link.window).collect::<Vec<_>>(), guest.pools);
    assert!(guest.pools.iter().all(|pool| pool.base % (2 << 20) == 0));
}

#[test]
fn an_image_has_a_shell_and_an_agent_only_where_the_file_asks() {
    let (plan, _) = describe(&DEFAULT_SYSTEM.replacen("shell = true", "", 1));
    let open = [0, 1].map(|vm| {
        let init = plan.software(vm, Access::AsDeclared).unwrap().init;
        (init.shell, init.agent.is_some(), plan.vm_config(vm, Access::AsDeclared).has_agent)
    });
    assert_eq!(open, [(false, false, false), (true, true, true)]);
}
