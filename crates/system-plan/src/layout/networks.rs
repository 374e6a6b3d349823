//! Which VMs are on which network, and under which addresses.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use super::Layout;
use crate::Error;
use crate::board::Hardware;
use crate::system::{Address, DEFAULT_MTU, Nic, Profile};

/// The hosts that QEMU's user-mode network has of its own.
const QEMU_HOSTS: [(Ipv4Addr, &str); 2] =
    [(Ipv4Addr::new(10, 0, 2, 2), "gateway"), (Ipv4Addr::new(10, 0, 2, 3), "DNS server")];

/// With no `network`, the one that a service VM has by default.
pub(crate) fn bridge_name(network: Option<usize>) -> String {
    format!("br{}", network.map_or(0, |index| index + 1))
}

/// A service VM's address on a network where it is the DHCP server.
pub(crate) fn server_address(service: usize, network: Option<usize>) -> Ipv4Addr {
    let subnet = network.map_or(100 + service, |index| 150 + index);
    Ipv4Addr::new(192, 168, subnet.try_into().expect("VMs and networks are few"), 1)
}

pub(crate) fn lease_file(interface: &str) -> String {
    format!("/run/lease-{interface}")
}

impl Layout {
    pub(crate) fn check_networks(&self) -> Result<(), Error> {
        for network in &self.system.networks {
            let Some(port) = &network.port else { continue };
            let is_owned = self.vms[network.service].hardware.contains(port.get_ref());
            // A port that the emulator lacks leaves the network isolated.
            let is_nic = |device: &Hardware| device.interface.is_some() || device.pages.is_empty();
            if !is_owned || !is_nic(&self.board.devices[port.get_ref()]) {
                let message = format!(
                    "`{port}` is not a NIC in the `passthrough` of {}",
                    self.name(network.service)
                );
                return Err(self.system.source.at(port, message));
            }
        }
        self.check_fixed_addresses()
    }

    /// A guest may use its NIC's `address`, so two VMs with the same one could draw each other's traffic.
    fn check_fixed_addresses(&self) -> Result<(), Error> {
        for (guest, vm) in self.system.vms.iter().enumerate() {
            for device in &vm.devices {
                let Some(nic) = &device.nic else { continue };
                let is_held_to_it = !nic.allows_any_ip && nic.is_on_network;
                let Some(address) = nic.address.fixed().filter(|_| is_held_to_it) else { continue };
                let (service, network) = (device.service, nic.network);
                if let Some(host) = self.qemu_host_at(address, service, network) {
                    let message =
                        format!("QEMU's {host} has the address {address}; give this NIC another");
                    return Err(self.system.source.at(&device.type_name, message));
                }
                let nics = self.nics_on(service, network).map(|(vm, nic)| (vm, nic.address));
                let mut holders = nics.chain([(service, self.service_address(service, network))]);
                if let Some((other, _)) =
                    holders.find(|(vm, held)| *vm != guest && held.fixed() == Some(address))
                {
                    let message = format!(
                        "{} has the address {address} too; give this NIC its own, or `any_ip = true` \
                         if the two are meant to share it",
                        self.name(other)
                    );
                    return Err(self.system.source.at(&device.type_name, message));
                }
            }
        }
        Ok(())
    }

    fn qemu_host_at(
        &self,
        address: Ipv4Addr,
        service: usize,
        network: Option<usize>,
    ) -> Option<&str> {
        let is_uplink = network.map_or(self.uplink(service).is_some(), |index| {
            self.system.networks[index].is_untagged_uplink()
        });
        let (_, host) = QEMU_HOSTS.into_iter().find(|&(taken, _)| taken == address)?;
        (is_uplink && self.board.name == "qemu-virt").then_some(host)
    }

    /// A service VM's own address on one of its networks.
    pub(crate) fn service_address(&self, service: usize, network: Option<usize>) -> Address {
        let (address, has_port) = match network.map(|index| &self.system.networks[index]) {
            Some(named) => (*named.address.get_ref(), named.port.is_some()),
            None => (self.uplink_address(service), self.uplink(service).is_some()),
        };
        match address {
            Address::Dhcp if !has_port => Address::Static(server_address(service, network), 24),
            address => address,
        }
    }

    /// Every address that the system file gives to a VM, which no DHCP server should hand out.
    pub fn fixed_addresses(&self) -> BTreeSet<Ipv4Addr> {
        let devices = self.system.vms.iter().flat_map(|vm| &vm.devices);
        let of_guests = devices.filter_map(|device| Some(device.nic.as_ref()?.address));
        let of_services = (0..self.vms.len()).map(|vm| self.uplink_address(vm));
        of_guests.chain(of_services).filter_map(Address::fixed).collect()
    }

    /// The guests' NICs on one of a service VM's networks, each with its guest.
    pub(crate) fn nics_on(
        &self,
        service: usize,
        network: Option<usize>,
    ) -> impl Iterator<Item = (usize, &Nic)> {
        self.vms[service].served.iter().filter_map(move |&(guest, number)| {
            let nic = self.system.vms[guest].devices[number].nic.as_ref()?;
            (nic.network == network && nic.is_on_network).then_some((guest, nic))
        })
    }

    pub(crate) fn uplink(&self, service: usize) -> Option<&str> {
        self.hardware(service).find_map(|device| device.interface.as_deref())
    }

    /// A VM's own address on the network that its real NIC is on.
    pub fn uplink_address(&self, index: usize) -> Address {
        let (vm, mut named) = (
            &self.system.vms[index],
            self.system.networks.iter().filter(|it| it.service == index).peekable(),
        );
        let has_dhcp = named.peek().is_none() && vm.contents.profile == Profile::Standard;
        let address =
            named.find(|it| it.is_untagged_uplink()).map(|it| &it.address).or(vm.address.as_ref());
        address.map_or(if has_dhcp { Address::Dhcp } else { Address::None }, |address| {
            *address.get_ref()
        })
    }

    pub(crate) fn mtu(&self, network: Option<usize>) -> u16 {
        network.map_or(DEFAULT_MTU, |index| self.system.networks[index].mtu)
    }

    /// The bridge on which a service VM is a DHCP client, or the last of several.
    pub(crate) fn leasing_bridge(&self, service: usize) -> Option<String> {
        let mut networks = self.networks_of(service).into_iter();
        let leases = |&network: &_| self.service_address(service, network) == Address::Dhcp;
        networks.rfind(leases).map(bridge_name)
    }

    /// A service VM has its default network only if it has no named one.
    pub(crate) fn networks_of(&self, service: usize) -> Vec<Option<usize>> {
        let named = self.system.networks.iter().enumerate().filter(|(_, it)| it.service == service);
        let named: Vec<_> = named.map(|(index, _)| Some(index)).collect();
        if named.is_empty() { vec![None] } else { named }
    }
}
