//! What `check` prints: a drawing of the system, who trusts whom, and the memory map.

use std::fmt;

use volumes::Kind;

use crate::system::{
    Address, Component, Device, Member, Numbered, Schedule, SharedMemory, SystemVolume,
};
use crate::{Layout, Size};

pub struct Report<'a> {
    pub layout: &'a Layout,
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{} fits {}.\n", self.layout.system.name(), self.layout.board.name)?;
        let (services, guests): (Vec<usize>, _) =
            (0..self.layout.vms.len()).partition(|&vm| self.layout.system.vms[vm].is_service);
        let vms = [guests, services].concat();
        let components = self.layout.system.components.iter().enumerate();
        let components = components.map(|(index, it)| self.component_rows(index, it));
        let boxes: Vec<Vec<Row>> = vms.iter().map(|&vm| self.rows(vm)).chain(components).collect();
        let width = boxes.iter().flatten().map(|row| row.inside.chars().count()).max();
        boxes.iter().try_for_each(|rows| draw_box(f, rows, width.unwrap_or(0)))?;
        self.write_cores(f)?;
        self.write_volumes(f)?;
        writeln!(f, "\nWho trusts whom (all trust seL4, their own VMM and the PDs that serve it)")?;
        vms.iter().try_for_each(|&vm| self.write_trust(f, vm))?;
        writeln!(f, "\nDMA (there is no IOMMU)")?;
        for &vm in &vms {
            self.write_dma(f, self.layout.name(vm), self.layout.vms[vm].hardware.iter())?;
        }
        for Component { name, devices, .. } in &self.layout.system.components {
            self.write_dma(f, name.get_ref(), devices.iter().map(|it| it.name.get_ref()))?;
        }
        writeln!(f, "\nMemory")?;
        self.write_memory(f)
    }
}

/// A line of a VM's box, and the wire that leaves it.
struct Row {
    inside: String,
    wire: Option<String>,
}

fn draw_box(f: &mut fmt::Formatter, rows: &[Row], width: usize) -> fmt::Result {
    let edge = "─".repeat(width + 2);
    writeln!(f, "┌{edge}┐")?;
    for Row { inside, wire } in rows {
        writeln!(f, "│ {inside:<width$} {}", wire.as_deref().unwrap_or("│"))?;
    }
    writeln!(f, "└{edge}┘")
}

fn schedule_row(schedule: &Schedule) -> Option<Row> {
    let budget = schedule.budget.as_ref();
    let budget = budget.map(|budget| format!(", {budget} µs in each {} µs", schedule.period));
    let inside = format!("  priority {}{}", schedule.priority, budget.unwrap_or_default());
    (!schedule.is_default()).then_some(Row { inside, wire: None })
}

