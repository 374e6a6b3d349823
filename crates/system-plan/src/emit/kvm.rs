//! The same system on Linux/KVM: the service VM is the host, and each guest's VMM a process in it.

use std::collections::BTreeMap;

use service_manifest::KvmGuest;

use super::{bridge, root, vmm};
use crate::{Access, Layout, Program, Software};

const FOLDER: &str = "/var/lib/trestle";

/// The emulated board's `virtio-serial` device is its third, and its ports count from 1.
pub fn serial_port(number: usize) -> String {
    format!("/dev/vport2p{number}")
}

/// The serial port of one of a VM's three streams.
pub fn port_number(vm: usize, stream: usize) -> usize {
    1 + 3 * vm + stream
}

/// The service VM's software, given each guest's kernel and initrd.
pub fn host(layout: &Layout, guests: impl IntoIterator<Item = [Vec<u8>; 2]>) -> Software {
    let mut host = root::common_software(layout, 0, Access::Open);
    let devices = bridge::manifest(layout, 0);
    host.add_service(layout, 0, &devices);
    host.use_virtio_serial(port_number(layout.vms.len(), 0));
    host.programs.insert(Program::KvmVmm);
    // Guests' memory is shared memory, and each fault on it is slow.
    host.set("/sys/kernel/mm/transparent_hugepage/shmem_enabled", "always");
    let mut stored = BTreeMap::new();
    for (index, [kernel, initrd]) in (1..).zip(guests) {
        let path = |kind: &str| format!("{FOLDER}/{}.{kind}", layout.name(index));
        // Guests with the same kernel or initrd share one file, as all of them are in the host's RAM.
        let mut store = |kind, bytes| stored.entry(bytes).or_insert_with(|| path(kind)).clone();
        let served = devices.iter().zip(&layout.vms[0].served).filter(|(_, link)| link.0 == index);
        let guest = KvmGuest {
            vm: vmm::config(layout, index, Access::Open),
            kernel: store("kernel", kernel),
            initrd: store("initrd", initrd),
            devices: served.map(|(device, _)| device.clone()).collect(),
            ports: [0, 1, 2].map(|stream| serial_port(port_number(index, stream))),
        };
        host.write(&path("json"), serde_json::to_vec(&guest).expect("manifests are plain data"));
        host.init.daemons.push(vec![Program::KvmVmm.path().into(), path("json")]);
    }
    stored.into_iter().for_each(|(bytes, path)| host.write(&path, bytes));
    host
}

impl Software {
    /// For a Linux that runs on the emulated board itself, with ports up to `end`.
    pub fn use_virtio_serial(&mut self, end: usize) {
        self.init.agent = Some(serial_port(port_number(0, 1)));
        self.init.devices = (1..end).map(serial_port).collect();
    }
}
