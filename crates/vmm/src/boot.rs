//! Loading a guest.

use vm_config::GuestAddress;
use vm_config::{BootError, BootLayout, FromBoard, VmConfig, device_tree};

#[derive(Clone, Copy)]
pub struct Images<'a> {
    pub kernel: &'a [u8],
    pub initrd: &'a [u8],
}

/// Hands each part to `write` with its guest-physical address, which is inside the VM's RAM.
pub fn load(
    vm: &VmConfig,
    images: Images,
    board: FromBoard,
    mut write: impl FnMut(GuestAddress, &[u8]),
) -> Result<BootLayout, BootError> {
    let Images { kernel, initrd } = images;
    let layout = BootLayout::new(vm.ram, kernel, kernel.len() as u64, initrd.len() as u64)?;
    let tree =
        device_tree(vm, &layout, board).expect("the planner has built this tree once already");
    write(layout.device_tree, &tree);
    write(layout.kernel, kernel);
    write(layout.initrd.base, initrd);
    Ok(layout)
}
