use std::fs;
use std::path::Path;

use service_manifest::Recovery;
use system_plan::emit::report::Report;
use system_plan::emit::{bridge, vmm};
use system_plan::{Access, Board, DEFAULT_SYSTEM, Hypervisor, Layout, System};

const SERVICE: &str = "[service.io]\nmemory = '128M'\npassthrough = ['net', 'storage']\n";

fn layout_in(folder: &Path, text: &str) -> Result<Layout, String> {
    let system = System::parse("s.toml", text, Some(folder)).map_err(|error| error.to_string())?;
    system.check_sources().map_err(|error| error.to_string())?;
    Layout::new(system, Board::real("qemu-virt", None).unwrap(), Hypervisor::Sel4)
        .map_err(|error| error.to_string())
}

/// `lines` go in a guest's table, whose header is line 4.
#[track_caller]
fn assert_refused(lines: &str, line: usize, cause: &str) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("text"), "not a kernel").unwrap();
    fs::write(folder.path().join("raw.qcow2"), [0; 512]).unwrap();
    fs::write(folder.path().join("qcow2.img"), b"QFI\xfb").unwrap();
    fs::write(folder.path().join("backed.qcow2"), [&b"QFI\xfb"[..], &[1; 28]].concat()).unwrap();
    let error = layout_in(folder.path(), &format!("{SERVICE}[vm.g]\n{lines}")).unwrap_err();
    assert!(error.starts_with(&format!("s.toml:{line}: ")) && error.contains(cause), "{error}");
}

fn with_device(keys: &str) -> Result<Layout, String> {
    layout_in(Path::new(""), &format!("{SERVICE}[vm.g]\nmemory = '64M'\ndevice = [{{ {keys} }}]"))
}

/// Without the place and the quoted line.
#[track_caller]
fn complaint(result: Result<Layout, String>) -> String {
    let error = result.map(drop).unwrap_err();
    error.lines().next().unwrap().split_once(": ").unwrap().1.into()
}

#[test]
fn a_bad_application_is_refused_at_its_line() {
    let nic = |keys| format!("device = [{{ type = 'net', {keys} }}]");
    let disk =
        |name| format!("{{ type = 'block', image = '{name}', size = '16M', mount = '/d/' }}");
    for (line, cause) in [
        ("container = { archive = 'a', usr = 'b' }", "unknown field `usr`"),
        ("root = 'a'\ncontainer = 'b'", "not both"),
        ("packages = ['fio']\ncontainer = 'a'", "install these in your own"),
        ("services = ['a']\nroot = 'a'", "its own init"),
        ("container = 'a'\nkernel = 'text'", "not for a `kernel`"),
        ("services = [{ command = 'a', ready = 0 }]", "a TCP port's number"),
        ("services = [{ command = 'a', environment = { 'A=' = '' } }]", "environment variable"),
        ("services = [{ command = 'a', folder = 'here' }]", "full path"),
        ("files = { '/a' = 'text', '/a/b' = 'text' }", "the same path"),
        ("gateway = '10.0.0.1'", "net device's table"),
        (&nic("gateway = '10.0.0.1'"), "fixed `address`"),
        (&nic("address = '10.0.1.2/24', gateway = '10.0.0.1'"), "fixed `address`"),
        (&format!("device = [{}, {}]", disk("a"), disk("b")), "the same `mount`"),
    ] {
        assert_refused(&format!("memory = '64M'\n{line}"), 6, cause);
    }
    let error = complaint(layout_in(Path::new(""), "[vm.g]\nmemory = '64M'\nroot = 'a'"));
    assert!(error.contains("needs \"storage\""), "{error}");
}

#[test]
fn only_on_a_card_does_a_discard_keep_its_blocks() {
    for (board, expected) in [("qemu-virt", false), ("rpi4", true)] {
        let system = System::parse("s", DEFAULT_SYSTEM, None).unwrap();
        let layout =
            Layout::new(system, Board::real(board, None).unwrap(), Hypervisor::Sel4).unwrap();
        let launch = format!("{:?}", bridge::manifest(&layout, 0)[0].launch);
        assert_eq!(launch.contains("--keep-blocks"), expected);
    }
}

