//! The layout in Microkit's terms.

mod capabilities;
mod caretaking;
mod description;
mod images;
mod native;
mod priority;

use std::collections::BTreeSet;

pub use capabilities::check_capabilities;
pub use description::*;
pub use images::{ImageFile, ImageStore, VmImages};
use serde::Serialize;
use vm_config::PhysicalAddress;
use vm_config::pd::{self, Alarm, Entropy, KernelNumbers, Rtc, Uart, address, channel};
use vm_config::{PAGE, PhysicalRange, Trigger, spare};

use crate::system::OwnGuest;
use crate::{Access, Layout};

const STACK_BYTES: u64 = 64 << 10;
const FAST_TICK_MICROSECONDS: u32 = 1000;
/// VMs of one priority take turns this long, however many vCPUs they have.
const TIME_SLICE_MICROSECONDS: u32 = 10_000;

/// No PD runs for long, so a short time slice would only have the kernel's timer fire for nothing.
/// The same holds for a vCPU that is alone on its core.
const PD_BUDGET_MICROSECONDS: u32 = 1_000_000;

pub const PROGRAMS: [&str; 6] =
    ["components-pd", "console-pd", "supervisor-pd", "tick-pd", "timer-pd", "vmm-pd"];

struct Builder<'a> {
    layout: &'a Layout,
    numbers: KernelNumbers,
    description: Description,
}

pub fn describe(
    layout: &Layout,
    images: &[VmImages],
    numbers: KernelNumbers,
    access: Access,
) -> Description {
    let mut builder = Builder { layout, numbers, description: Description::default() };
    builder.add_console(access);
    builder.add_timer();
    builder.add_tick("tick", layout.board.timer.backstop_microseconds, channel::TICK);
    // Guests can reach that timer too.
    if let Alarm::ArmPhysical = layout.board.timer.alarm {
        builder.add_tick("fast-tick", FAST_TICK_MICROSECONDS, channel::FAST_TICK);
    }
    builder.add_components();
    builder.add_doorbells();
    images.iter().enumerate().for_each(|(vm, images)| builder.add_vmm(vm, images, access));
    builder.description
}

/// The console's ports: the VMs, the timer PD, and then the components.
pub fn port_names(layout: &Layout) -> Vec<String> {
    let vms = (0..layout.vms.len()).map(|vm| layout.name(vm));
    let components = layout.system.components.iter().map(|it| it.name.get_ref().as_str());
    vms.chain(["timer"]).chain(components).map(String::from).collect()
}

