//! The device tree that a VM boots with.

use alloc::format;
use alloc::vec::Vec;

use vm_fdt::{Error, FdtWriter};

use crate::{
    BootLayout, DeviceMap, GuestAddress, GuestRange, Line, Node, PAGE, VmConfig, interrupt_parent,
};

const GIC: u32 = interrupt_parent(false);
const CLOCK: u32 = 2;
const KEY_POWER: u32 = 116;
const FIRST_WINDOW: u32 = 0x10;

type Result<T = ()> = core::result::Result<T, Error>;

/// What only the running board can tell a VM.
#[derive(Clone, Copy, Default)]
pub struct FromBoard {
    pub seed: Option<[u8; 32]>,
    pub serial_number: Option<u128>,
}

pub fn device_tree(vm: &VmConfig, layout: &BootLayout, board: FromBoard) -> Result<Vec<u8>> {
    let mut fdt = FdtWriter::new()?;
    node(&mut fdt, "", |fdt| {
        fdt.property_string("compatible", "trestle,vm")?;
        fdt.property_string("model", "Trestle virtual machine")?;
        if let Some(number) = board.serial_number {
            fdt.property_string("serial-number", &format!("{number:032x}"))?;
        }
        fdt.property_u32("interrupt-parent", GIC)?;
        two_cell_addresses(fdt)?;
        chosen(fdt, vm, layout.initrd, board.seed)?;
        memory(fdt, vm)?;
        processors(fdt, vm)?;
        platform_devices(fdt, vm)?;
        supervision(fdt, vm)?;
        virtio_devices(fdt, vm)?;
        shared_regions(fdt, vm)?;
        if vm.is_service {
            service(fdt, vm)?;
        }
        vm.passthrough_nodes.iter().try_for_each(|device| passthrough(fdt, device))
    })?;
    fdt.finish()
}

fn node(fdt: &mut FdtWriter, name: &str, fill: impl FnOnce(&mut FdtWriter) -> Result) -> Result {
    let node = fdt.begin_node(name)?;
    fill(fdt)?;
    fdt.end_node(node)
}

fn addressed(
    fdt: &mut FdtWriter,
    kind: &str,
    range: GuestRange,
    fill: impl FnOnce(&mut FdtWriter) -> Result,
) -> Result {
    node(fdt, &format!("{kind}@{:x}", range.base), |fdt| {
        fdt.property_array_u64("reg", &[range.base.0, range.size])?;
        fill(fdt)
    })
}

/// A device with one page of registers and one interrupt.
fn device(
    fdt: &mut FdtWriter,
    (kind, compatible): (&str, &str),
    (base, line): (GuestAddress, Line),
    fill: impl FnOnce(&mut FdtWriter) -> Result,
) -> Result {
    addressed(fdt, kind, GuestRange { base, size: PAGE }, |fdt| {
        fdt.property_string_list("compatible", compatible.split(' ').map(Into::into).collect())?;
        fdt.property_array_u32("interrupts", &line.cells())?;
        fill(fdt)
    })
}

fn two_cell_addresses(fdt: &mut FdtWriter) -> Result {
    fdt.property_u32("#address-cells", 2)?;
    fdt.property_u32("#size-cells", 2)
}

fn chosen(
    fdt: &mut FdtWriter,
    vm: &VmConfig,
    initrd: GuestRange,
    seed: Option<[u8; 32]>,
) -> Result {
    let console = format!("/serial@{:x}", vm.map.console());
    node(fdt, "aliases", |fdt| fdt.property_string("serial0", &console))?;
    node(fdt, "chosen", |fdt| {
        fdt.property_string("bootargs", &crate::with_panic_words(&vm.cmdline))?;
        fdt.property_string("stdout-path", &console)?;
        if initrd.size != 0 {
            fdt.property_u64("linux,initrd-start", initrd.base.0)?;
            fdt.property_u64("linux,initrd-end", initrd.end().0)?;
        }
        seed.map_or(Ok(()), |seed| fdt.property("rng-seed", &seed))
    })
}

fn own_windows(vm: &VmConfig) -> impl Iterator<Item = (u32, GuestRange)> {
    (FIRST_WINDOW..)
        .zip(&vm.virtio)
        .filter_map(|(phandle, device)| Some((phandle, device.own_window?)))
}

/// Windows are memory, reserved but mapped: direct I/O needs their `struct page`s.
fn memory(fdt: &mut FdtWriter, vm: &VmConfig) -> Result {
    let mut windows: Vec<GuestRange> = vm.served.iter().map(|link| link.window).collect();
    windows.sort_unstable_by_key(|window| window.base);
    windows.dedup();
    let shared = own_windows(vm).map(|(_, window)| window).chain(windows.iter().copied());
    addressed_memory(fdt, core::iter::once(vm.ram).chain(shared))?;
    node(fdt, "reserved-memory", |fdt| {
        two_cell_addresses(fdt)?;
        fdt.property_null("ranges")?;
        for (phandle, window) in own_windows(vm) {
            addressed(fdt, "own-window", window, |fdt| {
                fdt.property_string("compatible", "restricted-dma-pool")?;
                fdt.property_phandle(phandle)
            })?;
        }
        windows.iter().try_for_each(|&window| addressed(fdt, "window", window, |_| Ok(())))
    })
}

