use system_plan::emit::report::Report;
use system_plan::emit::{bridge, vmm};
use system_plan::{Access, Board, Hypervisor, Layout, System};

/// A service VM and a guest, each with these lines in its table.
fn layout(service: &str, guest: &str) -> Result<Layout, String> {
    let text = format!(
        "[service.io]\nmemory = '128M'\npassthrough = ['net', 'storage']\n{service}
         [vm.g]\nmemory = '64M'\n{guest}"
    );
    let board = Board::real("qemu-virt", None).unwrap();
    System::parse("s.toml", &text, None)
        .and_then(|system| Layout::new(system, board, Hypervisor::Sel4))
        .map_err(|error| error.to_string())
}

#[test]
fn the_report_says_what_runs_on_each_core() {
    let report = Report { layout: &layout("", "cores = [2, 1, 1]").unwrap() }.to_string();
    let expected = "Cores
  0: io (vCPU 0 and VMM; watches its guests' queues), Trestle's console and timer
  1: g (vCPUs 1, 2)
  2: g (vCPU 0 and VMM)
  3: idle
";
    assert!(report.contains(expected) && report.contains("3 vCPUs on cores 2, 1, 1"), "{report}");
}

#[test]
fn a_service_vm_spins_only_where_that_costs_nobody_any_time() {
    for (service, guest, expected) in [
        ("", "cores = [1]", true),
        ("cores = [3]", "", true),
        ("", "", false),
        ("", "cores = [1, 0]", false),
        ("budget = '5ms'", "cores = [1]", false),
        ("cores = [0, 2]", "cores = [1]", false),
    ] {
        let config = vmm::config(&layout(service, guest).unwrap(), 0, Access::Open);
        assert_eq!(config.may_spin, expected, "{service}, {guest}");
    }
}

#[test]
fn disks_and_nics_have_queues_for_each_vcpu_unless_they_are_limited() {
    let disk = "type = 'block', image = 'a', size = '16M'";
    for (device, expected) in [
        (disk.into(), 3),
        (format!("{disk}, requests_per_second = 100"), 1),
        // Three pairs, and the control queue.
        ("type = 'net'".into(), 7),
        ("type = 'net', bytes_per_second = '1M'".into(), 2),
        ("type = 'net', backend = 'passt'".into(), 2),
    ] {
        let layout = layout("", &format!("cores = [1, 2, 3]\ndevice = [{{ {device} }}]")).unwrap();
        assert_eq!(bridge::manifest(&layout, 0)[0].queues.len(), expected, "{device}");
    }
}

#[test]
fn a_budget_needs_room_on_each_of_its_cores() {
    let guest = "cores = [1, 2]\nbudget = '1ms'";
    assert!(layout("priority = 11\ncores = [3]", guest).is_ok());
    let error = layout("priority = 11\ncores = [2]", guest).map(drop).unwrap_err();
    assert!(error.contains("io has a higher priority on core 2, and no budget"), "{error}");
}
