//! Reading a DHCP server's acknowledgement (RFC 2131).

use std::net::Ipv4Addr;

const ETHERNET_HEADER: usize = 14;
const UDP_HEADER: usize = 8;
const IP_DESTINATION: usize = 16;
const YOUR_ADDRESS: usize = 16;
const OPTIONS: usize = 236;
const COOKIE: [u8; 4] = [99, 130, 83, 99];
const PAD: u8 = 0;
const END: u8 = 255;
const LEASE_TIME: u8 = 51;
const MESSAGE_TYPE: u8 = 53;
const ACKNOWLEDGEMENT: u8 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub address: Ipv4Addr,
    pub seconds: u32,
}

fn address_at(bytes: &[u8], offset: usize) -> Option<Ipv4Addr> {
    Some((*bytes.get(offset..)?.first_chunk::<4>()?).into())
}

fn option(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        match options {
            [PAD, rest @ ..] => options = rest,
            [code, len, rest @ ..] if *code != END => {
                let value;
                (value, options) = rest.split_at_checked((*len).into())?;
                if *code == wanted {
                    return Some(value);
                }
            }
            _ => return None,
        }
    }
}

impl Lease {
    /// `frame` carries UDP to the guest's DHCP port.
    pub fn granted_by(frame: &[u8]) -> Option<Self> {
        let packet = frame.get(ETHERNET_HEADER..)?;
        let message = packet.get(4 * usize::from(packet.first()? & 15) + UDP_HEADER..)?;
        let options = message.get(OPTIONS..)?.strip_prefix(&COOKIE)?;
        let address = address_at(message, YOUR_ADDRESS)?;
        // Anyone far away can send to the guest's present address, and so must not give it another.
        let is_from_link =
            [Ipv4Addr::BROADCAST, address].contains(&address_at(packet, IP_DESTINATION)?);
        let seconds = u32::from_be_bytes(option(options, LEASE_TIME)?.try_into().ok()?);
        let is_granted = option(options, MESSAGE_TYPE)? == [ACKNOWLEDGEMENT] && seconds != 0;
        (is_granted && is_from_link && !address.is_unspecified())
            .then_some(Self { address, seconds })
    }
}