fn addressed_memory(fdt: &mut FdtWriter, mut ranges: impl Iterator<Item = GuestRange>) -> Result {
    ranges.try_for_each(|range| {
        addressed(fdt, "memory", range, |fdt| fdt.property_string("device_type", "memory"))
    })
}

fn processors(fdt: &mut FdtWriter, vm: &VmConfig) -> Result {
    node(fdt, "cpus", |fdt| {
        fdt.property_u32("#address-cells", 1)?;
        fdt.property_u32("#size-cells", 0)?;
        (0..).take(vm.vcpus).try_for_each(|index: u32| {
            node(fdt, &format!("cpu@{index}"), |fdt| {
                fdt.property_string("device_type", "cpu")?;
                fdt.property_string("compatible", "arm,armv8")?;
                fdt.property_string("enable-method", "psci")?;
                fdt.property_u32("reg", index)
            })
        })
    })?;
    node(fdt, "psci", |fdt| {
        fdt.property("compatible", b"arm,psci-1.0\0arm,psci-0.2\0")?;
        // An HVC would enter seL4's system call path.
        fdt.property_string("method", "smc")
    })?;
    node(fdt, "timer", |fdt| {
        // Secure, physical, virtual and hypervisor timers. Only the virtual one is wired.
        let [ppi, _, flags] = Line::Timer.cells();
        let cells = [[ppi, 13, flags], [ppi, 14, flags], Line::Timer.cells(), [ppi, 10, flags]];
        fdt.property_string("compatible", "arm,armv8-timer")?;
        fdt.property_array_u32("interrupts", cells.as_flattened())?;
        fdt.property_null("always-on")
    })?;
    node(fdt, &format!("interrupt-controller@{:x}", vm.map.distributor()), |fdt| {
        let cpu_interface = [vm.map.cpu_interface().0, DeviceMap::CPU_INTERFACE_SIZE];
        fdt.property_string("compatible", "arm,cortex-a15-gic")?;
        fdt.property_array_u64(
            "reg",
            [[vm.map.distributor().0, PAGE], cpu_interface].as_flattened(),
        )?;
        fdt.property_null("interrupt-controller")?;
        fdt.property_u32("#interrupt-cells", 3)?;
        fdt.property_u32("#address-cells", 0)?;
        fdt.property_phandle(GIC)
    })
}

fn platform_devices(fdt: &mut FdtWriter, vm: &VmConfig) -> Result {
    node(fdt, "apb-clock", |fdt| {
        fdt.property_string("compatible", "fixed-clock")?;
        fdt.property_u32("#clock-cells", 0)?;
        fdt.property_u32("clock-frequency", 24_000_000)?;
        fdt.property_phandle(CLOCK)
    })?;
    let clocks = |fdt: &mut FdtWriter| {
        fdt.property_array_u32("clocks", &[CLOCK, CLOCK])?;
        fdt.property("clock-names", b"uartclk\0apb_pclk\0")
    };
    let uart = ("serial", "arm,pl011 arm,primecell");
    device(fdt, uart, (vm.map.console(), Line::Console), clocks)?;
    if vm.has_agent {
        device(fdt, uart, (vm.map.agent(), Line::Agent), clocks)?;
    }
    if vm.has_rtc {
        device(fdt, ("rtc", "arm,pl031 arm,primecell"), (vm.map.rtc(), Line::Rtc), clocks)?;
    }
    Ok(())
}

fn supervision(fdt: &mut FdtWriter, vm: &VmConfig) -> Result {
    node(fdt, "keys", |fdt| {
        fdt.property_string("compatible", "gpio-keys")?;
        node(fdt, "key-power", |fdt| {
            fdt.property_u32("linux,code", KEY_POWER)?;
            fdt.property_array_u32("interrupts", &Line::PowerButton.cells())
        })
    })?;
    let (Some(seconds), base) = (vm.watchdog_seconds, vm.map.watchdog()) else { return Ok(()) };
    node(fdt, &format!("watchdog@{base:x}"), |fdt| {
        fdt.property_string("compatible", "arm,sbsa-gwdt")?;
        fdt.property_array_u64("reg", &[base.0, PAGE, base.0 + PAGE, PAGE])?;
        fdt.property_u32("timeout-sec", seconds)
    })
}