impl Builder<'_> {
    fn vmm_name(&self, vm: usize) -> String {
        format!("vmm-{}", self.layout.name(vm))
    }

    /// Maps `region`, and declares it if this is its first use.
    fn map(&mut self, region: Region, address: u64, permissions: Permissions) -> Map {
        let regions = &mut self.description.regions;
        let index =
            regions.iter().position(|known| known.name == region.name).unwrap_or_else(|| {
                regions.push(region);
                regions.len() - 1
            });
        Map { region: index, address, permissions, symbol: None }
    }

    fn map_port(&mut self, port: usize, address: u64) -> Map {
        self.map(
            Region::memory(format!("port-{port}"), address::PORT_SIZE),
            address,
            Permissions::Write,
        )
    }

    fn map_registers(&mut self, physical: u64, permissions: Permissions) -> Map {
        let page = physical / PAGE * PAGE;
        self.map(
            Region::device(PhysicalRange { base: PhysicalAddress(page), size: PAGE }),
            address::physical(page),
            permissions,
        )
    }

    fn map_facts(&mut self, physical: u64, permissions: Permissions) -> Map {
        let page = physical / PAGE * PAGE;
        let region = Region::memory("firmware-facts".into(), PAGE).at(PhysicalAddress(page));
        self.map(region, address::physical(page), permissions)
    }

    fn new_pd(&mut self, name: &str, program: &str, priority: u8, setup: impl Serialize) -> Pd {
        let file = format!("{name}.setup");
        let setup = pd::Setup { invocations: self.numbers.invocations, program: setup };
        let bytes = postcard::to_allocvec(&setup).expect("setups are plain data");
        self.description.files.push((file.clone(), bytes));
        let setup =
            self.map(Region::file(&file, address::SETUP_SIZE), address::SETUP, Permissions::Read);
        Pd {
            name: name.into(),
            program: program.into(),
            parent: None,
            stack_bytes: STACK_BYTES,
            uses_floating_point: false,
            priority,
            core: 0,
            budget: PD_BUDGET_MICROSECONDS,
            period: PD_BUDGET_MICROSECONDS,
            maps: vec![setup],
            irqs: vec![],
            vm: None,
        }
    }

    fn map_timer_page(&mut self, vm: usize, address: u64) -> Map {
        let region = Region::memory(format!("timer-{}", self.layout.name(vm)), PAGE);
        self.map(region, address, Permissions::Write)
    }

    /// `caller` is the console PD's number for the channel.
    fn connect_console(&mut self, pd: &mut Pd, port: usize, caller: usize) {
        pd.maps.push(self.map_port(port, address::port(0)));
        let ends = [(pd.name.clone(), channel::CONSOLE), ("console".into(), caller)];
        self.description.channels.push(Channel { ends });
    }

    fn add_console(&mut self, access: Access) {
        let (layout, console) = (self.layout, &self.layout.board.console);
        let port_number = |index: usize| u8::try_from(index).expect("a system has few VMs");
        let setup = pd::ConsoleSetup {
            uart: console.uart,
            ports: port_names(layout),
            vms: port_number(layout.vms.len()),
            attached: port_number(layout.first_guest()),
            starts_framed: access == Access::Open,
            has_logbook: layout.system.caretaker.is_some(),
        };
        let ports = setup.ports.len();
        let mut pd = self.new_pd("console", "console-pd", priority::console(&layout.system), setup);
        let (Uart::Pl011 { address: uart } | Uart::BcmMini { address: uart }) = console.uart;
        pd.maps.push(self.map_registers(uart, Permissions::Write));
        pd.maps.extend((0..ports).map(|port| self.map_port(port, address::port(port))));
        if layout.system.caretaker.is_some() {
            pd.maps.push(self.map(self.logbook(), address::LOGBOOK, Permissions::Write));
        }
        pd.irqs.push(Irq {
            number: console.interrupt,
            trigger: Trigger::Level,
            channel: channel::INTERRUPT,
        });
        self.description.pds.push(pd);
    }

    fn add_timer(&mut self) {
        let (timer, vms) = (&self.layout.board.timer, self.layout.vms.len());
        let serial_number = self.layout.board.serial_number_fact();
        let keeper = super::caretaker::keeper(self.layout);
        let power = keeper.iter().map(|keeper| &keeper.power);
        let steps = power.flat_map(|it| [&it.start, &it.feed, &it.reset, &it.off]);
        // The keeper leaves its farewell among the facts.
        let for_facts = if keeper.is_some() { Permissions::Write } else { Permissions::Read };
        let pages = BTreeSet::from_iter(steps.flatten().map(|step| step.address / PAGE * PAGE));
        let setup = pd::TimerSetup {
            vms,
            alarm: timer.alarm,
            entropy: timer.entropy,
            serial_number,
            keeper,
        };
        let mut pd = self.new_pd("timer", "timer-pd", priority::TIMER, setup);
        self.connect_console(&mut pd, vms, vms);
        pd.maps.extend((0..vms).map(|vm| self.map_timer_page(vm, address::timer_page(vm))));
        pd.maps.extend(pages.into_iter().map(|page| self.map_registers(page, Permissions::Write)));
        if let Alarm::BcmSystemTimer { address } = timer.alarm {
            pd.maps.push(self.map_registers(address, Permissions::Write));
        }
        pd.maps.extend(self.layout.board.firmware_facts.map(|it| self.map_facts(it, for_facts)));
        if let Some(Entropy::DeviceTree { address: base, size }) = timer.entropy {
            let region = Region::memory("firmware-tree".into(), size).at(PhysicalAddress(base));
            pd.maps.push(self.map(region, address::physical(base), Permissions::Read));
        }
        pd.irqs.push(Irq {
            number: timer.interrupt,
            trigger: Trigger::Level,
            channel: channel::INTERRUPT,
        });
        self.description.pds.push(pd);
    }

    fn add_tick(&mut self, name: &str, period: u32, timers_channel: usize) {
        let mut pd =
            self.new_pd(name, "tick-pd", priority::TICK, timers_channel == channel::FAST_TICK);
        (pd.budget, pd.period) = (period / 2, period);
        let ends = [(pd.name.clone(), channel::TIMER), ("timer".into(), timers_channel)];
        self.description.channels.push(Channel { ends });
        self.description.pds.push(pd);
    }

    /// Returns its name. It logs through the port of its VMM, which has stopped by then.
    fn add_supervisor(&mut self, index: usize) -> String {
        let vm = &self.layout.system.vms[index];
        let name = format!("supervisor-{}", vm.name);
        let mut pd = self.new_pd(&name, "supervisor-pd", priority::supervisor(vm), ());
        pd.core = vm.cores.of_vmm();
        self.connect_console(&mut pd, index, channel::supervisor(index));
        self.description.pds.push(pd);
        name
    }

    /// The registers that stop a VM's DMA.
    fn map_stop_sequence(&mut self, vm: usize) -> Vec<Map> {
        let stops = |device: &'_ crate::board::Hardware, pages: &PhysicalRange| {
            device.stop.iter().any(|step| {
                pages.overlaps(PhysicalRange { base: PhysicalAddress(step.address), size: 4 })
            })
        };
        let pages = self
            .layout
            .hardware(vm)
            .flat_map(|device| device.pages.iter().filter(move |pages| stops(device, pages)));
        pages
            .map(|&pages| {
                self.map(Region::device(pages), address::physical(pages.base.0), Permissions::Write)
            })
            .collect()
    }

    /// What a managed guest's VMM needs to take orders, and to wipe the windows.
    fn map_slot(&mut self, guest: usize) -> Vec<Map> {
        let placed = &self.layout.vms[guest];
        if placed.desk.is_none() {
            return Vec::new();
        }
        let mut regions = vec![
            (self.control_link(guest), address::CONTROL_LINK),
            (self.desk(guest), address::DESK),
        ];
        let store = |range: PhysicalRange| {
            Region::memory(format!("store-{}", self.layout.name(guest)), range.size).at(range.base)
        };
        regions.extend(placed.store.map(|range| (store(range), address::STORE)));
        let mut next = address::RAM + placed.ram.size;
        for (device, window) in placed.windows.iter().enumerate() {
            regions.push((self.window(guest, device), next));
            next += window.size;
        }
        regions
            .into_iter()
            .map(|(region, address)| self.map(region, address, Permissions::Write))
            .collect()
    }

    /// Each link that a service VM has, with its window.
    fn served(&self, service: usize) -> Vec<(Region, Region)> {
        let placed = &self.layout.vms[service];
        let devices = placed
            .served
            .iter()
            .map(|&(guest, device)| (self.link(guest, device), self.window(guest, device)));
        devices
            .chain(placed.managed.iter().map(|&guest| (self.control_link(guest), self.desk(guest))))
            .collect()
    }

    fn control_link(&self, guest: usize) -> Region {
        Region::memory(format!("link-{}.control", self.layout.name(guest)), PAGE)
    }

    fn desk(&self, guest: usize) -> Region {
        let desk = self.layout.vms[guest].desk.expect("the guest is managed");
        Region::memory(format!("desk-{}", self.layout.name(guest)), desk.size).at(desk.base)
    }

    fn add_vmm(&mut self, index: usize, images: &VmImages, access: Access) {
        let (vm, placed) = (&self.layout.system.vms[index], &self.layout.vms[index]);
        let (timer, core) = (&self.layout.board.timer, vm.cores.of_vmm());
        let facts = self.layout.board.facts().into_iter();
        let facts = facts.filter(|(_, fact)| {
            self.layout.hardware(index).any(|device| device.from_firmware.contains(fact))
        });
        let setup = pd::VmmSetup {
            vm: super::vmm::config(self.layout, index, access),
            kernel_len: images.kernel.len,
            initrd_len: images.initrd.iter().map(|piece| piece.len).sum(),
            stop_sequence: self
                .layout
                .hardware(index)
                .flat_map(|device| device.stop.clone())
                .collect(),
            registers: self.numbers.registers,
            rtc: timer.rtc,
            vcpu_priority: priority::vcpu(&vm.schedule),
            memory_bytes: placed.ram.size
                + placed
                    .windows
                    .iter()
                    .filter(|_| placed.desk.is_some())
                    .map(|window| window.size)
                    .sum::<u64>(),
            patches: facts
                .map(|(address, fact)| pd::Patch {
                    node: fact.node,
                    property: fact.property,
                    address,
                })
                .collect(),
        };
        let facts =
            setup.patches.first().map(|patch| self.map_facts(patch.address, Permissions::Read));
        let mut pd = self.new_pd(&self.vmm_name(index), "vmm-pd", priority::vmm(vm), setup);
        (pd.core, pd.parent) = (core, Some(self.add_supervisor(index)));
        pd.maps.extend(facts);
        self.connect_console(&mut pd, index, index);
        let ends = [(pd.name.clone(), channel::TIMER), ("timer".into(), index)];
        self.description.channels.push(Channel { ends });
        pd.maps.push(self.map_timer_page(index, address::timer_page(0)));
        if let Some(Rtc::Pl031 { address }) = timer.rtc {
            pd.maps.push(self.map_registers(address, Permissions::Read));
        }
        if placed.config.awaits_notice {
            pd.maps.push(self.map(self.notice(index), address::NOTICE, Permissions::Read));
        }
        pd.maps.push(self.map(self.stub(index), address::STUB, Permissions::Write));

        for (pieces, mut address) in [
            (std::slice::from_ref(&images.kernel), address::KERNEL),
            (&images.initrd, address::INITRD),
        ] {
            for piece in pieces {
                let region = Region::file(&piece.name, piece.region_bytes);
                let region = match piece.preloaded_at {
                    Some(place) => Region { file: None, ..region.at(place) },
                    None => region,
                };
                pd.maps.push(self.map(region, address, Permissions::Read));
                address += piece.region_bytes;
            }
        }
        pd.maps.push(self.map(self.ram(index), address::RAM, Permissions::Write));
        for device in 0..vm.devices.len() {
            pd.maps.push(self.map(
                self.registers(index, device),
                address::registers(device),
                Permissions::Write,
            ));
            pd.maps.push(self.map(
                self.link(index, device),
                address::link(device),
                Permissions::Write,
            ));
        }
        for (number, (link, _)) in self.served(index).into_iter().enumerate() {
            pd.maps.push(self.map(link, address::served_link(number), Permissions::Write));
        }
        pd.maps.extend(self.map_stop_sequence(index));
        pd.maps.extend(self.map_slot(index));
        pd.maps.extend(self.map_events(index, address::EVENTS));
        pd.irqs.extend(placed.interrupts.iter().enumerate().map(|(number, irq)| Irq {
            number: irq.number,
            trigger: irq.trigger,
            channel: channel::passthrough(number),
        }));
        for (number, &guest) in placed.peers.iter().enumerate().filter(|_| vm.is_service) {
            let theirs = self.layout.vms[guest].peers.iter().position(|&peer| peer == index);
            let theirs = channel::peer(theirs.expect("peers know each other"));
            let ends = [(pd.name.clone(), channel::peer(number)), (self.vmm_name(guest), theirs)];
            self.description.channels.push(Channel { ends });
        }
        let sharers = u32::try_from(vm.cores.most_sharers()).unwrap_or(1);
        let each = |microseconds: u32| microseconds / sharers;
        let has_own_cores = self.layout.system.has_own_cores(vm);
        let turn =
            each(if has_own_cores { PD_BUDGET_MICROSECONDS } else { TIME_SLICE_MICROSECONDS });
        let config = &placed.config;
        let spares = config.vcpus_with_spares().map(|vcpu| (spare(vcpu), config.cores[vcpu]));
        let (budget, period) = vm
            .schedule
            .budget
            .as_ref()
            .map_or((turn, turn), |it| (each(*it.get_ref()), vm.schedule.period));
        pd.vm = Some(Vm {
            name: self.layout.name(index).into(),
            priority: priority::vcpu(&vm.schedule),
            budget,
            period,
            vcpus: (0..config.vcpus).zip(config.cores).chain(spares).collect(),
            maps: self.stage_two(index),
        });
        self.description.pds.push(pd);
    }

    /// All that the VM itself can address.
    fn stage_two(&mut self, index: usize) -> Vec<Map> {
        let layout = self.layout;
        let config = &layout.vms[index].config;
        let gic = layout.board.cpu_interface_pages();
        let mut maps = vec![
            self.map(self.ram(index), config.ram.base.0, Permissions::WriteExecute),
            self.map(Region::device(gic), config.map.cpu_interface().0, Permissions::Write),
            self.map(self.stub(index), config.map.stub().0, Permissions::Execute),
        ];
        for (device, virtio) in config.virtio.iter().enumerate() {
            maps.push(self.map(
                self.registers(index, device),
                config.map.virtio(device).0,
                Permissions::Read,
            ));
            maps.extend(virtio.own_window.map(|window| {
                self.map(self.window(index, device), window.base.0, Permissions::Write)
            }));
        }
        if layout.system.vms[index].own.as_ref().is_some_and(|own| own.is_u_boot) {
            let vm_config::GuestRange { base, size } = OwnGuest::U_BOOT_ENVIRONMENT;
            let flash = Region::memory(format!("flash-{}", layout.name(index)), size);
            maps.push(self.map(flash, base.0, Permissions::Read));
        }
        maps.extend(self.map_events(index, config.map.events().0));
        maps.extend(self.map_caretaking(index));
        let mut shared = Vec::new();
        for (number, (link, window)) in self.served(index).into_iter().enumerate() {
            shared.push(self.map(link, config.map.link(number).0, Permissions::Write));
            shared.push(self.map(window, config.served[number].window.base.0, Permissions::Write));
        }
        for seen in &config.regions {
            let index =
                layout.system.regions.iter().position(|region| *region.name.get_ref() == seen.name);
            shared.push(self.map(
                self.shared_region(index.expect("it was planned")),
                seen.range.base.0,
                Permissions::Write,
            ));
        }
        for &pages in layout.hardware(index).flat_map(|device| &device.pages) {
            shared.push(self.map(Region::device(pages), pages.base.0, Permissions::Write));
        }
        // Devices may share a window or a page.
        shared.sort_by_key(|map| map.address);
        shared.dedup_by_key(|map| map.address);
        maps.extend(shared);
        maps
    }

    fn map_events(&mut self, vm: usize, address: u64) -> Option<Map> {
        let region = Region::memory(format!("events-{}", self.layout.name(vm)), PAGE);
        self.layout.system.vms[vm].is_service.then(|| self.map(region, address, Permissions::Write))
    }

    fn ram(&self, vm: usize) -> Region {
        let ram = self.layout.vms[vm].ram;
        Region::memory(format!("ram-{}", self.layout.name(vm)), ram.size).at(ram.base)
    }

    /// Not in RAM, where a guest could replace it before it starts a vCPU.
    fn stub(&self, vm: usize) -> Region {
        Region::memory(format!("stub-{}", self.layout.name(vm)), PAGE)
    }

    fn window(&self, guest: usize, device: usize) -> Region {
        self.layout.vms[guest].windows.get(device).map_or(self.ram(guest), |window| {
            Region::memory(format!("window-{}.{device}", self.layout.name(guest)), window.size)
                .at(window.base)
        })
    }

    fn link(&self, guest: usize, device: usize) -> Region {
        Region::memory(format!("link-{}.{device}", self.layout.name(guest)), PAGE)
    }

    /// Uncached, because that is how the guest's driver maps it.
    fn registers(&self, guest: usize, device: usize) -> Region {
        let name = format!("registers-{}.{device}", self.layout.name(guest));
        Region { cached: false, ..Region::memory(name, PAGE) }
    }
}
