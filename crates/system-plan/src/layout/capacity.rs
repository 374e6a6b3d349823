//! Whether kernels and initrds of given sizes fit the VMs and the board.
//!
//! A build refuses only what cannot boot. The `check_room` functions leave a margin as well, so
//! that what they accept does boot.

use std::collections::BTreeSet;

use vm_config::{BootLayout, device_tree};

use super::placement::LARGE_PAGE;
use super::{KERNEL_RESERVE, Layout};
use crate::{Error, Size};

/// seL4 itself, and the PDs that every system has.
const FIXED_BYTES: u64 = 12 << 20;
/// A VMM and its supervisor, with their stacks, buffers and page tables.
const BYTES_PER_VM: u64 = 3 << 19;
const BYTES_PER_COMPONENT: u64 = 256 << 10;
/// Linux copies the built-in initramfs to a tmpfs, which may fill half of the free memory.
const INITRAMFS_COPIES: u64 = 3;
/// Linux keeps a large page of records for each such section in which it sees any memory.
const SECTION: u64 = 128 << 20;
/// Besides those records, before it unpacks its initramfs.
const LINUX_BOOT_BYTES: u64 = 4 << 20;
/// For Linux's own tables, init and a shell.
const LINUX_WORKING_BYTES: u64 = 16 << 20;

impl Layout {
    /// Checks that a VM can boot from these.
    pub fn check_images(&self, index: usize, kernel: &[u8], initrd_len: u64) -> Result<(), Error> {
        let (vm, config) = (&self.system.vms[index], &self.vms[index].config);
        let copies = if vm.own.is_some() { 1 } else { INITRAMFS_COPIES };
        let refuse = |problem| self.system.source.at(&vm.memory, problem);
        let boot_layout =
            BootLayout::new(config.ram, kernel, kernel.len() as u64, copies * initrd_len);
        let boot_layout = boot_layout.map_err(|error| refuse(error.to_string()))?;
        device_tree(config, &boot_layout, Default::default())
            .map(drop)
            .map_err(|error| refuse(error.to_string()))
    }

    /// For a built-in VM, whose kernel takes `kernel_bytes` once it is loaded.
    pub fn check_room_in_vm(
        &self,
        index: usize,
        kernel_bytes: u64,
        initramfs_bytes: u64,
    ) -> Result<(), Error> {
        let (vm, placed) = (&self.system.vms[index], &self.vms[index]);
        let config = &placed.config;
        let windows = config.virtio.iter().filter_map(|device| device.own_window);
        let seen = windows.chain(config.served.iter().map(|link| link.window)).chain([config.ram]);
        let sections = seen.flat_map(|it| it.base.0 / SECTION..it.end().0.div_ceil(SECTION));
        let records = sections.collect::<BTreeSet<_>>().len() as u64 * LARGE_PAGE;
        let to_unpack = INITRAMFS_COPIES * initramfs_bytes + LINUX_BOOT_BYTES;
        let to_run = initramfs_bytes + LINUX_WORKING_BYTES;
        let needed = kernel_bytes + records + to_unpack.max(to_run);
        if needed <= placed.ram.size {
            return Ok(());
        }
        let message = format!(
            "{} needs {} of `memory` to boot, as its programs, `packages` and `files` come to {}",
            vm.name,
            Size(needed.next_multiple_of(LARGE_PAGE)),
            Size(initramfs_bytes.next_multiple_of(1 << 20)),
        );
        Err(self.system.source.at(&vm.memory, message))
    }

    /// The same system laid out anew, for this many bytes of kernels and initrds.
    pub fn check_room_on_board(&self, image_bytes: u64) -> Result<Self, Error> {
        let (system, board) = (self.system.clone(), self.board.clone());
        Self::with_images(system, board, self.hypervisor, image_bytes, self.safe_reserve())
    }

    /// For seL4, the PDs and their page tables, however many there are.
    pub(super) fn safe_reserve(&self) -> u64 {
        let components = self.system.components.iter();
        let components =
            components.map(|it| BYTES_PER_COMPONENT + it.loaded_bytes + it.stack_bytes);
        let bytes = FIXED_BYTES + BYTES_PER_VM * self.vms.len() as u64 + components.sum::<u64>();
        bytes.next_multiple_of(LARGE_PAGE).max(KERNEL_RESERVE)
    }
}
