//! A system fitted to a board: who owns which device, and where everything is.

use vm_config::{
    BootLayout, DeviceMap, MAX_PEERS, MAX_SERVED, Range, Served, SharedRegion, Virtio, VmConfig,
    device_tree,
};
use vm_control::Desk;

use crate::board::{self, Board, Interrupt, KernelMemory};
use crate::microkit::ImageFile;
use crate::placement::{FreeMemory, LARGE_PAGE};
use crate::system::{Device, Member, SharedMemory, System, Vm};
use crate::{Error, Size};

/// Where RAM starts for a guest that has no real device, as on QEMU's `virt` machine.
const GUEST_RAM_BASE: u64 = 0x4000_0000;
/// Where a VM sees shared regions: above any board's RAM and devices.
const REGIONS_BASE: u64 = 0x8_0000_0000;
const REGION_STRIDE: u64 = 256 << 20;
/// For seL4, the PDs and their page tables.
const KERNEL_RESERVE: u64 = 32 << 20;
/// What a kernel and initrds without added packages come to, until the build knows.
const TYPICAL_IMAGES: u64 = 32 << 20;

#[derive(Clone, Debug)]
pub struct Plan {
    pub board: Board,
    pub system: System,
    /// In the order of [`System::vms`].
    pub vms: Vec<PlannedVm>,
    /// Where each of [`System::regions`] is.
    pub regions: Vec<Range>,
}

#[derive(Clone, Debug, Default)]
pub struct PlannedVm {
    /// The build adds the command line and says whether there is an agent.
    pub config: VmConfig,
    /// Physical addresses.
    pub ram: Range,
    pub pools: Vec<Range>,
    /// For a managed guest: what it shares with its manager, and where loaded images are kept.
    pub desk: Option<Range>,
    pub store: Option<Range>,
    /// The board's devices that it owns.
    pub hardware: Vec<String>,
    pub interrupts: Vec<Interrupt>,
    /// The VMs that it serves or is served by.
    pub peers: Vec<usize>,
    /// The guest and the device number of each link that it serves.
    pub served: Vec<(usize, usize)>,
    /// The guests whose links follow those.
    pub managed: Vec<usize>,
}

impl Plan {
    pub fn new(system: System, board: Board) -> Result<Self, Error> {
        let own = system.vms.iter().filter_map(|vm| vm.own.as_ref());
        let own_bytes: usize = own.map(|own| own.kernel.len() + own.initrd.len()).sum();
        Self::with_images(system, board, TYPICAL_IMAGES + own_bytes as u64)
    }