#[test]
fn a_bad_vm_is_refused_at_its_line() {
    assert_refused("memroy = '1G'", 5, "unknown field `memroy`");
    assert_refused("", 4, "needs `memory`");
    assert_refused("memory = 512", 5, "a size with its unit");
    assert_refused("memory = '4G'", 5, "g needs 4 GiB, but the largest piece");
    assert_refused("memory = '8M'", 5, "needs 64 MiB");
    assert_refused("memory = '64M'\npassthrough = ['storag']", 6, "did you mean `storage`?");
    assert_refused("memory = '64M'\npassthrough = ['net']", 6, "already belongs to io");
    assert_refused("memory = '64M'\ncores = [4]", 6, "cores 0 to 3");
    assert_refused("memory = '64M'\ncores = [1, 4]", 6, "cores 0 to 3");
    assert_refused("memory = '64M'\ncores = [0, 1, 2, 3, 3]", 6, "from 1 to 4");
    assert_refused("memory = '64M'\npackages = ['a; rm']", 6, "not a Debian package");
    assert_refused("memory = '64M'\nfiles = { '/a/../b' = 'text' }", 6, "full path");
    assert_refused("memory = '64M'\nfiles = { '/proc/a' = 'text' }", 6, "hidden");
    assert_refused("memory = '64M'\nfiles = { '/a' = 'absent' }", 6, "cannot read");
    assert_refused("memory = '64M'\nkernel = 'absent'", 6, "cannot read");
    assert_refused("memory = '64M'\nkernel = 'text'", 6, "not an arm64 Linux Image");
    assert_refused(
        "memory = '64M'\nkernel = 'text'\ndevice = [{type = 'net'}]",
        6,
        "shared_memory",
    );
    assert_refused("memory = '64M'\n[vm.\"a'/><b\"]", 6, "a name is");
}

#[test]
fn a_bad_device_is_refused_at_its_line() {
    let refused = |keys: &str, line, cause| {
        assert_refused(&format!("memory = '64M'\n[[vm.g.device]]\n{keys}"), line, cause);
    };
    refused("type = 'blok'", 7, "did you mean `block`?");
    refused("type = 'net'\nsize = '1G'", 8, "a net device has no `size`");
    refused("type = 'net'\nmac = '01:00:00:00:00:01'", 8, "unicast");
    refused("type = 'net'\naddress = '10.0.0.1'", 8, "an address such as");
    refused("type = 'net'\nservice = 'other'", 8, "no service VM `other`");
    refused("type = 'block'\nimage = 'absent'", 8, "no `size`");
    refused("type = 'block'\nimage = 'text'", 8, "whole number of sectors");
    refused("type = 'block'\nimage = 'raw.qcow2'", 8, "not a qcow2 image");
    refused("type = 'block'\nimage = 'qcow2.img'", 8, "cut short");
    refused("type = 'block'\nimage = 'backed.qcow2'", 8, "backing file");
    let disk = "type = 'block'\nimage = 'a'\nsize = '1G'";
    refused(&format!("{disk}\n[[vm.g.device]]\n{disk}"), 12, "g.0 has a disk named a too");
}

#[test]
fn a_file_saved_on_windows_gives_the_same_plan() {
    let folder = tempfile::tempdir().unwrap();
    let saved =
        format!("\u{feff}{}", DEFAULT_SYSTEM.replace('\n', "\r\n").replace("512MiB", "512 M"));
    let [clean, saved] =
        [DEFAULT_SYSTEM, &saved].map(|text| layout_in(folder.path(), text).unwrap());
    assert_eq!(Report { layout: &saved }.to_string(), Report { layout: &clean }.to_string());
}

#[test]
fn an_endless_file_is_refused() {
    let error = System::load(Path::new("/dev/zero")).unwrap_err().to_string();
    assert!(error.contains("at most 1 MiB"), "{error}");
}