impl Report<'_> {
    fn describe(&self, device: &Device) -> String {
        let storage = device.storage.as_ref().map(|disk| match disk.name.get_ref() {
            name if name.is_root() => " (its root)".into(),
            name => format!(" {name}"),
        });
        let network = device.nic.as_ref().and_then(|nic| nic.network);
        let network =
            network.map(|index| format!(" on {}", self.layout.system.networks[index].name));
        format!("{}{}", device.type_name, storage.or(network).unwrap_or_default())
    }

    fn region_rows(&self, member: Member) -> impl Iterator<Item = Row> {
        self.layout.system.regions.iter().filter(move |it| it.users.contains(&member)).map(
            move |region| {
                let other = match region.users[usize::from(region.users[0] == member)] {
                    Member::Vm(index) => &self.layout.system.vms[index].name,
                    Member::Component(index) => &self.layout.system.components[index].name,
                };
                let wire = Some(format!("├◀─[ {} region ]──▶ {other}", Size(region.size)));
                Row { inside: format!("  shares {}", region.name), wire }
            },
        )
    }

    fn hardware_row(&self, name: &str) -> Row {
        let dma = self.layout.board.devices[name].dma_limit.map_or("", |_| ", with DMA");
        Row {
            inside: format!("  drives {name}"), wire: Some(format!("╞══ real device{dma}"))
        }
    }

    fn component_rows(&self, index: usize, component: &Component) -> Vec<Row> {
        let inside = format!("{}: native component on core {}", component.name, component.core);
        let real = component.devices.iter().map(|it| self.hardware_row(it.name.get_ref()));
        let rows =
            [Row { inside, wire: None }].into_iter().chain(schedule_row(&component.schedule));
        rows.chain(self.region_rows(Member::Component(index))).chain(real).collect()
    }

    fn rows(&self, index: usize) -> Vec<Row> {
        let (vm, placed, name) =
            (&self.layout.system.vms[index], &self.layout.vms[index], self.layout.name(index));
        let role = if vm.is_service { "service VM" } else { "guest" };
        let (memory, vcpus) = (vm.memory.get_ref(), vm.cores.vcpus());
        let plural = if vcpus == 1 { "" } else { "s" };
        let is_on_one_core = !vm.cores.are_several();
        let listed = if is_on_one_core { &vm.cores.of_vcpus()[..1] } else { vm.cores.of_vcpus() };
        let cores = Numbered("core", listed.into());
        let inside = format!("{name}: {role}, {memory}, {vcpus} vCPU{plural} on {cores}");
        let used = vm.devices.iter().enumerate().map(|(number, device)| Row {
            inside: format!("  {name}.{number} {}", self.describe(device)),
            wire: Some(format!(
                "├──[ {} ]──▶ {}",
                self.shared(index, number),
                self.layout.name(device.service)
            )),
        });
        let served = placed.served.iter().map(|&(guest, number)| Row {
            inside: format!(
                "  serves {}.{number} {}",
                self.layout.name(guest),
                self.describe(&self.layout.system.vms[guest].devices[number])
            ),
            wire: Some(format!(
                "├◀─[ {} ]─── {}",
                self.shared(guest, number),
                self.layout.name(guest)
            )),
        });
        let real = placed
            .hardware
            .iter()
            .filter(|&name| !self.layout.board.devices[name].pages.is_empty());
        let rows = [Row { inside, wire: None }].into_iter().chain(schedule_row(&vm.schedule));
        let rows = rows.chain(used).chain(served).chain(self.region_rows(Member::Vm(index)));
        rows.chain(real.map(|name| self.hardware_row(name))).collect()
    }

    /// What a device's service VM sees of the guest.
    fn shared(&self, guest: usize, device: usize) -> String {
        match self.layout.vms[guest].windows.get(device) {
            Some(window) => format!("{} window", Size(window.size)),
            None => format!("all of {}'s RAM", self.layout.name(guest)),
        }
    }

    fn write_cores(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let system = &self.layout.system;
        writeln!(f, "\nCores")?;
        for core in 0..self.layout.board.cores {
            let vms = system.vms.iter().filter(|vm| vm.cores.of_vcpus().contains(&core));
            let vms = vms.map(|vm| {
                let vcpus = Numbered("vCPU", Vec::from_iter(vm.cores.vcpus_on(core)));
                let vmm = if vm.cores.of_vmm() == core { " and VMM" } else { "" };
                let watches = system.may_spin(vm);
                let watching = if watches { "; watches its guests' queues" } else { "" };
                format!("{} ({vcpus}{vmm}{watching})", vm.name)
            });
            let components = system.components.iter().filter(|it| *it.core.get_ref() == core);
            let mut users = Vec::from_iter(vms.chain(components.map(|it| it.name.to_string())));
            if core == 0 {
                users.push("Trestle's console and timer".into());
            }
            writeln!(
                f,
                "  {core}: {}",
                if users.is_empty() { "idle".into() } else { users.join(", ") }
            )?;
        }
        Ok(())
    }

    fn write_volumes(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let system = &self.layout.system;
        let volumes = system.volumes().into_iter().filter(|it| !it.declared.name.is_root());
        for (index, SystemVolume { declared, source }) in volumes.enumerate() {
            if index == 0 {
                writeln!(f, "\nDisks and folders")?;
            }
            let mut facts = vec![declared.kind.to_string()];
            let is_disk = declared.kind == Kind::Disk;
            let bound = if is_disk && source.is_some() { "at least " } else { "" };
            facts.extend(declared.size.map(|size| format!("{bound}{}", Size(size))));
            facts.extend(source.as_ref().map(|_| "imported".into()));
            facts.extend(is_disk.then(|| format!("serial number {}", declared.name.serial())));
            let uses = system.volume_uses().filter(|(_, it)| *it.name.get_ref() == declared.name);
            let uses = uses.map(|(device, used)| {
                format!(
                    "{} {}",
                    device.label,
                    if used.read_only { "reads it" } else { "writes it" }
                )
            });
            let uses: Vec<String> = uses.collect();
            let sharing = if uses.len() > 1 { "shared: " } else { "" };
            writeln!(
                f,
                "  {}: {}\n    {sharing}{}",
                declared.name,
                facts.join(", "),
                uses.join(", ")
            )?;
        }
        Ok(())
    }

    /// The folders of `reader` that `writer` can change.
    fn folders_written(&self, writer: usize, reader: usize) -> Vec<&str> {
        let uses = |vm: usize| {
            self.layout.system.vms[vm].devices.iter().filter_map(|device| device.storage.as_ref())
        };
        let is_written = |name| uses(writer).any(|it| it.name == name && !it.read_only);
        let written = uses(reader).filter(|it| is_written(it.name.clone()));
        written.map(|it| it.name.get_ref().as_str()).collect()
    }

    fn may_redirect(&self, router: usize, victim: usize) -> bool {
        self.layout.system.vms[router].devices.iter().any(|device| match &device.nic {
            Some(nic) if nic.allows_any_ip => {
                let is_service_on_it = victim == device.service
                    && self.layout.service_address(victim, nic.network) != Address::None;
                is_service_on_it
                    || self
                        .layout
                        .nics_on(device.service, nic.network)
                        .any(|(owner, _)| owner == victim)
            }
            _ => false,
        })
    }

    fn write_trust(&self, f: &mut fmt::Formatter, index: usize) -> fmt::Result {
        let (name, lines) = (self.layout.name(index), self.exposure(index));
        writeln!(f, "  {name}{}", if lines.is_empty() { " trusts no other VM" } else { "" })?;
        lines.iter().try_for_each(|line| writeln!(f, "    {line}"))
    }

    /// A sentence for each thing that another can do to this VM.
    pub(super) fn exposure(&self, index: usize) -> Vec<String> {
        let (vm, name) = (&self.layout.system.vms[index], self.layout.name(index));
        let mut lines = Vec::new();
        for other in (0..self.layout.vms.len()).filter(|&other| other != index) {
            let devices =
                vm.devices.iter().enumerate().filter(|(_, device)| device.service == other);
            let devices: Vec<String> =
                devices.map(|(number, _)| format!("{name}.{number}")).collect();
            let mut can =
                |what: &str| lines.push(format!("{} can {what}", self.layout.name(other)));
            if !devices.is_empty() {
                can(&format!("read, change or stall the I/O of {}", devices.join(", ")));
            }
            for folder in self.folders_written(other, index) {
                can(&format!("change or fill the folder {folder}"));
            }
            if self.may_redirect(other, index) {
                can("draw its network traffic, through a NIC that has `any_ip` or `any_mac`");
            }
            if self.layout.system.manager(index) == Some(other) {
                can(match (&vm.lifecycle.image_room, vm.lifecycle.key) {
                    (None, _) => "start and stop it, and use its console",
                    (_, Some(_)) => "start and stop it, use its console, and load signed images",
                    (_, None) => "start and stop it, use its console, and load any image",
                });
            }
            if self.layout.system.is_caretaker(other) {
                can(match vm.is_standalone {
                    true => "reset the board, and read its console",
                    false => "reset the board, read its console, and set its clock",
                });
            }
            if !devices.is_empty() && vm.shared_memory == SharedMemory::All {
                can("read and change all of its memory, as shared_memory is \"all\"");
            } else if self.layout.dma_limit(other).is_some() {
                can("read and change all of its memory, by DMA");
            }
        }
        for Component { name, devices, .. } in &self.layout.system.components {
            if devices
                .iter()
                .any(|it| self.layout.board.devices[it.name.get_ref()].dma_limit.is_some())
            {
                lines.push(format!("{name} can read and change all of its memory, by DMA"));
            }
        }
        let claims = || self.layout.system.claims();
        for own in claims().filter(|claim| claim.name == name) {
            let ahead = Vec::from_iter(claims().filter(|it| it.can_delay(&own)).map(|it| it.name));
            if !ahead.is_empty() {
                lines.push(format!(
                    "{} can slow it, by sharing core {}",
                    ahead.join(", "),
                    own.core
                ));
            }
        }
        lines
    }

    fn write_dma<'a>(
        &self,
        f: &mut fmt::Formatter,
        name: &str,
        devices: impl Iterator<Item = &'a String> + Clone,
    ) -> fmt::Result {
        if devices.clone().all(|device| self.layout.board.devices[device].dma_limit.is_none()) {
            return writeln!(f, "  {name} has no device that does DMA");
        }
        for device in devices {
            let reach = match self.layout.board.devices[device].dma_limit {
                None => continue,
                Some(limit) if self.layout.board.ram.iter().all(|bank| bank.end() <= limit) => {
                    "all RAM".into()
                }
                Some(limit) => format!("the RAM below {limit:#x}"),
            };
            writeln!(f, "  {name} reaches {reach} through {device}, and so seL4 and every VM")?;
        }
        Ok(())
    }

    fn write_memory(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut rows = Vec::new();
        for (index, placed) in self.layout.vms.iter().enumerate() {
            let (vm, name) = (&self.layout.system.vms[index], self.layout.name(index));
            let mut users = vec![name];
            if !vm.is_service && vm.shared_memory == SharedMemory::All {
                users.extend(placed.peers.iter().map(|&peer| self.layout.name(peer)));
            }
            rows.push((placed.ram, format!("{name}'s RAM"), users));
            for (number, (&window, device)) in placed.windows.iter().zip(&vm.devices).enumerate() {
                rows.push((
                    window,
                    format!("{name}.{number}'s window"),
                    vec![name, self.layout.name(device.service)],
                ));
            }
        }
        rows.sort_by_key(|(range, ..)| range.base);
        rows.into_iter().try_for_each(|(range, what, users)| {
            let (start, end, size) = (range.base, range.end(), Size(range.size));
            writeln!(
                f,
                "  {start:#011x}-{end:#011x} {size:>9}  {what:<24} mapped in {}",
                users.join(", ")
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::{Board, Hypervisor, Layout, System};

    #[test]
    fn the_report_tells_a_window_from_all_memory_and_from_dma() {
        let text = "[service.net]\nmemory = '64M'\npassthrough = ['net']\ncores = [1]\n\
                    [service.lan]\nmemory = '64M'\ncores = [2]\n\
                    [vm.a]\nmemory = '64M'\ndevice = [{ type = 'net', service = 'lan' }]\n\
                    [vm.b]\nmemory = '64M'\nshared_memory = 'all'\n\
                    device = [{ type = 'net', service = 'lan' }]";
        let system = System::parse("s", text, None).unwrap();
        let layout =
            Layout::new(system, Board::real("qemu-virt", None).unwrap(), Hypervisor::Sel4).unwrap();
        let report = super::Report { layout: &layout }.to_string();
        for expected in [
            " window ]──▶ lan\n",
            "├──[ all of b's RAM ]──▶ lan\n",
            "  a\n    net can read and change all of its memory, by DMA\n    \
             lan can read, change or stall the I/O of a.0\n    b can slow it, by sharing core 0\n",
            "    lan can read and change all of its memory, as shared_memory is \"all\"\n",
            "  net trusts no other VM\n",
            "  net reaches all RAM through net,",
            "  lan has no device that does DMA\n",
        ] {
            assert!(report.contains(expected), "no {expected:?} in\n{report}");
        }
    }
}
