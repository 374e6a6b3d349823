//! Where each VM's RAM and windows are, and how the VM sees them.

use vm_config::PhysicalAddress;
use vm_config::pd::Alarm;
use vm_config::{DeviceMap, GuestAddress, GuestRange, PhysicalRange, Start, Virtio, VmConfig};
use vm_control::Desk;

use super::placement::{ANYWHERE, FreeMemory, LARGE_PAGE};
use super::{Hypervisor, Layout};
use crate::system::{Device, SharedMemory, Vm};
use crate::{Error, Size, board};

/// Where RAM starts for a guest that has no real device, as on QEMU's `virt` machine.
const GUEST_RAM_BASE: GuestAddress = GuestAddress(0x4000_0000);

fn window_size(device: &Device) -> u64 {
    device.description.window.0.next_multiple_of(LARGE_PAGE)
}

impl Layout {
    pub(super) fn place_memory(&mut self, reserved: u64) -> Result<(), Error> {
        let mut free = FreeMemory::new(&self.board.ram, reserved);
        let mut order: Vec<usize> = (0..self.vms.len()).collect();
        order.sort_by_key(|&index| self.dma_limit(index).unwrap_or(ANYWHERE));
        for index in order {
            let vm = &self.system.vms[index];
            let limit = self.dma_limit(index).unwrap_or(ANYWHERE);
            let windows = vm.devices.iter().filter(|_| vm.shared_memory == SharedMemory::Window);
            let windows: Vec<&Device> = windows.collect();
            let window_bytes: u64 = windows.iter().map(|device| window_size(device)).sum();
            // A service VM has to copy what its devices cannot reach.
            let reach = |device: &Device| self.dma_limit(device.service).unwrap_or(ANYWHERE);
            let mut take = |size, preferred: PhysicalAddress, limit| {
                let taken =
                    free.take(size, preferred.min(limit)).or_else(|| free.take(size, limit));
                let largest = free.largest(limit);
                taken.ok_or_else(|| self.does_not_fit(vm, window_bytes, limit, largest, reserved))
            };
            let windows =
                windows.iter().map(|device| take(window_size(device), reach(device), ANYWHERE));
            let windows = windows.collect::<Result<_, _>>()?;
            let shared_with = vm.devices.iter().filter(|_| vm.shared_memory == SharedMemory::All);
            let ram =
                take(vm.memory.get_ref().0, shared_with.map(reach).min().unwrap_or(limit), limit)?;
            let desk = self
                .system
                .manager(index)
                .map(|_| take(Desk::SIZE, ANYWHERE, ANYWHERE))
                .transpose()?;
            let store = vm
                .lifecycle
                .image_room
                .as_ref()
                .map(|room| take(*room.get_ref(), ANYWHERE, ANYWHERE))
                .transpose()?;
            let placed = &mut self.vms[index];
            (placed.ram, placed.windows, placed.desk, placed.store) = (ram, windows, desk, store);
            self.vms[index].config = self.machine(index);
        }
        for region in &self.system.regions {
            let room = free.take(region.size.next_multiple_of(LARGE_PAGE), ANYWHERE);
            let room = room.ok_or_else(|| {
                self.system.source.at(&region.name, "there is no RAM left for it")
            })?;
            self.regions.push(PhysicalRange { size: region.size, ..room });
        }
        Ok(())
    }

    fn does_not_fit(
        &self,
        vm: &Vm,
        window_bytes: u64,
        limit: PhysicalAddress,
        largest: u64,
        reserved: u64,
    ) -> Error {
        let mut message = format!("{} needs {}", vm.name, vm.memory.get_ref());
        if window_bytes != 0 {
            message += &format!(" and {} of windows", Size(window_bytes));
        }
        if self.board.ram.iter().any(|bank| bank.end() > limit) {
            message +=
                &format!(" below {}, which is all that its devices can reach", Size(limit.0));
        }
        let left =
            format!("the largest piece of RAM left on {} is {}", self.board.name, Size(largest));
        let taken = format!("seL4 and the boot image take {}", Size(reserved));
        self.system.source.at(&vm.memory, format!("{message}, but {left}; {taken}"))
    }

    fn machine(&self, index: usize) -> VmConfig {
        let (vm, placed) = (&self.system.vms[index], &self.vms[index]);
        // DMA bypasses stage 2, so such a VM must see RAM, and any window, where it really is.
        let sees_real_addresses = vm.is_service || !placed.hardware.is_empty();
        let mut next = GUEST_RAM_BASE;
        let mut seen = |physical: PhysicalRange| {
            let packed = GuestRange { base: next, size: physical.size };
            next = packed.end();
            if sees_real_addresses { physical.seen_in_place() } else { packed }
        };
        let ram = seen(placed.ram);
        let virtio = vm.devices.iter().enumerate().map(|(number, device)| Virtio {
            id: device.description.virtio_id,
            own_window: placed.windows.get(number).copied().map(&mut seen),
            is_polled: self.is_polled(vm, device),
            peer: 0,
        });
        // On KVM the service VM is the host, and has no VMM to watch it.
        let has_vmm = self.hypervisor == Hypervisor::Sel4 || !vm.is_service;
        let watchdog_seconds = vm.lifecycle.watchdog_seconds.filter(|_| has_vmm);
        let hardware: Vec<_> = self.hardware(index).collect();
        let cores = vm.cores.of_vcpus();
        let has_open_timers = matches!(self.board.timer.alarm, Alarm::ArmPhysical);
        VmConfig {
            name: vm.name.get_ref().clone(),
            vcpus: cores.len(),
            cores: std::array::from_fn(|vcpu| cores.get(vcpu).copied().unwrap_or(0)),
            is_smp: self.is_smp(),
            shares_vmm_core: !self.system.is_alone_on(vm, vm.cores.of_vmm()),
            may_spin: self.system.may_spin(vm),
            unused_physical_timers: (0..cores.len())
                .filter(|&vcpu| has_open_timers && cores[vcpu] != 0)
                .map(|vcpu| 1 << vcpu)
                .sum(),
            is_service: vm.is_service,
            ram,
            map: match sees_real_addresses {
                true => DeviceMap { base: GuestAddress(self.board.emulated_devices) },
                false => DeviceMap::default(),
            },
            watchdog_seconds,
            watches_boot: watchdog_seconds.is_some() && vm.own.is_none(),
            restart: vm.lifecycle.restart,
            start: match &vm.lifecycle.no_autostart {
                Some(_) => Start::OnRequest,
                None if self.system.check_takes_bundles(index).is_ok() => Start::ByCaretaker,
                None => Start::ByItsVmm,
            },
            has_post: self.system.caretaker.is_some(),
            awaits_notice: self.system.follows_caretaker(index),
            has_rtc: self.board.timer.rtc.is_some() || self.system.follows_caretaker(index),
            virtio: virtio.collect(),
            passthrough_nodes: board::device_nodes(&hardware, &placed.interrupts, vm.is_service),
            passthrough_interrupts: placed.interrupts.iter().map(|irq| irq.trigger).collect(),
            ..VmConfig::default()
        }
    }

    fn is_polled(&self, guest: &Vm, device: &Device) -> bool {
        // On a core of its own, a backend can work while the guest does.
        let shares_core = guest.cores.take_turns_with(&self.system.vms[device.service].cores);
        // A VMM on KVM is not told when its guest is idle.
        device.may_poll && shares_core && self.hypervisor == Hypervisor::Sel4
    }
}
