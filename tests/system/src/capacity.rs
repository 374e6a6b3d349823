//! What `check` says fits, boots.

use std::fs::{self, File};
use std::io::{self, Read};

use anyhow::Result;
use system_plan::{Access, Hypervisor};
use trestle::build::forecast::Forecast;
use trestle::host::cache::Cache;

use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_vm_boots_in_the_least_memory_that_check_accepts, 20),
        case!(Sel4, a_vm_boots_in_the_least_memory_that_check_accepts, 200).long(),
        case!(Sel4, the_largest_boot_image_that_check_accepts_boots, "qemu-virt").long(),
        case!(Core, the_most_vms_boot_with_all_the_memory_that_check_accepts).long(),
        case!(Sel4, the_most_small_pages_that_check_accepts_boot).long(),
        case!(Sel4, no_example_outgrows_what_check_assumes_before_a_build).long(),
    ]
}

/// `check`, with exact sizes for what has been built.
fn fits(lab: &Lab, board: &str, text: &str) -> bool {
    let mut cache = Cache::at(lab.builder.cache.root()).expect("it is open already");
    cache.may_fill = false;
    let layout = lab.layout_for(board, text).and_then(|layout| {
        Ok(system_plan::Layout::new(layout.system, layout.board, Hypervisor::Sel4)?)
    });
    layout.is_ok_and(|layout| Forecast::check(&layout, Some(&cache)).is_ok())
}

/// The greatest of `least..most` that `is_accepted`.
fn greatest(least: u64, most: u64, is_accepted: impl Fn(u64) -> bool) -> u64 {
    assert!(is_accepted(least) && !is_accepted(most));
    let all = Vec::from_iter(least..most);
    all[all.partition_point(|&it| is_accepted(it)) - 1]
}

/// Noise, as a boot image is compressed.
fn write_ballast(lab: &Lab, mebibytes: u64) -> Result<()> {
    let mut noise = File::open("/dev/urandom")?.take(mebibytes << 20);
    Ok(io::copy(&mut noise, &mut File::create(lab.path("ballast"))?).map(drop)?)
}

fn with_ballast(mebibytes: u64) -> String {
    format!("[vm.guest]\nmemory = '{mebibytes}M'\nfiles = {{ '/ballast' = 'ballast' }}\n")
}

fn boot_with_ballast(lab: &Lab, board: &str, text: &str) -> Result<()> {
    let mut machine = lab.boot_on(&lab.platform, &lab.layout_for(board, text)?)?;
    // Linux unpacks this file last.
    let found = machine.run("guest", "grep -c guest /etc/hosts; stat -c %s /ballast")?;
    assert_eq!(found, format!("1\n{}\n", fs::metadata(lab.path("ballast"))?.len()));
    machine.shut_down()
}

fn a_vm_boots_in_the_least_memory_that_check_accepts(lab: &Lab, ballast: u64) -> Result<()> {
    write_ballast(lab, ballast)?;
    let saved = greatest(0, 736, |saved| fits(lab, "qemu-virt", &with_ballast(800 - saved)));
    boot_with_ballast(lab, "qemu-virt", &with_ballast(800 - saved))
}

fn the_largest_boot_image_that_check_accepts_boots(lab: &Lab, board: &str) -> Result<()> {
    let ballast = greatest(150, 250, |mebibytes| {
        File::create(lab.path("ballast")).and_then(|it| it.set_len(mebibytes << 20)).unwrap();
        fits(lab, board, &with_ballast(800))
    });
    write_ballast(lab, ballast)?;
    let memory = greatest(800, 2048, |memory| fits(lab, board, &with_ballast(memory)));
    boot_with_ballast(lab, board, &with_ballast(memory))
}

fn the_most_vms_boot_with_all_the_memory_that_check_accepts(lab: &Lab) -> Result<()> {
    let system = |guests: u64, memory: u64| {
        let guest = |number| {
            format!(
                "[vm.g{number}]\nmemory = '64M'\nshared_memory = 'all'\n\
                 device = [{{ type = 'block', image = 'd{number}.img', size = '4M' }}]\n"
            )
        };
        let guests: String = (0..guests).map(guest).collect();
        format!("[service.io]\nmemory = '{memory}M'\npassthrough = ['storage']\n{guests}")
    };
    let guests = greatest(1, 24, |guests| fits(lab, "qemu-virt", &system(guests, 128)));
    assert!(guests >= 20);
    let memory = greatest(128, 512, |memory| fits(lab, "qemu-virt", &system(guests, memory)));
    let mut machine = lab.boot(&system(guests, memory))?;
    for guest in (0..guests).map(|number| format!("g{number}")) {
        assert_eq!(
            machine.run(&guest, "hostname; wc -c </dev/vda")?,
            format!("{guest}\n4194304\n")
        );
    }
    machine.shut_down()
}

fn the_most_small_pages_that_check_accepts_boot(lab: &Lab) -> Result<()> {
    let system = |mebibytes: u64| {
        let vm = |name| format!("[vm.{name}]\nmemory = '128M'\nregions = ['shared']\n");
        format!("{}{}[region.shared]\nsize = '{}K'\n", vm("a"), vm("b"), (mebibytes << 10) + 4)
    };
    let size = greatest(1, 255, |size| fits(lab, "qemu-virt", &system(size)));
    let mut machine = lab.boot(&system(size))?;
    assert_eq!(machine.run("b", "hostname")?, "b\n");
    machine.shut_down()
}

fn no_example_outgrows_what_check_assumes_before_a_build(lab: &Lab) -> Result<()> {
    for name in ["can", "desktop", "minimal", "passt", "pins", "shared-folder", "vsock-rng"] {
        let layout = lab.layout(Lab::example(name)?)?;
        let forecast = Forecast::check(&layout, None)?;
        for vm in 0..layout.vms.len() {
            let built =
                lab.builder.vm_images(&layout, vm, Access::Open, &mut lab.builder.output()?)?;
            let (built, assumed) = (built.map(|image| image.len() as u64), forecast.lens[vm]);
            let has_more = layout.system.vms[vm]
                .contents
                .packages
                .iter()
                .any(|it| forecast.uncounted.contains(it.get_ref()));
            assert!(
                built[0] <= assumed[0] && (has_more || built[1] <= assumed[1]),
                "{name}: {built:?} > {assumed:?}"
            );
        }
    }
    Ok(())
}
