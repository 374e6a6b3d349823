//! Building a system for a hypervisor, and starting it on QEMU.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use console_wire::{Stream, StreamId};
use system_plan::emit;
use system_plan::emit::kvm;
use system_plan::{Access, Hypervisor, Layout, Software};

use super::qemu::{self, Peripherals};
use super::state::State;
use super::{DiskWatch, Machine, Member, Screen, Wiring, card_board, forward, system_slots};
use crate::build::{Builder, Output};
use crate::host::files;
use crate::host::sdk::Sdk;
use crate::storage::{DataDisk, Reimport, Room};

/// What a system runs on.
#[derive(Clone, Debug)]
pub enum Platform {
    Sel4(Sdk),
    Kvm,
}

impl Platform {
    pub fn hypervisor(&self) -> Hypervisor {
        match self {
            Self::Sel4(_) => Hypervisor::Sel4,
            Self::Kvm => Hypervisor::Kvm,
        }
    }
}

/// A system that is built and ready to start.
pub struct Launch {
    pub qemu: Command,
    pub output: Output,
    pub wiring: Wiring,
    pub members: Vec<Member>,
    pub disk: DiskWatch,
}

impl State {
    pub fn disk(&self, layout: &Layout) -> PathBuf {
        self.path(&format!("{}.img", layout.board.name))
    }

    pub fn data_disk(&self, layout: &Layout) -> DataDisk {
        DataDisk::of_board(&self.disk(layout), &layout.board)
    }

    /// Makes the board's disk ready for `layout`.
    pub fn prepare_disk(&self, layout: &Layout, reimport: &Reimport) -> Result<()> {
        // Trestle 0.1 had another name for the record of a card's imports.
        let former = self.path(&format!("{}-data.json", layout.board.name));
        if former.exists() {
            std::fs::rename(former, crate::host::files::with_suffix(&self.disk(layout), ".json"))?;
        }
        self.data_disk(layout).prepare(&layout.system, reimport, Room::ForEverything).map(drop)
    }

    pub fn peripherals(&self, layout: &Layout, reimport: &Reimport) -> Result<Peripherals> {
        self.prepare_disk(layout, reimport)?;
        let mut peripherals = Peripherals::new(&self.disk(layout), self.board_mac()?);
        peripherals.reserve(&layout.fixed_addresses()).map(|()| peripherals)
    }
}

pub fn members(layout: &Layout, access: Access) -> Vec<Member> {
    let member = |(index, name)| match layout.system.vms.get(index) {
        Some(vm) => {
            let has_agent = emit::vmm::config(layout, index, access).has_agent;
            Member {
                name,
                is_vm: true,
                is_service: vm.is_service,
                has_agent,
                is_managed: layout.system.manager(index).is_some(),
                reaches_host: forward::is_on_qemus_network(layout, index),
            }
        }
        None => Member { name, ..Member::default() },
    };
    emit::microkit::port_names(layout).into_iter().enumerate().map(member).collect()
}

impl Machine {
    /// Talks to a board that runs an image of `layout`, through a serial port or a socket.
    pub fn on_serial_port(path: &Path, layout: &Layout) -> Result<Self> {
        let wiring =
            Wiring::serial_port(path).with_context(|| format!("cannot open {}", path.display()))?;
        let machine = Self::connect(
            wiring,
            members(layout, Access::AsDeclared),
            Screen::new(std::io::stderr()),
        )?;
        machine.greet();
        Ok(machine)
    }
}

/// A Linux that runs on the board itself.
pub struct BareLinux<'a> {
    pub software: &'a Software,
    pub cmdline: &'a str,
    pub cores: u8,
}

impl Launch {
    /// With the disk or card that `state` holds.
    pub fn in_state(
        builder: &Builder,
        platform: &Platform,
        layout: &Layout,
        state: &State,
        reimport: &Reimport,
    ) -> Result<Self> {
        let (Platform::Sel4(sdk), Some(_)) = (platform, &layout.board.card) else {
            return Self::new(builder, platform, layout, &state.peripherals(layout, reimport)?);
        };
        let mut output = builder.sel4_image(sdk, layout, Access::Open)?;
        let (mut qemu, disk) = card_board::emulator(builder, layout, &mut output, state, reimport)?;
        let mut wiring = Wiring::default();
        wiring.serial(&mut qemu, None)?;
        Ok(Self { qemu, output, wiring, members: members(layout, Access::Open), disk })
    }

