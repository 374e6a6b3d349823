//! The keys of a network interface.

use super::Table;
use crate::device_type::Backend;
use crate::system::{Address, Routing, System};
use crate::{Error, Spanned};

pub(super) const KEYS: [&str; 7] =
    ["mac", "any_mac", "any_ip", "network", "address", "gateway", "dns"];

#[derive(Clone, Debug)]
pub struct Nic {
    pub mac: Option<Spanned<[u8; 6]>>,
    pub allows_any_mac: bool,
    pub allows_any_ip: bool,
    /// False if its backend hides it behind the service VM's own address.
    pub is_on_network: bool,
    /// None for its service VM's default one.
    pub network: Option<usize>,
    pub address: Address,
    pub routing: Routing,
}

impl Nic {
    pub(super) fn read(system: &System, table: &Table, backend: &Backend) -> Result<Self, Error> {
        let (source, name, is_on_network) =
            (table.source, &backend.name, !backend.uses_own_sockets);
        let (network, any_ip) = (table.get("network")?, table.get::<bool>("any_ip")?);
        let allows_any_mac = table.value("any_mac")?.unwrap_or(false);
        if let Some(network) = network.as_ref().filter(|_| table.has("service")) {
            return Err(source.at(network, "a NIC on a `network` takes that one's service VM"));
        } else if let Some(network) = network.as_ref().filter(|_| !is_on_network) {
            return Err(source.at(network, format!("a NIC on a `network` cannot use {name}")));
        } else if let Some(any_ip) = any_ip.as_ref().filter(|_| !is_on_network) {
            let message = format!("a NIC with {name} is on no network, so it has no `any_ip`");
            return Err(source.at(any_ip, message));
        } else if let Some(any_ip) = any_ip.as_ref().filter(|it| allows_any_mac && !*it.get_ref()) {
            let message = "a NIC with `any_mac` carries others' IP addresses too; remove `any_ip`";
            return Err(source.at(any_ip, message));
        }
        let address = table.value("address")?.unwrap_or(Address::Dhcp);
        let (gateway, dns) = (table.get("gateway")?, table.value("dns")?.unwrap_or_default());
        Ok(Self {
            routing: Routing::read(source, gateway.as_ref(), dns, [address].into_iter())?,
            mac: read_mac(table)?,
            allows_any_mac,
            allows_any_ip: allows_any_mac || any_ip.is_some_and(Spanned::into_inner),
            is_on_network,
            network: network.map(|name| system.find_network(&name)).transpose()?,
            address,
        })
    }
}

fn read_mac(table: &Table) -> Result<Option<Spanned<[u8; 6]>>, Error> {
    let Some(text) = table.get::<String>("mac")? else { return Ok(None) };
    let octet = |part: &str| u8::from_str_radix(part, 16).ok().filter(|_| part.len() == 2);
    let octets: Option<Vec<u8>> = text.get_ref().trim().split([':', '-']).map(octet).collect();
    match octets.and_then(|octets| <[u8; 6]>::try_from(octets).ok()) {
        Some(mac) if mac[0] & 1 == 0 && mac != [0; 6] => Ok(Some(Spanned::new(text.span(), mac))),
        _ => Err(table
            .source
            .at(&text, "write a unicast MAC address, such as \"52:54:00:12:34:56\"")),
    }
}
