//! Named networks. Each is a Linux bridge in one service VM.

use super::{Address, Profile, System, device, file};
use crate::error::choices;
use crate::{Error, Spanned};

/// Ethernet's, and all that the boards' NICs carry.
pub const DEFAULT_MTU: u16 = 1500;
/// From the least that IPv6 allows to the most that a tap takes.
const MTUS: std::ops::RangeInclusive<u16> = 1280..=65521;

#[derive(Clone, Debug)]
pub struct Network {
    pub name: Spanned<String>,
    pub service: usize,
    /// The board's device that it is tied to.
    pub port: Option<Spanned<String>>,
    pub vlan: Option<u16>,
    pub mtu: u16,
    /// The service VM's own.
    pub address: Spanned<Address>,
}

impl Network {
    pub fn is_untagged_uplink(&self) -> bool {
        self.port.is_some() && self.vlan.is_none()
    }
}

impl System {
    pub(super) fn read_network(
        &self,
        name: Spanned<String>,
        table: file::Network,
    ) -> Result<Network, Error> {
        if let Some(vlan) = table
            .vlan
            .as_ref()
            .filter(|id| table.port.is_none() || !(1..4095).contains(id.get_ref()))
        {
            return Err(self.source.at(vlan, "`vlan` goes with `port`, and is from 1 to 4094"));
        }
        if let Some(mtu) = &table.mtu {
            if !MTUS.contains(mtu.get_ref()) {
                let message = format!("`mtu` is from {} to {}", MTUS.start(), MTUS.end());
                return Err(self.source.at(mtu, message));
            } else if table.port.is_some() && *mtu.get_ref() > DEFAULT_MTU {
                let message = format!("a `port` carries an `mtu` of at most {DEFAULT_MTU}");
                return Err(self.source.at(mtu, message));
            }
        }
        let vlan = table.vlan.map(Spanned::into_inner);
        if let Some(port) = &table.port
            && let Some(other) = self
                .networks
                .iter()
                .find(|other| (other.port.as_ref(), other.vlan) == (Some(port), vlan))
        {
            return Err(self
                .source
                .at(port, format!("the network {} is tied to this already", other.name)));
        }
        Ok(Network {
            service: device::find_service(self, table.service.as_ref(), &name)?,
            port: table.port,
            vlan,
            mtu: table.mtu.map_or(DEFAULT_MTU, Spanned::into_inner),
            address: table.address.unwrap_or(Spanned::new(name.span(), Address::None)),
            name,
        })
    }

    pub(super) fn check_addresses(&self) -> Result<(), Error> {
        for (index, vm) in self.vms.iter().enumerate() {
            let named: Vec<_> = self
                .networks
                .iter()
                .filter(|it| it.service == index)
                .map(|it| &it.address)
                .collect();
            if let Some(address) = vm.address.as_ref().filter(|_| !named.is_empty()) {
                return Err(self
                    .source
                    .at(address, "with named networks, `address` goes in their tables"));
            }
            let dhcp =
                named.into_iter().chain(&vm.address).find(|it| *it.get_ref() == Address::Dhcp);
            if let Some(address) = dhcp.filter(|_| vm.contents.profile == Profile::Minimal) {
                return Err(self
                    .source
                    .at(address, "a minimal VM has no DHCP; give it an address, or none"));
            }
        }
        Ok(())
    }

    pub(super) fn find_network(&self, name: &Spanned<String>) -> Result<usize, Error> {
        self.networks.iter().position(|network| network.name == *name).ok_or_else(|| {
            let hint =
                choices(name.get_ref(), self.networks.iter().map(|it| it.name.get_ref().as_str()));
            self.source.at(name, format!("no network `{name}`; {hint}"))
        })
    }
}