#[test]
fn two_devices_cannot_have_one_port_or_one_cid() {
    let pair = |a, b| format!("memory = '64M'\ndevice = [{{ {a} }},\n{{ {b} }}]");
    let (console, vsock) = ("type = 'console'", "type = 'vsock', backend = 'vhost-vsock'");
    assert_refused(&pair(console, console), 7, "the same `source`");
    assert_refused(&pair(console, "type = 'console', source = '1300'"), 7, "the same `source`");
    assert_refused(&pair(vsock, vsock), 7, "the same `cid`");
    let apart = pair(console, "type = 'console', source = '4000'");
    layout_in(Path::new(""), &format!("{SERVICE}[vm.g]\n{apart}")).unwrap();
}

#[test]
fn two_vms_share_a_fixed_address_only_if_both_may_use_any() {
    let nic = |keys: &str| format!("memory = '64M'\ndevice = [{{ type = 'net', {keys} }}]\n");
    let (held, free) = ("address = '10.1.0.5/24'", "address = '10.1.0.5/24', any_ip = true");
    let pair = |first, second| format!("{}[vm.h]\n{}", nic(first), nic(second));
    assert_refused(&pair(held, held), 6, "h has the address 10.1.0.5 too");
    assert_refused(&pair(free, held), 9, "g has the address 10.1.0.5 too");
    layout_in(Path::new(""), &format!("{SERVICE}[vm.g]\n{}", pair(free, free))).unwrap();
    for (services, guests) in [("10.1.0.5/24", "10.1.0.5"), ("dhcp", "192.168.150.1")] {
        let keys = format!("address = '{guests}/24', network = 'n'");
        let lines = format!("{}[network.n]\naddress = '{services}'", nic(&keys));
        assert_refused(&lines, 6, &format!("io has the address {guests} too"));
    }
}

#[test]
fn bad_management_time_and_networks_are_refused_at_their_line() {
    let refused =
        |lines, line, cause| assert_refused(&format!("memory = '64M'\n{lines}"), line, cause);
    refused("autostart = false", 6, "nobody could start g");
    refused("image_room = '8M'", 6, "needs `public_key`");
    refused("public_key = 'text'", 6, "not an Ed25519 public key");
    refused("public_key = 'text'\nshared_memory = 'all'", 6, "whoever signed it");
    refused("public_key = 'text'\nload_unsigned = true", 7, "only signed images load");
    refused("watchdog = '1s'", 6, "from 2 to 120 seconds");
    refused("priority = 21", 6, "from 0 to 20");
    refused("budget = '10ms'", 6, "less than its period");
    refused("budget = 'fast'", 6, "not a time");
    refused("budget = '1ms'\npriority = 9", 6, "io has a higher priority on core 0, and no budget");
    refused("budget = '6ms'\n[vm.h]\nmemory = '64M'\nbudget = '5ms'", 6, "no room for it beside h");
    refused("device = [{ type = 'net', network = 'lam' }]\n[network.lan]", 6, "no network `lam`");
    refused("[network.lan]\nvlan = 5", 7, "`vlan` goes with `port`");
    refused("regions = ['r']\n[region.r]\nsize = '4K'", 7, "exactly two");
    refused("[pd.p]\nprogram = 'text'", 7, "not a Microkit program");
}

#[test]
fn check_shows_networks_regions_managers_and_priorities() {
    let text = format!(
        "{SERVICE}manages = ['g']\nregions = ['r']\n[network.lan]\n[region.r]\nsize = '4K'
         [vm.g]\nmemory = '64M'\npriority = 11\nbudget = '2ms'\nload_unsigned = true\nregions = ['r']
         device = [{{ type = 'net', network = 'lan' }}]"
    );
    let report = Report { layout: &layout_in(Path::new(""), &text).unwrap() }.to_string();
    for expected in [
        "g.0 net on lan",
        "priority 11, 2000 µs in each 10000 µs",
        "[ 4 KiB region ]──▶ io\n",
        "io can start and stop it, use its console, and load any image",
        "g can slow it",
    ] {
        assert!(report.contains(expected), "no {expected:?} in\n{report}");
    }
    assert!(!report.contains("io can slow it"));
}

