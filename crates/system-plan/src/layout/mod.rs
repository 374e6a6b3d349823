//! A system fitted to a board: who owns which device, and where everything is.

mod capacity;
mod hardware;
mod hypervisor;
mod links;
mod memory;
pub(crate) mod networks;
pub(crate) mod placement;

use std::collections::BTreeSet;

pub use hypervisor::Hypervisor;
use placement::LARGE_PAGE;
use vm_config::PhysicalAddress;
use vm_config::{PhysicalRange, VmConfig};

use crate::board::{self, Board, Interrupt, KernelMemory};
use crate::system::{Device, System};
use crate::{Error, Size};

/// For seL4, the PDs and their page tables.
const KERNEL_RESERVE: u64 = 32 << 20;
/// More than seL4 and the PDs take of a boot image.
const PD_PROGRAMS: u64 = 6 << 20;
/// What a kernel and initrds without added packages come to, until the build knows.
const TYPICAL_IMAGES: u64 = 32 << 20;

#[derive(Clone, Debug)]
pub struct Layout {
    pub board: Board,
    pub hypervisor: Hypervisor,
    pub system: System,
    /// In the order of [`System::vms`].
    pub vms: Vec<PlacedVm>,
    /// Where each of [`System::regions`] is.
    pub regions: Vec<PhysicalRange>,
}

#[derive(Clone, Debug, Default)]
pub struct PlacedVm {
    /// The build adds the command line and says whether there is an agent.
    pub config: VmConfig,
    /// Physical addresses.
    pub ram: PhysicalRange,
    pub windows: Vec<PhysicalRange>,
    /// For a managed guest: what it shares with its manager, and where loaded images are kept.
    pub desk: Option<PhysicalRange>,
    pub store: Option<PhysicalRange>,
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

impl Layout {
    pub fn new(system: System, board: Board, hypervisor: Hypervisor) -> Result<Self, Error> {
        let own = system.vms.iter().filter_map(|vm| vm.own.as_ref());
        let own: BTreeSet<&Vec<u8>> = own.flat_map(|own| [&own.kernel, &own.initrd]).collect();
        let image_bytes = TYPICAL_IMAGES + own.iter().map(|it| it.len() as u64).sum::<u64>();
        Self::with_images(system, board, hypervisor, image_bytes, KERNEL_RESERVE)
    }

    /// The same system laid out anew, for this many bytes of kernels and initrds and for this seL4.
    pub fn for_build(&self, image_bytes: u64, memory: &KernelMemory) -> Result<Self, Error> {
        let board = self.board.under(memory).map_err(|why| self.system.source.error(None, why))?;
        let fit = |reserve| {
            Self::with_images(
                self.system.clone(),
                board.clone(),
                self.hypervisor,
                image_bytes,
                reserve,
            )
        };
        // The first has a margin. Without that, Microkit says whether the system fits.
        fit(self.safe_reserve()).or_else(|_| fit(KERNEL_RESERVE))
    }

    fn with_images(
        system: System,
        board: Board,
        hypervisor: Hypervisor,
        image_bytes: u64,
        reserve: u64,
    ) -> Result<Self, Error> {
        hypervisor.check(&system, &board)?;
        let components = system.components.iter();
        let programs =
            components.flat_map(|it| it.data.iter().map(|(_, bytes)| bytes).chain([&it.program]));
        let image_bytes = (image_bytes + programs.map(|bytes| bytes.len() as u64).sum::<u64>())
            .next_multiple_of(LARGE_PAGE);
        let room = board.load_address.saturating_sub((board.ram[0].base + KERNEL_RESERVE / 2).0);
        let in_slot = system.update.as_ref().map(|_| slots::MOST_IMAGE_BYTES - PD_PROGRAMS);
        let room = room.min(in_slot.unwrap_or(room));
        if image_bytes > room {
            let (needed, room) = (Size(image_bytes), Size(room / LARGE_PAGE * LARGE_PAGE));
            let message = format!(
                "the kernels, initrds and packages come to {needed}, and {} can load {room}; \
                 keep large software on a disk",
                board.name
            );
            return Err(system.source.error(None, message));
        }
        let mut layout = Self {
            vms: vec![PlacedVm::default(); system.vms.len()],
            regions: Vec::new(),
            board,
            hypervisor,
            system,
        };
        layout.assign_hardware()?;
        // An image is in memory twice: in the initial task, and in the region filled from it.
        layout.place_memory(reserve + 2 * image_bytes)?;
        layout.link_devices()?;
        layout.link_managers();
        layout.link_regions()?;
        layout.check_networks()?;
        Ok(layout)
    }

    pub fn name(&self, vm: usize) -> &str {
        self.system.vms[vm].name.get_ref()
    }

    /// The system's `[update]`, and what the board has for that.
    pub fn updating(&self) -> Option<(&crate::system::Update, &board::Updating)> {
        self.system.update.as_ref().zip(self.board.update.as_ref())
    }

    /// The VM that the terminal is attached to at first.
    pub fn first_guest(&self) -> usize {
        self.system.vms.iter().position(|vm| !vm.is_service).unwrap_or(0)
    }

    pub fn is_smp(&self) -> bool {
        self.system.claims().any(|claim| claim.core != 0)
    }

    /// The devices that a service VM serves, in the order of its links.
    pub fn served_devices(&self, service: usize) -> impl Iterator<Item = &Device> {
        let served = self.vms[service].served.iter();
        served.map(|&(guest, number)| &self.system.vms[guest].devices[number])
    }

    pub(crate) fn hardware(&self, vm: usize) -> impl Iterator<Item = &board::Hardware> {
        self.vms[vm].hardware.iter().map(|name| &self.board.devices[name])
    }

    /// The end of the memory that all of a VM's DMA devices reach, if it has any.
    pub fn dma_limit(&self, vm: usize) -> Option<PhysicalAddress> {
        self.hardware(vm).filter_map(|device| device.dma_limit).min()
    }

    /// What a device's backend can reach.
    pub fn window(&self, guest: usize, device: usize) -> PhysicalRange {
        let placed = &self.vms[guest];
        placed.windows.get(device).copied().unwrap_or(placed.ram)
    }
}
