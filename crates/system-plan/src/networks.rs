//! The interfaces of built-in VMs, and the bridges of service VMs.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use service_manifest::{NetBackend, Step};

use crate::software::argv;
use crate::system::{Address, DeviceKind, Nic, Profile, extended_kernel};
use crate::{Error, Plan, Software};

pub(crate) const DHCP_SCRIPT: &str = "/etc/trestle/dhcp-event";

/// With no `network`, the one that a service VM has by default.
pub(crate) fn bridge_name(network: Option<usize>) -> String {
    format!("br{}", network.map_or(0, |index| index + 1))
}

/// A service VM's address on a network where it is the DHCP server.
fn server_address(service: usize, network: Option<usize>) -> Ipv4Addr {
    let subnet = network.map_or(100 + service, |index| 150 + index);
    Ipv4Addr::new(192, 168, subnet.try_into().expect("VMs and networks are few"), 1)
}

pub(crate) fn lease_file(interface: &str) -> String {
    format!("/run/lease-{interface}")
}

/// What a service VM's DHCP server hands out: the server's /24, without the fixed addresses.
struct Pool {
    server: Ipv4Addr,
    fixed: BTreeSet<Ipv4Addr>,
}

impl Software {
    /// Brings an interface up with this address.
    pub fn configure(&mut self, interface: &str, address: Address) {
        self.init.setup.push(Step::BringUp(interface.into()));
        match address {
            Address::None => {}
            Address::Static(host, prefix) => {
                self.init.setup.push(Step::AddAddress { interface: interface.into(), host, prefix })
            }
            Address::Dhcp => {
                let retries = ["-T", "1", "-t", "5", "-A", "5"];
                let client = argv(["udhcpc", "-f", "-i", interface, "-s", DHCP_SCRIPT]);
                self.init.daemons.push([client, argv(retries)].concat());
                self.init.awaited.push(lease_file(interface));
            }
        }
    }

    /// The VM hands out addresses from `pool`, if it has to.
    fn add_network(&mut self, bridge: &str, port: Option<String>, address: Address, pool: &Pool) {
        self.init.setup.push(Step::AddBridge(bridge.into()));
        let has_port = port.is_some();
        self.init.setup.extend(port.map(|port| Step::Join { port, bridge: bridge.into() }));
        match address {
            Address::Dhcp if !has_port => self.serve_addresses(bridge, pool),
            // Linux would still answer there: on IPv6, and for its other interfaces' addresses.
            Address::None => {
                self.set(&format!("/proc/sys/net/ipv4/conf/{bridge}/rp_filter"), "1");
                if self.profile == Profile::Standard {
                    self.set(&format!("/proc/sys/net/ipv6/conf/{bridge}/disable_ipv6"), "1");
                }
            }
            address => self.configure(bridge, address),
        }
    }

    /// Without an uplink nobody else would, so the service VM hands out addresses.
    fn serve_addresses(&mut self, bridge: &str, pool: &Pool) {
        let [a, b, c, _] = pool.server.octets();
        let leased = Ipv4Addr::new(a, b, c, 10)..=Ipv4Addr::new(a, b, c, 250);
        let mut text = format!("interface {bridge}\nlease_file /run/leases-{bridge}\n");
        text += &format!("start {}\nend {}\n", leased.start(), leased.end());
        text += "option subnet 255.255.255.0\n";
        // udhcpd has no other way to leave an address out. No NIC has this MAC address.
        let reserved = pool.fixed.range(leased);
        text.extend(reserved.map(|address| format!("static_lease 00:00:00:00:00:00 {address}\n")));
        let config = format!("/etc/trestle/udhcpd-{bridge}.conf");
        self.write(&config, text);
        self.configure(bridge, Address::Static(pool.server, 24));
        // Nothing else is on this network, so there is no need to wait for ARP replies.
        self.init.daemons.push(argv(["udhcpd", "-f", "-a", "1", &config]));
    }
}

impl Plan {
    pub(crate) fn check_networks(&self) -> Result<(), Error> {
        for network in &self.system.networks {
            let Some(port) = &network.port else { continue };
            let is_owned = self.vms[network.service].hardware.contains(port.get_ref());
            // A port that the emulator lacks leaves the network isolated.
            let is_nic = |device: &crate::board::Device| {
                device.interface.is_some() || device.pages.is_empty()
            };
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
                let DeviceKind::Net(nic) = &device.kind else { continue };
                let is_held_to_it = !nic.allows_any_ip && nic.backend != NetBackend::Passt;
                let Some(address) = nic.address.fixed().filter(|_| is_held_to_it) else { continue };
                let (service, network) = (device.service, nic.network);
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
        let of_guests = devices.filter_map(|device| match &device.kind {
            DeviceKind::Net(nic) => Some(nic.address),
            _ => None,
        });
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
            let DeviceKind::Net(nic) = &self.system.vms[guest].devices[number].kind else {
                return None;
            };
            (nic.network == network && nic.backend != NetBackend::Passt).then_some((guest, nic))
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

    pub(crate) fn add_guest_interfaces(&self, guest: usize, software: &mut Software) {
        let virtual_nics =
            self.system.vms[guest].devices.iter().filter_map(|device| match &device.kind {
                DeviceKind::Net(nic) => Some(nic.address),
                _ => None,
            });
        let real_nics = self.hardware(guest).filter(|device| device.interface.is_some());
        for (number, address) in virtual_nics.chain(real_nics.map(|_| Address::Dhcp)).enumerate() {
            software.configure(&format!("eth{number}"), address);
        }
    }

    /// A service VM has its default network only if it has no named one.
    pub(crate) fn add_networks(&self, service: usize, software: &mut Software) {
        let pool = |network| Pool {
            server: server_address(service, network),
            fixed: self.fixed_addresses(),
        };
        let mut named = self
            .system
            .networks
            .iter()
            .enumerate()
            .filter(|(_, it)| it.service == service)
            .peekable();
        if named.peek().is_none() {
            let (uplink, address) =
                (self.uplink(service).map(String::from), self.uplink_address(service));
            software.add_network(&bridge_name(None), uplink, address, &pool(None));
        }
        for (index, network) in named {
            let port = network
                .port
                .as_ref()
                .and_then(|port| self.board.devices[port.get_ref()].interface.clone());
            let port = port.map(|port| match network.vlan {
                None => port,
                Some(id) => {
                    let name = format!("{port}.{id}");
                    software.kernel_config.extend(extended_kernel());
                    software.init.setup.push(Step::AddVlan { name: name.clone(), port, id });
                    name
                }
            });
            software.add_network(
                &bridge_name(Some(index)),
                port,
                *network.address.get_ref(),
                &pool(Some(index)),
            );
        }
    }

    /// The file that appears when a service VM has its address from the uplink.
    pub(crate) fn uplink_lease(&self, service: usize) -> Option<String> {
        let mut software = Software::default();
        self.add_networks(service, &mut software);
        software.init.awaited.pop()
    }
}
