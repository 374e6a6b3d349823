//! seL4 starts with a table of capabilities of a fixed size, and a system that overflows it stops
//! without a word. Each page takes one, and so does each mapping of it.

use vm_config::PAGE;

use super::{Description, Region};
use crate::layout::placement::LARGE_PAGE;
use crate::{Error, Layout};

/// `CONFIG_ROOT_CNODE_SIZE_BITS`, in every kernel of the SDK.
const MOST: u64 = 1 << 17;
/// At most: its program, its stack, its page tables and its other objects.
const PER_PD: u64 = 500;

fn pages(region: &Region) -> u64 {
    region.size / if region.size.is_multiple_of(LARGE_PAGE) { LARGE_PAGE } else { PAGE }
}

/// Without a margin, it counts only those that the system is certain to need.
pub fn check_capabilities(
    layout: &Layout,
    description: &Description,
    with_margin: bool,
) -> Result<(), Error> {
    let Description { regions, pds, .. } = description;
    let maps = pds.iter().flat_map(|pd| pd.maps.iter().chain(pd.vm.iter().flat_map(|vm| &vm.maps)));
    let mut needed: u64 =
        regions.iter().chain(maps.map(|map| &regions[map.region])).map(pages).sum();
    let components = layout.system.components.iter();
    needed += components.map(|it| 2 * (it.loaded_bytes + it.stack_bytes) / PAGE).sum::<u64>();
    if with_margin {
        // The boot image is in small pages, and may not shrink when it is compressed.
        let files = regions.iter().filter(|region| region.file.is_some()).map(|it| it.size);
        let programs = layout.system.components.iter().map(|it| it.program.len() as u64);
        needed += files.chain(programs).sum::<u64>() / PAGE + PER_PD * pds.len() as u64;
    }
    if needed <= MOST {
        return Ok(());
    }
    let message = format!(
        "its pages and their mappings take {needed} of seL4's capabilities, and there are {MOST}; \
         make each large region and `data` file a multiple of 2 MiB, which takes far fewer, or make \
         the components' variables and stacks smaller"
    );
    Err(layout.system.source.error(None, message))
}