#[test]
fn a_types_own_keys_are_checked_as_its_description_says() {
    let refused = |keys: &str, cause| {
        assert_refused(&format!("memory = '64M'\ndevice = [{{ {keys} }}]"), 6, cause);
    };
    refused("type = 'vsock', cid = 2", "`cid` must be a number from 3");
    refused("type = 'console', source = 'x'", "a number from 1024 to 65535");
    refused("type = 'vsock', cidd = 3", "did you mean `cid`?");
    refused("type = 'fs', folder = 'f', tag = ''", "`tag` must have 1 to 36 bytes");
    refused("type = 'block', image = 'a', size = '1M', sector_size = 1024", "one of [512, 4096]");
    refused("type = 'input', source = 5", "expected a string");
    refused("type = 'input', source = 'event0'", "must start with /");
    refused("type = 'gpio', source = '/dev/gpiochip0'", "a number from 0");
    refused("type = 'net', mtu = 9000", "[network.NAME]");
    refused("cid = 3", "needs `type`");
}

#[test]
fn an_mtu_that_would_not_be_carried_is_refused() {
    let network = |keys| format!("memory = '64M'\n[network.n]\n{keys}");
    assert_refused(&network("mtu = 1000"), 7, "from 1280 to 65521");
    assert_refused(&network("mtu = 9000\nport = 'net'"), 7, "at most 1500");
}

#[test]
fn a_custom_backend_is_replaced_only_if_the_file_says_that_it_can_be() {
    for (key, recovery) in [("", Recovery::None), (", recovery = 'relay'", Recovery::Relay)] {
        let keys = format!("virtio_id = 2, queues = [8], command = ['d', '{{socket}}']{key}");
        let text =
            format!("{SERVICE}[vm.g]\nmemory = '64M'\ndevice = [{{ type = 'custom', {keys} }}]");
        let layout = layout_in(Path::new(""), &text).unwrap();
        assert_eq!(bridge::manifest(&layout, 0)[0].recovery, recovery);
    }
}

#[test]
fn kvm_refuses_a_watchdog_for_the_service_vm_by_name() {
    let system = System::parse("s.toml", &format!("{SERVICE}watchdog = '5s'"), None).unwrap();
    let layout = Layout::new(system, Board::real("qemu-virt", None).unwrap(), Hypervisor::Kvm);
    assert!(layout.unwrap_err().to_string().contains("a service VM's `watchdog` needs seL4"));
}

#[test]
fn a_disk_is_a_whole_number_of_its_sectors() {
    let disk = |keys| with_device(&format!("type = 'block', image = 'a', {keys}"));
    assert_eq!(
        complaint(disk("size = '1025K', sector_size = 4096")),
        "`size` must be a multiple of `sector_size`, 4096; the next is \"1028 KiB\""
    );
    for (keys, size, sector_size) in
        [("size = '1028 KiB', sector_size = 4096", 1028 << 10, 4096), ("size = '1000B'", 1024, 512)]
    {
        let device = bridge::manifest(&disk(keys).unwrap(), 0).remove(0);
        let image = device.storage.unwrap();
        assert_eq!((image.volume.size, image.sector_size), (Some(size), sector_size));
        assert_eq!(device.values["sector_size"], sector_size.to_string());
    }
}

#[test]
fn an_i2c_source_is_adapters_and_their_addresses() {
    let i2c = |source| with_device(&format!("type = 'i2c', source = '{source}'"));
    for source in ["bcm2835 (i2c@7e804000):32:80", "a:0, b:127"] {
        assert_eq!(bridge::manifest(&i2c(source).unwrap(), 0)[0].values["source"], source);
    }
    let form = "be an adapter's name and then addresses, such as \"my adapter:32:80\"";
    for (source, rule) in [
        ("/dev/i2c-1", form),
        (":80", form),
        ("a:80,", form),
        ("a:0x50", "have decimal addresses from 0 to 127, not `0x50`"),
        ("a:128", "have decimal addresses from 0 to 127, not `128`"),
        ("a:80,b:80", "have the address 80 only once"),
        ("a:80, a:81", "name the adapter `a` only once"),
    ] {
        assert_eq!(complaint(i2c(source)), format!("`source` must {rule}"));
    }
}

