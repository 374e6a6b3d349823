//! How a built-in VM gets an IPv4 address.

use std::net::Ipv4Addr;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::Source;
use crate::{Error, Spanned};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub enum Address {
    #[default]
    Dhcp,
    None,
    /// With the length of its prefix.
    Static(Ipv4Addr, u8),
}

impl Address {
    pub fn fixed(self) -> Option<Ipv4Addr> {
        if let Self::Static(host, _) = self { Some(host) } else { None }
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let fixed = |(host, prefix): (&str, &str)| {
            Some(Self::Static(host.parse().ok()?, prefix.parse().ok().filter(|&bits| bits <= 32)?))
        };
        match text.trim().to_lowercase().as_str() {
            "dhcp" => Ok(Self::Dhcp),
            "none" => Ok(Self::None),
            other => other.split_once('/').and_then(fixed).ok_or_else(|| {
                format!(
                    "`{text}` is not \"dhcp\", \"none\" or an address such as \"192.168.1.2/24\""
                )
            }),
        }
    }
}

/// How a built-in VM reaches beyond its own network. DHCP supplies what this leaves open.
#[derive(Clone, Debug, Default)]
pub struct Routing {
    pub gateway: Option<Ipv4Addr>,
    pub dns: Vec<Ipv4Addr>,
}

impl Routing {
    /// `addresses` are the VM's own.
    pub(super) fn read(
        source: &Source,
        gateway: Option<&Spanned<Ipv4Addr>>,
        dns: Vec<Ipv4Addr>,
        mut addresses: impl Iterator<Item = Address>,
    ) -> Result<Self, Error> {
        let Some(gateway) = gateway else { return Ok(Self { gateway: None, dns }) };
        let is_neighbour = |address| match address {
            Address::Static(host, prefix) => {
                let differing = host.to_bits() ^ gateway.get_ref().to_bits();
                differing != 0 && differing.leading_zeros() >= prefix.into()
            }
            _ => false,
        };
        if !addresses.any(is_neighbour) {
            let message = "`gateway` must be another machine in the network of a fixed `address`";
            return Err(source.at(gateway, message));
        }
        Ok(Self { gateway: Some(*gateway.get_ref()), dns })
    }
}
