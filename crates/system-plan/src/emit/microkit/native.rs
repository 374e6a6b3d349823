//! Native components, and the regions and doorbells between them and the VMs.

use vm_config::PAGE;
use vm_config::pd::{address, channel};

use super::{Builder, Channel, Irq, Map, Pd, Permissions, Region, priority};
use crate::system::{Component, Member};

/// Each of a component's mappings has a GiB of addresses to itself, from here up.
const FIRST_ADDRESS: u64 = 4 << 30;
const TIME_SLICE_MICROSECONDS: u32 = 1000;
const SUPERVISOR: &str = "components";
/// A tenth of its core, so that a component that floods its log takes no more from others.
const SUPERVISOR_BUDGET_AND_PERIOD: (u32, u32) = (1000, 10_000);

fn log_region(component: usize) -> Region {
    Region::memory(format!("log-{component}"), address::COMPONENT_LOG_SIZE)
}

impl Builder<'_> {
    /// Uncached, because that is how Linux maps a UIO device.
    pub(super) fn shared_region(&self, index: usize) -> Region {
        let (name, range) = (&self.layout.system.regions[index].name, self.layout.regions[index]);
        Region {
            cached: false,
            ..Region::memory(format!("region-{name}"), range.size).at(range.base)
        }
    }

    /// With the PD that reports their faults and passes their logs on.
    pub(super) fn add_components(&mut self) {
        let components = &self.layout.system.components;
        let Some(most_urgent) = components.iter().max_by_key(|it| it.schedule.priority) else {
            return;
        };
        let priority = priority::vcpu(&most_urgent.schedule) + 1;
        let mut pd = self.new_pd(SUPERVISOR, "components-pd", priority, components.len());
        pd.core = *most_urgent.core.get_ref();
        (pd.budget, pd.period) = SUPERVISOR_BUDGET_AND_PERIOD;
        let first_port = self.layout.vms.len() + 1;
        for (index, component) in components.iter().enumerate() {
            pd.maps.push(self.map_port(first_port + index, address::port(index)));
            pd.maps.push(self.map(
                log_region(index),
                address::component_log(index),
                Permissions::Write,
            ));
            self.add_component(index, component);
        }
        let ends = [(SUPERVISOR.into(), channel::CONSOLE), ("console".into(), channel::COMPONENTS)];
        self.description.channels.push(Channel { ends });
        self.description.pds.push(pd);
    }

    fn add_component(&mut self, number: usize, component: &Component) {
        let (name, schedule, layout) = (component.name.get_ref(), &component.schedule, self.layout);
        let (mut maps, mut irqs, mut addresses) =
            (Vec::new(), Vec::new(), (FIRST_ADDRESS..).step_by(1 << 30));
        let mut map = |builder: &mut Self, region, permissions, symbol: Option<&String>| {
            let address = addresses.next().unwrap_or_default();
            maps.push(Map { symbol: symbol.cloned(), ..builder.map(region, address, permissions) });
        };
        for wanted in &component.regions {
            let index = layout.system.regions.iter().position(|region| region.name == wanted.name);
            let region = self.shared_region(index.expect("the system has been checked"));
            map(self, region, Permissions::Write, Some(wanted.symbol.get_ref()));
        }
        for wanted in &component.devices {
            let device = &layout.board.devices[wanted.name.get_ref()];
            for (number, &pages) in device.pages.iter().enumerate() {
                map(
                    self,
                    Region::device(pages),
                    Permissions::Write,
                    Some(wanted.symbol.get_ref()).filter(|_| number == 0),
                );
            }
            let channels = (usize::from(*wanted.channel.get_ref())..).zip(&device.interrupts);
            irqs.extend(channels.map(|(channel, irq)| Irq {
                number: irq.number,
                trigger: irq.trigger,
                channel,
            }));
        }
        if let Some(log) = &component.log {
            map(self, log_region(number), Permissions::Write, Some(log.symbol.get_ref()));
            let own_end = (format!("pd-{name}"), (*log.channel.get_ref()).into());
            self.description
                .channels
                .push(Channel { ends: [own_end, (SUPERVISOR.into(), number)] });
        }
        for (symbol, bytes) in &component.data {
            let file = format!("pd-{name}.{symbol}.data");
            let region = Region::file(&file, (bytes.len().max(1) as u64).next_multiple_of(PAGE));
            map(self, region, Permissions::Read, Some(symbol));
            self.description.files.push((file, bytes.clone()));
        }
        let program = format!("pd-{name}.elf");
        self.description.files.push((program.clone(), component.program.clone()));
        let (budget, period) = schedule
            .budget
            .as_ref()
            .map_or((TIME_SLICE_MICROSECONDS, TIME_SLICE_MICROSECONDS), |it| {
                (*it.get_ref(), schedule.period)
            });
        self.description.pds.push(Pd {
            name: format!("pd-{name}"),
            program,
            priority: priority::vcpu(schedule),
            core: *component.core.get_ref(),
            stack_bytes: component.stack_bytes,
            uses_floating_point: true,
            budget,
            period,
            maps,
            irqs,
            vm: None,
            parent: Some(SUPERVISOR.into()),
        });
    }

    pub(super) fn add_doorbells(&mut self) {
        let layout = self.layout;
        for region in &layout.system.regions {
            let end = |user| match user {
                Member::Vm(vm) => {
                    let own = layout.vms[vm]
                        .config
                        .regions
                        .iter()
                        .find(|it| it.name == *region.name.get_ref());
                    (self.vmm_name(vm), channel::peer(own.expect("it is a user").peer))
                }
                Member::Component(index) => {
                    let component = &layout.system.components[index];
                    let own = component
                        .regions
                        .iter()
                        .find(|it| it.name == region.name)
                        .expect("it is a user");
                    (format!("pd-{}", component.name), (*own.channel.get_ref()).into())
                }
            };
            let ends = region.users.map(end);
            self.description.channels.push(Channel { ends });
        }
    }
}
