//! What a system runs on, and what that cannot do.

use vm_config::Restart;

use crate::system::Profile;
use crate::{Board, Error, System};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hypervisor {
    Sel4,
    Kvm,
}

impl std::fmt::Display for Hypervisor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            Self::Sel4 => "seL4",
            Self::Kvm => "KVM",
        })
    }
}

impl Hypervisor {
    /// Refuses, by name, what only seL4 can do.
    pub(super) fn check(self, system: &System, board: &Board) -> Result<(), Error> {
        if self == Self::Sel4 {
            return Ok(());
        }
        let source = &system.source;
        let only = |what: &str| format!("{what} needs seL4; it cannot run on KVM");
        if board.name != "qemu-virt" {
            return Err(source.error(None, only(&format!("the board {}", board.name))));
        }
        if let Some(update) = &system.update {
            return Err(source.at(&update.public_key, only("[update]")));
        } else if let Some(caretaker) = &system.caretaker {
            return Err(source.at(&caretaker.vm, only("`controls_board`")));
        }
        for (index, vm) in system.vms.iter().enumerate() {
            if vm.is_service != (index == 0) {
                let what = if index == 0 {
                    "a system without a service VM"
                } else {
                    "a second service VM"
                };
                return Err(source.at(&vm.name, only(what)));
            } else if let Some(device) = vm.passthrough.first().filter(|_| !vm.is_service) {
                return Err(source.at(device, only("`passthrough` to a guest")));
            } else if vm.cores.of_vcpus().iter().any(|&core| core != 0) {
                return Err(source.at(&vm.cores.0, only("pinning a VM with `cores`")));
            }
            let sel4_only = [
                ("`manages`", !vm.lifecycle.manages.is_empty()),
                ("U-Boot as a guest", vm.own.as_ref().is_some_and(|own| own.is_u_boot)),
                ("`regions`", !vm.regions.is_empty()),
                ("`profile`", vm.contents.profile != Profile::Standard),
                ("`priority` or `budget`", !vm.schedule.is_default()),
                (
                    "a service VM's `restart`",
                    vm.is_service && vm.lifecycle.restart != Restart::default(),
                ),
                ("a service VM's `watchdog`", vm.is_service && vm.lifecycle.demands_watchdog),
            ];
            if let Some((key, _)) = sel4_only.iter().find(|(_, is_set)| *is_set) {
                return Err(source.at(&vm.name, only(key)));
            }
        }
        if let Some(component) = system.components.first() {
            return Err(source.at(&component.name, only("a native component")));
        }
        Ok(())
    }
}
