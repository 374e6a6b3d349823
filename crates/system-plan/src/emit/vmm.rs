//! All that a VM's VMM is told about it.

use vm_config::{VmConfig, with_panic_words};

use crate::system::Vm;
use crate::{Hypervisor, Layout};

const UIO_CMDLINE: &str = "uio_pdrv_genirq.of_id=generic-uio";
pub const BUILT_IN_CMDLINE: &str = "console=ttyAMA0 quiet";

/// Who may use the serial line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The user's own emulator: every built-in VM has a shell and an agent.
    Open,
    /// An image to hand on: only VMs with `shell = true` do.
    AsDeclared,
}

impl Access {
    /// Whether the VM has a shell and an agent.
    pub(super) fn opens(self, vm: &Vm) -> bool {
        vm.own.is_none() && (vm.shell || self == Self::Open)
    }
}

pub fn config(layout: &Layout, index: usize, access: Access) -> VmConfig {
    let vm = &layout.system.vms[index];
    let cmdline = match &vm.own {
        Some(_) => vm.cmdline.clone().unwrap_or(service_manifest::DEFAULT_CMDLINE.into()),
        None => {
            let uio = (!vm.regions.is_empty()).then(|| UIO_CMDLINE.to_owned());
            let added =
                layout.hardware(index).map(|device| &device.cmdline).chain([&uio, &vm.cmdline]);
            added.flatten().fold(BUILT_IN_CMDLINE.into(), |line, more| format!("{line} {more}"))
        }
    };
    // A VMM adds these words itself, but the KVM host has no VMM.
    let is_host = layout.hypervisor == Hypervisor::Kvm && vm.is_service;
    VmConfig {
        cmdline: if is_host { with_panic_words(&cmdline) } else { cmdline },
        has_agent: access.opens(vm),
        obeys_host: access == Access::Open,
        ..layout.vms[index].config.clone()
    }
}
