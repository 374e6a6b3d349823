use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;
use object::{Object, ObjectSegment};
use system_plan::DEFAULT_SYSTEM;
use system_plan::emit::microkit::PROGRAMS;
use trestle::host::sdk::Sdk;
use trestle::run::Platform;

use crate::{Lab, SHARING, Test, case};

pub const KILLED_BY_SIGBUS: u8 = 128 + 7;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        case!(Sel4, a_bad_access_aborts_only_its_maker),
        case!(Sel4, a_panicking_pd_says_where),
        case!(Sel4, the_trusted_programs_are_small),
        case!(Sel4, every_boot_of_every_vm_gets_a_seed_of_its_own),
    ];
    tests.extend(
        SHARING.map(|sharing| case!(Sel4, a_service_vm_reads_only_what_is_shared, sharing)),
    );
    tests
}

fn a_bad_access_aborts_only_its_maker(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(DEFAULT_SYSTEM)?;
    for access in ["devmem 0x1000", "devmem 0x1000 32 1"] {
        assert_eq!(machine.capture("guest", access)?.status, KILLED_BY_SIGBUS);
    }
    assert!(lab.console().contains("trestle: guest: bad access to 0x1000"));
    machine.run("guest", "head -c 512 /dev/vda")?;
    machine.shut_down()
}

fn a_service_vm_reads_only_what_is_shared(lab: &Lab, sharing: &str) -> Result<()> {
    let layout = lab.layout(&DEFAULT_SYSTEM.replace("= \"window\"", &format!("= '{sharing}'")))?;
    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    machine.wait_until_up("guest")?;
    let (ram, windows) = (layout.vms[1].ram, &layout.vms[1].windows);
    // The guest's device tree lies at the start of its RAM.
    let first_word = machine.capture("io", &format!("devmem {:#x}", ram.base))?;
    if sharing == "all" {
        assert_eq!(first_word.output, "0xEDFE0DD0\n");
    } else {
        assert_eq!(first_word.status, KILLED_BY_SIGBUS);
        let pages = format!("$(seq {} {} {})", ram.base.0, 2 << 20, ram.end().0 - 1);
        let statuses =
            machine.run("io", &format!("for page in {pages}; do devmem $page; echo $?; done"))?;
        assert_eq!(statuses, format!("{KILLED_BY_SIGBUS}\n").repeat(256));
        machine.run("io", &format!("devmem {:#x}", windows[0].base))?;
    }
    machine.shut_down()
}

/// An SDK with a wrong invocation label makes a VMM's kernel call fail.
fn a_panicking_pd_says_where(lab: &Lab) -> Result<()> {
    let mut copy = trestle::host::process::command("cp");
    assert!(copy.arg("-r").arg(lab.sdk()?.folder()).arg(lab.path("sdk")).status()?.success());
    let labels = lab.path("sdk/board/qemu_virt_aarch64/release/invocations_all.json");
    fs::write(&labels, fs::read_to_string(&labels)?.replace("VPPI\": ", "VPPI\": 9"))?;
    let mut machine =
        lab.boot_on(&Platform::Sel4(Sdk::at(lab.path("sdk"))?), &lab.layout(DEFAULT_SYSTEM)?)?;
    assert!(machine.wait_until_up("guest").unwrap_err().to_string().contains("lost its VMM"));
    assert!(lab.console().contains("panicked at crates/microkit-rt/src/objects.rs:"));
    Ok(())
}

fn the_trusted_programs_are_small(lab: &Lab) -> Result<()> {
    let mut total = 0;
    for program in PROGRAMS {
        let bytes = fs::read(lab.builder.programs.folder().join(program))?;
        let loaded: u64 =
            object::File::parse(&*bytes)?.segments().map(|it| it.file_range().1).sum();
        println!("{program} has {} KiB of code and constants", loaded.div_ceil(1 << 10));
        total += loaded;
    }
    assert!((100 << 10..320 << 10).contains(&total), "{total}");
    Ok(())
}

fn every_boot_of_every_vm_gets_a_seed_of_its_own(lab: &Lab) -> Result<()> {
    lab.build_guest("register-guest")?;
    let guest = |name| {
        format!("[vm.{name}]\nmemory = '16M'\nkernel = 'register-guest'\nshared_memory = 'all'\n")
    };
    let mut machine = lab.boot(&[guest("a"), guest("b")].concat())?;
    lab.step_until(&mut machine, "| all read", 2)?;
    machine.type_on_console("a", b"r")?;
    lab.step_until(&mut machine, "| all read", 3)?;
    let console = lab.console();
    let lines = console.lines().filter_map(|line| line.split_once("| seed "));
    let seeds: BTreeSet<&str> = lines.map(|(_, seed)| seed).collect();
    assert_eq!(seeds.len(), 3, "{seeds:?}");
    Ok(())
}
