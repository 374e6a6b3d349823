//! Who talks to whom: guests and their service VMs, managers, and the users of regions.

use service_manifest::ManagedGuest;
use vm_config::GuestAddress;
use vm_config::{GuestRange, MAX_PEERS, MAX_SERVED, Management, Served, SharedRegion};

use super::{Layout, PlacedVm};
use crate::Error;
use crate::system::Member;

/// Where a VM sees shared regions: above any board's RAM and devices.
const REGIONS_BASE: u64 = 0x8_0000_0000;
const REGION_STRIDE: u64 = 256 << 20;

impl Layout {
    /// After the devices' links, whose numbers these follow.
    pub(super) fn link_managers(&mut self) {
        for (guest, vm) in self.system.vms.iter().enumerate() {
            let (Some(service), Some(desk)) = (self.system.manager(guest), self.vms[guest].desk)
            else {
                continue;
            };
            let (peer, store) = (self.vms[guest].peer_number(service), self.vms[guest].store);
            let store_bytes = store.map_or(0, |store| store.size);
            self.vms[guest].config.management =
                Some(Management { peer, store_bytes, key: vm.lifecycle.key });
            let link = Served {
                label: ManagedGuest::link(vm.name.get_ref()),
                window: desk.seen_in_place(),
                peer: self.vms[service].peer_number(guest),
                shares_core: false,
                is_device: false,
            };
            self.vms[service].config.served.push(link);
            self.vms[service].managed.push(guest);
        }
    }

    /// A doorbell is a peer of its own, after those that are VMs.
    pub(super) fn link_regions(&mut self) -> Result<(), Error> {
        for (index, (region, physical)) in self.system.regions.iter().zip(&self.regions).enumerate()
        {
            for user in region.users {
                let Member::Vm(vm) = user else { continue };
                let placed = &mut self.vms[vm];
                let peer = placed.peers.len() + placed.config.regions.len();
                if peer == MAX_PEERS {
                    let message =
                        format!("a VM has at most {MAX_PEERS} regions and VMs to talk to");
                    return Err(self.system.source.at(&region.name, message));
                }
                let range = GuestRange {
                    base: GuestAddress(REGIONS_BASE + index as u64 * REGION_STRIDE),
                    size: physical.size,
                };
                placed.config.regions.push(SharedRegion {
                    name: region.name.to_string(),
                    range,
                    peer,
                });
            }
        }
        Ok(())
    }

    pub(super) fn link_devices(&mut self) -> Result<(), Error> {
        for (guest, vm) in self.system.vms.iter().enumerate() {
            for (number, device) in vm.devices.iter().enumerate() {
                let service = device.service;
                let refuse = |problem: &str| {
                    let message = format!("{} {problem}", self.system.vms[service].name);
                    Err(self.system.source.at(&device.type_name, message))
                };
                let has_disk = self.hardware(service).any(|device| device.disk.is_some());
                if device.storage.is_some() && !has_disk {
                    return refuse("has no disk to keep this on; pass \"storage\" through to it");
                }
                if self.vms[service].served.len() == MAX_SERVED {
                    return refuse(&format!("cannot serve more than {MAX_SERVED} devices"));
                }
                let link = Served {
                    label: device.label.clone(),
                    window: self.window(guest, number).seen_in_place(),
                    peer: self.vms[service].peer_number(guest),
                    shares_core: vm.cores.take_turns_with(&self.system.vms[service].cores),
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

impl PlacedVm {
    fn peer_number(&mut self, vm: usize) -> usize {
        self.peers.iter().position(|&peer| peer == vm).unwrap_or_else(|| {
            self.peers.push(vm);
            self.peers.len() - 1
        })
    }
}
