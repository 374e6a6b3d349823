//! The interfaces of built-in VMs, and the bridges of service VMs.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use service_manifest::Step;

use super::{Software, argv};
use crate::Layout;
use crate::layout::networks::{bridge_name, lease_file, server_address};
use crate::system::{Address, Profile, Routing};

pub(super) const DHCP_SCRIPT: &str = "/etc/trestle/dhcp-event";

/// What a service VM's DHCP server hands out: the server's /24, without the fixed addresses.
struct Leases {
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

    pub(super) fn add_guest_interfaces(&mut self, layout: &Layout, guest: usize) {
        let devices = layout.system.vms[guest].devices.iter();
        let virtual_nics = devices.filter_map(|device| Some(device.nic.as_ref()?.address));
        let real_nics = layout.hardware(guest).filter(|device| device.interface.is_some());
        for (number, address) in virtual_nics.chain(real_nics.map(|_| Address::Dhcp)).enumerate() {
            self.configure(&format!("eth{number}"), address);
        }
        let nics = layout.system.vms[guest].devices.iter().filter_map(|it| it.nic.as_ref());
        self.add_routing(nics.map(|nic| &nic.routing));
    }

    /// The empty files keep the DHCP client from replacing these.
    pub(super) fn add_routing<'a>(&mut self, all: impl IntoIterator<Item = &'a Routing>) {
        let mut servers = String::new();
        for Routing { gateway, dns } in all {
            if let Some(gateway) = gateway {
                self.init.setup.push(Step::AddDefaultRoute(*gateway));
                self.write("/etc/trestle/has-gateway", "");
            }
            servers.extend(dns.iter().map(|server| format!("nameserver {server}\n")));
        }
        if !servers.is_empty() {
            self.set("/etc/resolv.conf", &servers);
            self.write("/etc/trestle/has-dns", "");
        }
    }

    pub(super) fn add_network(&mut self, layout: &Layout, service: usize, network: Option<usize>) {
        let (port, address) = match network.map(|index| &layout.system.networks[index]) {
            None => (layout.uplink(service).map(String::from), layout.uplink_address(service)),
            Some(named) => {
                let hardware =
                    named.port.as_ref().map(|port| &layout.board.devices[port.get_ref()]);
                let interface = hardware.and_then(|hardware| hardware.interface.clone());
                (interface.map(|it| self.add_vlan(it, named.vlan)), *named.address.get_ref())
            }
        };
        let (bridge, has_port) = (&bridge_name(network), port.is_some());
        self.init.setup.push(Step::AddBridge { name: bridge.clone(), mtu: layout.mtu(network) });
        self.init.setup.extend(port.map(|port| Step::Join { port, bridge: bridge.into() }));
        match address {
            Address::Dhcp if !has_port => {
                let server = server_address(service, network);
                self.serve_addresses(bridge, &Leases { server, fixed: layout.fixed_addresses() })
            }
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

    /// Returns the interface that has the VLAN's frames, which with no VLAN is the port itself.
    fn add_vlan(&mut self, port: String, vlan: Option<u16>) -> String {
        let Some(id) = vlan else { return port };
        let name = format!("{port}.{id}");
        self.add_drivers(super::VLAN_DRIVERS);
        self.init.setup.push(Step::AddVlan { name: name.clone(), port, id });
        name
    }

    /// Without an uplink nobody else would, so the service VM hands out addresses.
    fn serve_addresses(&mut self, bridge: &str, leases: &Leases) {
        let [a, b, c, _] = leases.server.octets();
        let leased = Ipv4Addr::new(a, b, c, 10)..=Ipv4Addr::new(a, b, c, 250);
        let mut text = format!("interface {bridge}\nlease_file /run/leases-{bridge}\n");
        text += &format!("start {}\nend {}\n", leased.start(), leased.end());
        text += "option subnet 255.255.255.0\n";
        // udhcpd has no other way to leave an address out. No NIC has this MAC address.
        let reserved = leases.fixed.range(leased);
        text.extend(reserved.map(|address| format!("static_lease 00:00:00:00:00:00 {address}\n")));
        let config = format!("/etc/trestle/udhcpd-{bridge}.conf");
        self.write(&config, text);
        self.configure(bridge, Address::Static(leases.server, 24));
        // Nothing else is on this network, so there is no need to wait for ARP replies.
        self.init.daemons.push(argv(["udhcpd", "-f", "-a", "1", &config]));
    }
}
