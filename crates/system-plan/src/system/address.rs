//! How a built-in VM gets an IPv4 address.

use std::net::Ipv4Addr;

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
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