/// UIO devices, whose first map is the memory and whose second is the doorbell.
fn shared_regions(fdt: &mut FdtWriter, vm: &VmConfig) -> Result {
    vm.regions.iter().enumerate().try_for_each(|(index, region)| {
        let GuestRange { base, size } = region.range;
        node(fdt, &format!("region@{base:x}"), |fdt| {
            fdt.property_string("compatible", "generic-uio")?;
            fdt.property_string("linux,uio-name", &region.name)?;
            fdt.property_array_u64("reg", &[base.0, size, vm.map.doorbell(index).0, PAGE])?;
            fdt.property_array_u32("interrupts", &Line::Doorbell(index).cells())
        })
    })
}

fn virtio_devices(fdt: &mut FdtWriter, vm: &VmConfig) -> Result {
    let devices = (FIRST_WINDOW..).zip(&vm.virtio).enumerate();
    devices.filter(|(index, _)| vm.absent_virtio >> index & 1 == 0).try_for_each(
        |(index, (phandle, virtio))| {
            let wiring = (vm.map.virtio(index), Line::Virtio(index));
            device(fdt, ("virtio", "virtio,mmio"), wiring, |fdt| {
                // The backend is another VM on the same caches. Without this, rings go uncached.
                fdt.property_null("dma-coherent")?;
                virtio.own_window.map_or(Ok(()), |_| fdt.property_u32("memory-region", phandle))
            })
        },
    )
}

fn service(fdt: &mut FdtWriter, vm: &VmConfig) -> Result {
    device(fdt, ("service", "trestle,service"), (vm.map.events(), Line::Upcall), |fdt| {
        fdt.property_null("interrupt-controller")?;
        fdt.property_u32("#interrupt-cells", 1)?;
        fdt.property_u32("#address-cells", 0)?;
        fdt.property_phandle(interrupt_parent(true))?;
        if vm.may_spin {
            fdt.property_null("trestle,may-spin")?;
        }
        vm.served.iter().enumerate().try_for_each(|(index, link)| {
            node(fdt, &format!("link-{index}"), |fdt| {
                fdt.property_string("label", &link.label)?;
                fdt.property_u64("trestle,page", vm.map.link(index).0)?;
                fdt.property_array_u64("trestle,window", &[link.window.base.0, link.window.size])?;
                if link.shares_core { fdt.property_null("trestle,shares-core") } else { Ok(()) }
            })
        })
    })
}

fn passthrough(fdt: &mut FdtWriter, device: &Node) -> Result {
    node(fdt, &device.name, |fdt| {
        device.properties.iter().try_for_each(|(name, value)| fdt.property(name, value))?;
        device.children.iter().try_for_each(|child| passthrough(fdt, child))
    })
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;
    use crate::{Served, Virtio};

    fn tree(vm: &VmConfig) -> Vec<u8> {
        let layout = BootLayout {
            device_tree: GuestAddress(0),
            kernel: GuestAddress(0),
            initrd: GuestRange::default(),
            page_bytes: 0,
        };
        device_tree(vm, &layout, FromBoard::default()).unwrap()
    }

    #[test]
    fn a_command_line_stays_one_string() {
        let cmdline = "a=\"b\"; }; /memreserve/ <&x> \\";
        let bytes = tree(&VmConfig { cmdline: cmdline.into(), ..VmConfig::default() });
        let expected = format!("panic=-1 reboot=panic_warm {cmdline}");
        assert_eq!(fdt::Fdt::new(&bytes).unwrap().chosen().bootargs(), Some(expected.as_str()));
    }

    #[test]
    fn a_device_points_at_its_own_window() {
        let window = |base| Virtio {
            id: 2,
            own_window: Some(GuestRange { base, size: PAGE }),
            is_polled: false,
            peer: 0,
        };
        let bytes = tree(&VmConfig {
            virtio: vec![window(GuestAddress(0xa000)), window(GuestAddress(0xb000))],
            ..VmConfig::default()
        });
        let tree = fdt::Fdt::new(&bytes).unwrap();
        let region = tree.find_node("/virtio@a001000").unwrap().property("memory-region").unwrap();
        let window = tree.find_phandle(region.as_usize().unwrap().try_into().unwrap()).unwrap();
        assert_eq!(window.name, "own-window@b000");
    }

    #[test]
    fn a_window_that_two_links_share_is_reserved_once() {
        let link = Served {
            label: "x".into(),
            window: GuestRange { base: GuestAddress(PAGE), size: PAGE },
            peer: 0,
            shares_core: true,
            is_device: true,
        };
        let bytes = tree(&VmConfig { served: vec![link.clone(), link], ..VmConfig::default() });
        let tree = fdt::Fdt::new(&bytes).unwrap();
        assert_eq!(tree.find_node("/reserved-memory").unwrap().children().count(), 1);
    }
}