    /// Plans again, now that the kernels and initrds have been built and the SDK is known.
    pub fn refit<'a>(
        &self,
        images: impl Iterator<Item = &'a ImageFile>,
        memory: &KernelMemory,
    ) -> Result<Self, Error> {
        let image_bytes = images.map(|file| (file.len as u64).next_multiple_of(LARGE_PAGE)).sum();
        let board = self.board.under(memory).map_err(|why| self.system.source.error(None, why))?;
        Self::with_images(self.system.clone(), board, image_bytes)
    }

    /// Checks that a VM can boot from these.
    pub fn check_images(&self, index: usize, kernel: &[u8], initrd_len: u64) -> Result<(), Error> {
        let (vm, config) = (&self.system.vms[index], &self.vms[index].config);
        // Linux copies the built-in initramfs to a tmpfs, which may fill half of the free memory.
        let copies = if vm.own.is_some() { 1 } else { 3 };
        let refuse = |problem| self.system.source.at(&vm.memory, problem);
        let layout = BootLayout::new(config.ram, kernel, kernel.len() as u64, copies * initrd_len);
        let layout = layout.map_err(|error| refuse(error.to_string()))?;
        device_tree(config, &layout, None).map(drop).map_err(|error| refuse(error.to_string()))
    }

    fn with_images(system: System, board: Board, image_bytes: u64) -> Result<Self, Error> {
        let components = system.components.iter();
        let programs =
            components.flat_map(|it| it.data.iter().map(|(_, bytes)| bytes).chain([&it.program]));
        let image_bytes = (image_bytes + programs.map(|bytes| bytes.len() as u64).sum::<u64>())
            .next_multiple_of(LARGE_PAGE);
        let room = board.load_address.saturating_sub(board.ram[0].base + KERNEL_RESERVE / 2);
        if image_bytes > room {
            let (needed, room) = (Size(image_bytes), Size(room / LARGE_PAGE * LARGE_PAGE));
            let message = format!(
                "the kernels, initrds and packages come to {needed}, and {} can load {room}; \
                 keep large software on a disk",
                board.name
            );
            return Err(system.source.error(None, message));
        }
        let mut plan = Self {
            vms: vec![PlannedVm::default(); system.vms.len()],
            regions: Vec::new(),
            board,
            system,
        };
        plan.assign_hardware()?;
        // An image is in memory twice: in the initial task, and in the region filled from it.
        plan.place_memory(KERNEL_RESERVE + 2 * image_bytes)?;
        plan.link_devices()?;
        plan.link_managers();
        plan.link_regions()?;
        plan.check_networks()?;
        Ok(plan)
    }

    pub fn name(&self, vm: usize) -> &str {
        self.system.vms[vm].name.get_ref()
    }

    /// The VM that the terminal is attached to at first.
    pub fn first_guest(&self) -> usize {
        self.system.vms.iter().position(|vm| !vm.is_service).unwrap_or(0)
    }

    pub fn is_smp(&self) -> bool {
        let components = self.system.components.iter().map(|component| &component.core);
        self.system.vms.iter().map(|vm| &vm.core).chain(components).any(|core| *core.get_ref() != 0)
    }

    pub(crate) fn hardware(&self, vm: usize) -> impl Iterator<Item = &board::Device> {
        self.vms[vm].hardware.iter().map(|name| &self.board.devices[name])
    }

    /// The end of the memory that all of a VM's DMA devices reach, if it has any.
    pub fn dma_limit(&self, vm: usize) -> Option<u64> {
        self.hardware(vm).filter_map(|device| device.dma_limit).min()
    }

    /// What a device's backend can reach: at its physical address, and at the guest's.
    pub fn window(&self, guest: usize, device: usize) -> (Range, u64) {
        let planned = &self.vms[guest];
        match planned.config.virtio[device].pool {
            Some(pool) => (planned.pools[device], pool.base),
            None => (planned.ram, planned.config.ram.base),
        }
    }

    fn place_memory(&mut self, reserved: u64) -> Result<(), Error> {
        let mut free = FreeMemory::new(&self.board.ram, reserved);
        let mut order: Vec<usize> = (0..self.vms.len()).collect();
        order.sort_by_key(|&index| self.dma_limit(index).unwrap_or(u64::MAX));
        for index in order {
            let vm = &self.system.vms[index];
            let limit = self.dma_limit(index).unwrap_or(u64::MAX);
            let pools = vm.devices.iter().filter(|_| vm.shared_memory == SharedMemory::Window);
            let pools: Vec<&Device> = pools.collect();
            let pool_bytes: u64 = pools.iter().map(|device| device.pool_size()).sum();
            // A service VM has to copy what its devices cannot reach.
            let reach = |device: &Device| self.dma_limit(device.service).unwrap_or(u64::MAX);
            let mut take = |size, preferred: u64, limit| {
                let taken =
                    free.take(size, preferred.min(limit)).or_else(|| free.take(size, limit));
                taken.ok_or_else(|| self.does_not_fit(vm, pool_bytes, limit, free.largest(limit)))
            };
            let pools =
                pools.iter().map(|device| take(device.pool_size(), reach(device), u64::MAX));
            let pools = pools.collect::<Result<_, _>>()?;
            let shared_with = vm.devices.iter().filter(|_| vm.shared_memory == SharedMemory::All);
            let ram =
                take(vm.memory.get_ref().0, shared_with.map(reach).min().unwrap_or(limit), limit)?;
            let desk = self
                .system
                .manager(index)
                .map(|_| take(Desk::SIZE, u64::MAX, u64::MAX))
                .transpose()?;
            let store = vm
                .lifecycle
                .image_room
                .as_ref()
                .map(|room| take(*room.get_ref(), u64::MAX, u64::MAX))
                .transpose()?;
            let planned = &mut self.vms[index];
            (planned.ram, planned.pools, planned.desk, planned.store) = (ram, pools, desk, store);
            self.vms[index].config = self.machine(index);
        }
        for region in &self.system.regions {
            let room = free.take(region.size.next_multiple_of(LARGE_PAGE), u64::MAX);
            let room = room.ok_or_else(|| {
                self.system.source.at(&region.name, "there is no RAM left for it")
            })?;
            self.regions.push(Range { size: region.size, ..room });
        }
        Ok(())
    }

    fn does_not_fit(&self, vm: &Vm, pool_bytes: u64, limit: u64, largest: u64) -> Error {
        let mut message = format!("{} needs {}", vm.name, vm.memory.get_ref());
        if pool_bytes != 0 {
            message += &format!(" and {} of windows", Size(pool_bytes));
        }
        if self.board.ram.iter().any(|bank| bank.end() > limit) {
            message += &format!(" below {}, which is all that its devices can reach", Size(limit));
        }
        let left =
            format!("the largest piece of RAM left on {} is {}", self.board.name, Size(largest));
        self.system.source.at(&vm.memory, format!("{message}, but {left}"))
    }

    fn machine(&self, index: usize) -> VmConfig {
        let (vm, planned) = (&self.system.vms[index], &self.vms[index]);
        // DMA bypasses stage 2, so such a VM must see RAM, and any window, where it really is.
        let sees_real_addresses = vm.is_service || !planned.hardware.is_empty();
        let mut next = GUEST_RAM_BASE;
        let mut seen = |physical: Range| {
            let base = if sees_real_addresses { physical.base } else { next };
            next += physical.size;
            Range { base, size: physical.size }
        };
        let ram = seen(planned.ram);
        let virtio = vm.devices.iter().enumerate().map(|(number, device)| Virtio {
            id: device.virtio_id(),
            pool: planned.pools.get(number).copied().map(&mut seen),
            // On a core of its own, a backend can work while the guest does.
            is_polled: device.may_poll && vm.core == self.system.vms[device.service].core,
            peer: 0,
        });
        let hardware: Vec<_> = self.hardware(index).collect();
        VmConfig {
            name: vm.name.get_ref().clone(),
            vcpus: vm.vcpus,
            is_service: vm.is_service,
            ram,
            map: match sees_real_addresses {
                true => DeviceMap { base: self.board.emulated_devices },
                false => DeviceMap::default(),
            },
            watchdog_seconds: vm.lifecycle.watchdog_seconds,
            watches_boot: vm.lifecycle.watchdog_seconds.is_some() && vm.own.is_none(),
            restart: vm.lifecycle.restart,
            waits_for_manager: vm.lifecycle.no_autostart.is_some(),
            has_rtc: self.board.timer.rtc.is_some(),
            virtio: virtio.collect(),
            passthrough_nodes: board::device_nodes(&hardware, &planned.interrupts, vm.is_service),
            passthrough_interrupts: planned.interrupts.iter().map(|irq| irq.trigger).collect(),
            ..VmConfig::default()
        }
    }

    /// A doorbell is a peer of its own, after those that are VMs.
    fn link_regions(&mut self) -> Result<(), Error> {
        for (index, (region, physical)) in self.system.regions.iter().zip(&self.regions).enumerate()
        {
            for user in region.users {
                let Member::Vm(vm) = user else { continue };
                let planned = &mut self.vms[vm];
                let peer = planned.peers.len() + planned.config.regions.len();
                if peer == MAX_PEERS {
                    let message =
                        format!("a VM has at most {MAX_PEERS} regions and VMs to talk to");
                    return Err(self.system.source.at(&region.name, message));
                }
                let range =
                    Range { base: REGIONS_BASE + index as u64 * REGION_STRIDE, ..*physical };
                planned.config.regions.push(SharedRegion {
                    name: region.name.to_string(),
                    range,
                    peer,
                });
            }
        }
        Ok(())
    }

    fn link_devices(&mut self) -> Result<(), Error> {
        for (guest, vm) in self.system.vms.iter().enumerate() {
            for (number, device) in vm.devices.iter().enumerate() {
                let service = device.service;
                let refuse = |problem: &str| {
                    let message = format!("{} {problem}", self.system.vms[service].name);
                    Err(self.system.source.at(&device.type_name, message))
                };
                let has_disk = self.hardware(service).any(|device| device.disk.is_some());
                if device.storage().is_some() && !has_disk {
                    return refuse("has no disk to keep this on; pass \"storage\" through to it");
                }
                if self.vms[service].served.len() == MAX_SERVED {
                    return refuse(&format!("cannot serve more than {MAX_SERVED} devices"));
                }
                let link = Served {
                    label: format!("{}.{number}", vm.name),
                    window: self.window(guest, number).0,
                    peer: self.vms[service].peer_number(guest),
                    shares_core: vm.core == self.system.vms[service].core,
                    is_device: true,
                };
                self.vms[guest].config.virtio[number].peer = self.vms[guest].peer_number(service);
                self.vms[service].config.served.push(link);
                self.vms[service].served.push((guest, number));
            }
        }
        Ok(())
    }
}

impl PlannedVm {
    pub(crate) fn peer_number(&mut self, vm: usize) -> usize {
        self.peers.iter().position(|&peer| peer == vm).unwrap_or_else(|| {
            self.peers.push(vm);
            self.peers.len() - 1
        })
    }
}