    /// On QEMU's `virt` machine.
    pub fn new(
        builder: &Builder,
        platform: &Platform,
        layout: &Layout,
        peripherals: &Peripherals,
    ) -> Result<Self> {
        assert_eq!(platform.hypervisor(), layout.hypervisor);
        match platform {
            Platform::Sel4(sdk) => Self::on_sel4(builder, sdk, layout, peripherals),
            Platform::Kvm => Self::on_kvm(builder, layout, peripherals),
        }
    }

    fn on_kvm(builder: &Builder, layout: &Layout, peripherals: &Peripherals) -> Result<Self> {
        let mut output = builder.output()?;
        let guests = (1..layout.vms.len())
            .map(|vm| builder.vm_images(layout, vm, Access::Open, &mut output));
        let host = kvm::host(layout, guests.collect::<Result<Vec<_>>>()?);
        let mut members = members(layout, Access::Open);
        members.truncate(layout.vms.len());
        let cmdline = emit::vmm::config(layout, 0, Access::Open).cmdline;
        let linux = BareLinux { software: &host, cmdline: &cmdline, cores: 1 };
        Self::linux(builder, output, linux, members, peripherals)
    }

    /// That Linux is the first member, and relays the others' streams.
    pub fn linux(
        builder: &Builder,
        mut output: Output,
        BareLinux { software, cmdline, cores }: BareLinux,
        members: Vec<Member>,
        peripherals: &Peripherals,
    ) -> Result<Self> {
        let initrd = builder.initramfs(software, &mut output)?;
        files::write(output.path("initrd"), initrd)?;
        let (mut qemu, mut wiring) = (qemu::virt(peripherals, cores), Wiring::default());
        qemu.arg("-kernel").arg(builder.linux_for(software)?.image);
        qemu.arg("-initrd").arg(output.path("initrd"));
        qemu.args(["-append", cmdline]);
        let ports = kvm::port_number(members.len(), 0);
        qemu.args([
            "-device",
            &format!("virtio-serial-device,max_ports={ports},bus=virtio-mmio-bus.16"),
        ]);
        for port in (0..).take(members.len()) {
            for stream in Stream::ALL {
                let id = Some(StreamId { port, stream });
                let mut device =
                    format!("virtserialport,nr={}", kvm::port_number(port.into(), stream as usize));
                match (port, stream) {
                    (0, Stream::Console) => wiring.serial(&mut qemu, id)?,
                    _ => device += &format!(",chardev={}", wiring.connect(&mut qemu, id)?),
                }
                qemu.args(["-device", &device]);
            }
        }
        let disk = DiskWatch::on_virtio_disk(&mut qemu, &peripherals.disk)?;
        Ok(Self { qemu, output, wiring, members, disk })
    }

    fn on_sel4(
        builder: &Builder,
        sdk: &Sdk,
        layout: &Layout,
        peripherals: &Peripherals,
    ) -> Result<Self> {
        // The SMP kernel starts every core that the board has.
        let mut qemu =
            qemu::virt(peripherals, if layout.is_smp() { layout.board.cores } else { 1 });
        if layout.is_smp() {
            qemu::let_waiting_cores_sleep(&mut qemu, &builder.cache)?;
        }
        let output = if layout.updating().is_some() {
            let mut output = builder.sel4_image(sdk, layout, Access::Open)?;
            let first = builder.first_system_with_flash(layout, &mut output)?;
            system_slots::prepare(&peripherals.slots, &first.contents)?;
            qemu::boot_from_slots(&mut qemu, &first.u_boot, peripherals);
            output
        } else {
            let output = builder.sel4_image_for_qemu(sdk, layout)?;
            qemu::load_sel4(&mut qemu, &output.path(Output::SEL4_IMAGE), layout.board.load_address);
            output
                .preloads
                .iter()
                .for_each(|(file, address)| qemu::preload(&mut qemu, file, *address));
            output
        };
        if layout.system.caretaker.is_some() {
            qemu::add_watchdog(&mut qemu);
        }
        if let Some(fact) = layout.board.serial_number_fact() {
            qemu::load_serial_number(&mut qemu, &peripherals.mac, fact);
        }
        let mut wiring = Wiring::default();
        wiring.serial(&mut qemu, None)?;
        let disk = DiskWatch::on_virtio_disk(&mut qemu, &peripherals.disk)?;
        Ok(Self { qemu, output, wiring, members: members(layout, Access::Open), disk })
    }

    pub fn start(self, screen: Screen) -> Result<Machine> {
        Machine::start(self, screen)
    }
}
