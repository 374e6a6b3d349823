//! What `check` prints: the memory map, and who can reach what.

use std::fmt;

use crate::system::{DeviceKind, SharedMemory};
use crate::{Plan, Size};

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{} fits {}.\n\nMemory", self.system.name(), self.board.name)?;
        self.write_memory(f)?;
        (0..self.vms.len()).try_for_each(|vm| self.write_vm(f, vm))
    }
}

impl Plan {
    fn write_memory(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut rows = Vec::new();
        for (index, planned) in self.vms.iter().enumerate() {
            let (vm, name) = (&self.system.vms[index], self.name(index));
            let mut users = vec![name];
            if !vm.is_service && vm.shared_memory == SharedMemory::All {
                users.extend(planned.peers.iter().map(|&peer| self.name(peer)));
            }
            rows.push((planned.ram, format!("{name}'s RAM"), users));
            for (number, (&pool, device)) in planned.pools.iter().zip(&vm.devices).enumerate() {
                rows.push((
                    pool,
                    format!("{name}.{number}'s window"),
                    vec![name, self.name(device.service)],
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

    fn write_vm(&self, f: &mut fmt::Formatter, index: usize) -> fmt::Result {
        let (vm, planned) = (&self.system.vms[index], &self.vms[index]);
        let role = if vm.is_service { "service VM" } else { "guest" };
        let (name, memory) = (self.name(index), vm.memory.get_ref());
        writeln!(f, "\n{name}: {role}, {memory}, {} vCPU on core {}", vm.vcpus, vm.core)?;
        for name in
            planned.hardware.iter().filter(|&name| !self.board.devices[name].pages.is_empty())
        {
            match self.board.devices[name].dma_limit {
                Some(_) => {
                    writeln!(f, "  ═ {name}: real device; by DMA it can reach any VM's memory")?
                }
                None => writeln!(f, "  ═ {name}: real device")?,
            }
        }
        for (number, device) in vm.devices.iter().enumerate() {
            let detail = match &device.kind {
                DeviceKind::Block(disk) => format!(" {}", disk.name),
                _ => String::new(),
            };
            let reach = match vm.shared_memory {
                SharedMemory::Window => format!("a {} window", Size(device.pool_size())),
                SharedMemory::All => format!("all of {name}'s RAM"),
            };
            let (kind, service) = (&device.type_name, self.name(device.service));
            writeln!(f, "  {number} {kind}{detail} ──▶ {service}, which sees {reach}")?;
        }
        Ok(())
    }
}
