//! The same system on Linux/KVM: the service VM is the host, and each guest's VMM a process in it.

use service_manifest::KvmGuest;

use vm_config::Restart;

use crate::system::Profile;
use crate::{Access, Error, Plan, Program, Software};

const FOLDER: &str = "/var/lib/trestle";

/// The emulated board's `virtio-serial` device is its third, and its ports count from 1.
pub fn serial_port(number: usize) -> String {
    format!("/dev/vport2p{number}")
}

/// The serial port of one of a VM's three streams.
pub fn port_number(vm: usize, stream: usize) -> usize {
    1 + 3 * vm + stream
}

impl Plan {
    /// Refuses, by name, what only seL4 can do.
    pub fn check_for_kvm(&self) -> Result<(), Error> {
        let source = &self.system.source;
        let only = |what: &str| format!("{what} needs seL4; it cannot run on KVM");
        if self.board.name != "qemu-virt" {
            return Err(source.error(None, only(&format!("the board {}", self.board.name))));
        }
        for (index, vm) in self.system.vms.iter().enumerate() {
            if vm.is_service != (index == 0) {
                let what = if index == 0 {
                    "a system without a service VM"
                } else {
                    "a second service VM"
                };
                return Err(source.at(&vm.name, only(what)));
            } else if let Some(device) = vm.passthrough.first().filter(|_| !vm.is_service) {
                return Err(source.at(device, only("`passthrough` to a guest")));
            } else if *vm.core.get_ref() != 0 {
                return Err(source.at(&vm.core, only("pinning a VM with `cores`")));
            }
            let sel4_only = [
                ("`manages`", !vm.lifecycle.manages.is_empty()),
                ("U-Boot as a guest", vm.own.as_ref().is_some_and(|own| own.is_u_boot)),
                ("`regions`", !vm.regions.is_empty()),
                ("`profile`", vm.contents.profile != Profile::Standard),
                ("`priority` or `budget`", !vm.schedule.is_default()),
                ("`restart`", vm.lifecycle.restart != Restart::default()),
            ];
            if let Some((key, _)) = sel4_only.iter().find(|(_, is_set)| *is_set) {
                return Err(source.at(&vm.name, only(key)));
            }
        }
        if let Some(component) = self.system.components.first() {
            return Err(source.at(&component.name, only("a native component")));
        }
        Ok(())
    }

    /// Without what a VMM on KVM cannot do: it is not told when its guest is idle or hangs.
    pub fn for_kvm(&self) -> Self {
        let mut plan = self.clone();
        for config in plan.vms.iter_mut().map(|vm| &mut vm.config) {
            config.watchdog_seconds = None;
            config.virtio.iter_mut().for_each(|virtio| virtio.is_polled = false);
        }
        plan
    }

    /// The service VM's software, given each guest's kernel and initrd.
    pub fn kvm_host(&self, guests: impl IntoIterator<Item = [Vec<u8>; 2]>) -> Software {
        let mut host = self.common_software(0, Access::Open);
        self.add_service(0, &mut host);
        host.use_virtio_serial(port_number(self.vms.len(), 0));
        host.programs.insert(Program::KvmVmm);
        // Guests' memory is shared memory, and each fault on it is slow.
        host.set("/sys/kernel/mm/transparent_hugepage/shmem_enabled", "always");
        let devices = self.served_devices(0);
        for (index, [kernel, initrd]) in (1..).zip(guests) {
            let path = |kind: &str| format!("{FOLDER}/{}.{kind}", self.name(index));
            let served =
                devices.iter().zip(&self.vms[0].served).filter(|(_, link)| link.0 == index);
            let guest = KvmGuest {
                vm: self.vm_config(index, Access::Open),
                kernel: path("kernel"),
                initrd: path("initrd"),
                devices: served.map(|(device, _)| device.clone()).collect(),
                ports: [0, 1, 2].map(|stream| serial_port(port_number(index, stream))),
            };
            host.write(&guest.kernel, kernel);
            host.write(&guest.initrd, initrd);
            host.write(
                &path("json"),
                serde_json::to_vec(&guest).expect("manifests are plain data"),
            );
            host.init.daemons.push(vec![Program::KvmVmm.path().into(), path("json")]);
        }
        host
    }
}

impl Software {
    /// For a Linux that runs on the emulated board itself, with ports up to `end`.
    pub fn use_virtio_serial(&mut self, end: usize) {
        self.init.agent = Some(serial_port(port_number(0, 1)));
        self.init.devices = (1..end).map(serial_port).collect();
    }
}