#[test]
fn late_calls_are_for_a_queue_that_the_device_has() {
    let late = |queue| {
        let command = format!("['--late-calls={queue}', 'd', '{{socket}}']");
        with_device(&format!(
            "type = 'custom', virtio_id = 3, queues = [8, 8], command = {command}"
        ))
    };
    late(1).unwrap();
    assert_eq!(
        complaint(late(2)),
        "--late-calls names queue 2, but the last of `queues` is queue 1"
    );
}

#[test]
fn qemus_own_addresses_are_refused_only_on_its_network() {
    let on = |board, address, network: Option<&str>| {
        let key = network.map_or("", |_| ", network = 'n'");
        let table = network.map(|keys| format!("[network.n]\n{keys}")).unwrap_or_default();
        let nic = format!("type = 'net', address = '{address}/24'{key}");
        let text = format!("{SERVICE}[vm.g]\nmemory = '64M'\ndevice = [{{ {nic} }}]\n{table}");
        let system = System::parse("s.toml", &text, None).unwrap();
        Layout::new(system, Board::real(board, None).unwrap(), Hypervisor::Sel4)
            .map_err(|error| error.to_string())
    };
    assert_eq!(
        complaint(on("qemu-virt", "10.0.2.2", None)),
        "QEMU's gateway has the address 10.0.2.2; give this NIC another"
    );
    assert_eq!(
        complaint(on("qemu-virt", "10.0.2.3", Some("port = 'net'"))),
        "QEMU's DNS server has the address 10.0.2.3; give this NIC another"
    );
    on("qemu-virt", "10.0.2.4", None).unwrap();
    on("qemu-virt", "10.0.2.2", Some("")).unwrap();
    on("qemu-virt", "10.0.2.2", Some("port = 'net'\nvlan = 5")).unwrap();
    on("rpi4", "10.0.2.2", None).unwrap();
}

#[test]
fn a_value_of_the_wrong_type_is_refused_in_plain_words() {
    for (lines, message) in [
        ("[network.n]\nmtu = '1500'", "expected a whole number, not the string \"1500\""),
        ("[network.n]\nmtu = 70000", "70000 is too large"),
        ("priority = -1", "-1 is too small"),
        ("priority = 1.5", "expected a whole number, not 1.5"),
        ("restart = true", "expected a word in quotes"),
        ("cores = 2", "expected a list in square brackets, not 2"),
        ("files = ['a']", "expected a table, not a list"),
        ("shell = 'yes'", "expected true or false, not the string \"yes\""),
        ("[vm.g.device]\ntype = 'net'", "expected a list in square brackets, not a table"),
        ("device = [{ type = 'net', mac = true }]", "`mac`: expected a string in quotes, not true"),
        (
            "device = [{ type = 'net', requests_per_second = 0 }]",
            "`requests_per_second`: 0 is too small",
        ),
    ] {
        let text = format!("{SERVICE}[vm.g]\nmemory = '64M'\n{lines}");
        assert_eq!(complaint(layout_in(Path::new(""), &text)), message);
    }
}

#[test]
fn polling_is_suggested_only_where_it_can_work() {
    assert_eq!(
        complaint(with_device("type = 'rng', poling = true")),
        "a rng device has no `poling`; the choices are `type`, `service`, `backend`, `source`"
    );
    assert!(complaint(with_device("type = 'net', poling = true")).ends_with("mean `polling`?"));
    with_device("type = 'rng', polling = false").unwrap();
}

#[test]
fn only_the_kvm_host_is_given_the_words_that_a_vmm_would_add() {
    let cmdlines = |hypervisor| {
        let system = System::parse("s.toml", DEFAULT_SYSTEM, None).unwrap();
        let layout =
            Layout::new(system, Board::real("qemu-virt", None).unwrap(), hypervisor).unwrap();
        [0, 1].map(|vm| vmm::config(&layout, vm, Access::Open).cmdline)
    };
    let [service, guest] = cmdlines(Hypervisor::Sel4);
    assert_eq!(guest, "console=ttyAMA0 quiet");
    assert!(!service.contains("panic"), "{service}");
    assert_eq!(cmdlines(Hypervisor::Kvm), [format!("panic=-1 reboot=panic_warm {service}"), guest]);
}
