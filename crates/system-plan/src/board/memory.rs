//! Fitting a board's RAM to one build of seL4.

use vm_config::PhysicalAddress;
use vm_config::PhysicalRange;
use vm_config::pd::Entropy;

use super::Board;
use crate::layout::placement::LARGE_PAGE;

/// seL4 puts its first objects at the end of its last bank.
const FIRST_OBJECTS_BYTES: u64 = 16 << 20;

/// Physical addresses, as an SDK gives them.
#[derive(Clone, Debug)]
pub struct KernelMemory {
    /// All that seL4 treats as RAM, and so clears.
    pub banks: Vec<PhysicalRange>,
    pub kernel_base: PhysicalAddress,
    pub loader_base: u64,
}

impl Board {
    /// It has room for any images that would fit the boot image.
    pub fn preload_under(&self, memory: &KernelMemory) -> Option<PhysicalAddress> {
        let is_kept = |range: &PhysicalRange| !memory.banks.iter().any(|it| it.overlaps(*range));
        self.preload.filter(is_kept).map(|range| range.base)
    }

    pub(crate) fn under(&self, memory: &KernelMemory) -> Result<Self, String> {
        let firmware_tree = self.timer.entropy.and_then(|entropy| match entropy {
            Entropy::DeviceTree { address, size } => {
                Some(PhysicalRange { base: PhysicalAddress(address), size })
            }
            Entropy::FirmwareFact { .. } => None,
        });
        let facts =
            self.firmware_facts.map(|base| PhysicalRange { base: PhysicalAddress(base), size: 1 });
        let is_cleared =
            |range: &PhysicalRange| memory.banks.iter().any(|bank| bank.overlaps(*range));
        if let Some(PhysicalRange { base, .. }) =
            facts.into_iter().chain(firmware_tree).find(is_cleared)
        {
            return Err(format!(
                "this SDK's seL4 would erase what the firmware leaves at {base:#x}"
            ));
        }
        let top = memory.banks.last().map_or(0, |bank| bank.end().0);
        let usable_end = PhysicalAddress(top.saturating_sub(FIRST_OBJECTS_BYTES));
        let common = |ours: &PhysicalRange, theirs: &PhysicalRange| {
            let base = ours.base.max(theirs.base).max(memory.kernel_base);
            let base = PhysicalAddress(base.0.next_multiple_of(LARGE_PAGE));
            let end = ours.end().min(theirs.end()).min(usable_end);
            (base < end).then(|| PhysicalRange { base, size: end - base })
        };
        let ram: Vec<PhysicalRange> = (self.ram.iter())
            .flat_map(|ours| memory.banks.iter().filter_map(move |theirs| common(ours, theirs)))
            .collect();
        if ram.is_empty() {
            return Err(format!("this SDK's seL4 has none of the RAM of {}", self.name));
        }
        Ok(Self { ram, load_address: memory.loader_base, ..self.clone() })
    }
}
