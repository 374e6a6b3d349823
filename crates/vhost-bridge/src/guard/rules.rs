//! What a guest may send, and what its guard wants to see.

use std::net::Ipv4Addr;

use interfaces::Instruction;

use super::bpf::{Field, Program, byte, direction, half, is_tagged, word};

const ETHER_TYPE: u32 = 12;
const PAYLOAD: u32 = 14;
/// Below this the field is a length, and IP could follow in another wrapping.
const FIRST_ETHER_TYPE: u32 = 0x600;
const IPV4: u32 = 0x0800;
const ARP: u32 = 0x0806;
const IPV6: u32 = 0x86dd;
const VLAN_TAGS: [u32; 3] = [0x8100, 0x88a8, 0x9100];

const ARP_SENDER_MAC: u32 = PAYLOAD + 8;
const ARP_SENDER: u32 = PAYLOAD + 14;

const IPV4_FRAGMENT: u32 = PAYLOAD + 6;
const IPV4_PROTOCOL: u32 = PAYLOAD + 9;
const IPV4_SOURCE: u32 = PAYLOAD + 12;
const UDP: u32 = 17;
const UDP_DESTINATION: u32 = 2;
const DHCP_SERVER: u32 = 67;
const DHCP_CLIENT: u32 = 68;
const DHCP_CLIENT_MAC: u32 = 8 + 28;

const IPV6_NEXT: u32 = PAYLOAD + 6;
const IPV6_HOPS: u32 = PAYLOAD + 7;
const IPV6_SOURCE: u32 = PAYLOAD + 8;
const IPV6_PAYLOAD: u32 = PAYLOAD + 40;
const TCP: u32 = 6;
const ICMPV6: u32 = 58;
const HOP_BY_HOP: u32 = 0;
const FRAGMENT: u32 = 44;
/// Routing, authentication and destination options, behind which anything could hide.
const OTHER_EXTENSIONS: [u32; 3] = [43, 51, 60];
/// Neighbour discovery counts only with this hop limit.
const ON_LINK: u32 = 255;
const ROUTER_ADVERTISEMENT: u32 = 134;
const NEIGHBOUR_ADVERTISEMENT: u32 = 136;
const REDIRECT: u32 = 137;
const DHCPV6_CLIENT: u32 = 546;

const OUTGOING: u32 = 4;
const WHOLE_FRAME: u32 = 0xffff;
/// A guard reads nothing of a guest's frames, so it gets one byte of each that it is told about.
pub const REFUSAL_BYTES: usize = 1;

fn verdict(value: u32) -> Program {
    vec![Instruction::returning(value)]
}

/// Runs `otherwise` unless the frame has these bytes, an even number of them, at `offset`.
fn require(bytes: &[u8], offset: u32, field: fn(u32) -> Field, otherwise: &Program) -> Program {
    let pairs = (offset..).step_by(2).zip(bytes.as_chunks().0);
    pairs
        .flat_map(|(at, &pair)| field(at).unless(u16::from_be_bytes(pair).into(), otherwise))
        .collect()
}

fn in_udp(offset: u32) -> Field {
    half(offset).after_ipv4(PAYLOAD)
}

/// Runs `then` on an IPv4 packet that starts with a UDP header.
fn when_udp(then: &[Program]) -> Program {
    byte(IPV4_PROTOCOL).when(&[UDP], &[half(IPV4_FRAGMENT).masked(0x1fff).when(&[0], then)])
}

/// A guest's own addresses.
pub struct Rules {
    pub mac: [u8; 6],
    pub addresses: Vec<Ipv4Addr>,
}

impl Rules {
    /// Returns zero for a frame that the guest may not send.
    pub fn admission(&self) -> Program {
        self.judge(&verdict(u32::MAX), &verdict(0))
    }

    /// Accepts DHCP replies to the guest and, if `wants_refusals`, the start of what it may not send.
    pub fn sightings(&self, wants_refusals: bool) -> Program {
        let ignore = verdict(0);
        let reply = [require(&self.mac, DHCP_CLIENT_MAC, in_udp, &ignore), verdict(WHOLE_FRAME)];
        let dhcp = when_udp(&[in_udp(UDP_DESTINATION).when(&[DHCP_CLIENT], &reply)]);
        let to_guest = [half(ETHER_TYPE).when(&[IPV4], &[dhcp]), ignore.clone()];
        let from_guest = match wants_refusals {
            true => self.judge(&ignore, &verdict(REFUSAL_BYTES.try_into().expect("it is small"))),
            false => ignore,
        };
        [direction().when(&[OUTGOING], &to_guest), from_guest].concat()
    }

    fn judge(&self, pass: &Program, refuse: &Program) -> Program {
        let own: Vec<u32> = self.addresses.iter().map(|address| address.to_bits()).collect();
        let from_own = |offset| word(offset).when(&own, std::slice::from_ref(pass));
        let dhcp_request = [require(&self.mac, DHCP_CLIENT_MAC, in_udp, refuse), pass.clone()];
        let dhcp = [
            in_udp(UDP_DESTINATION).when(&[DHCP_CLIENT], std::slice::from_ref(refuse)),
            in_udp(UDP_DESTINATION).when(&[DHCP_SERVER], &dhcp_request),
        ];
        let ipv4 = [when_udp(&dhcp), from_own(IPV4_SOURCE), refuse.clone()];
        let arp = [
            require(&[8, 0, 6, 4], PAYLOAD + 2, half, refuse),
            require(&self.mac, ARP_SENDER_MAC, half, refuse),
            from_own(ARP_SENDER),
            // A probe claims nothing.
            word(ARP_SENDER).unless(0, refuse),
            pass.clone(),
        ];
        [
            is_tagged().unless(0, refuse),
            half(ETHER_TYPE).when(&[IPV4], &ipv4),
            half(ETHER_TYPE).when(&[ARP], &arp),
            half(ETHER_TYPE).when(&[IPV6], &self.judge_ipv6(pass, refuse)),
            half(ETHER_TYPE).when(&VLAN_TAGS, std::slice::from_ref(refuse)),
            half(ETHER_TYPE).when_below(FIRST_ETHER_TYPE, refuse),
            pass.clone(),
        ]
        .concat()
    }

    /// The guest's IPv6 addresses are those that end in its MAC address, as EUI-64.
    fn judge_ipv6(&self, pass: &Program, refuse: &Program) -> [Program; 8] {
        let [a, b, c, d, e, f] = self.mac;
        let ends_in_own =
            |address| require(&[a ^ 2, b, c, 0xff, 0xfe, d, e, f], address + 8, half, refuse);
        let refusal = std::slice::from_ref(refuse);
        let no_dhcp_reply = |udp| half(udp + UDP_DESTINATION).when(&[DHCPV6_CLIENT], refusal);
        let discovery = [
            byte(IPV6_PAYLOAD).when(&[ROUTER_ADVERTISEMENT, REDIRECT], refusal),
            byte(IPV6_PAYLOAD).when(&[NEIGHBOUR_ADVERTISEMENT], &[ends_in_own(IPV6_PAYLOAD + 8)]),
        ];
        let on_link = [
            byte(IPV6_NEXT).when(&[HOP_BY_HOP, FRAGMENT], refusal),
            byte(IPV6_NEXT).when(&[ICMPV6], &discovery),
        ];
        let is_first =
            half(IPV6_PAYLOAD + 2).masked(0xfff8).when(&[0], &[no_dhcp_reply(IPV6_PAYLOAD + 8)]);
        let fragment = [
            byte(IPV6_PAYLOAD).when(&[UDP], &[is_first]),
            byte(IPV6_PAYLOAD).when(&[HOP_BY_HOP, FRAGMENT], refusal),
            byte(IPV6_PAYLOAD).when(&OTHER_EXTENSIONS, refusal),
        ];
        // A guest that has no address yet checks whether one is free, and joins multicast groups.
        let unnamed = [
            require(&[0; 16], IPV6_SOURCE, half, refuse),
            byte(IPV6_NEXT).when(&[TCP, UDP], refusal),
            pass.clone(),
        ];
        [
            byte(IPV6_HOPS).when(&[ON_LINK], &on_link),
            byte(IPV6_NEXT).when(&OTHER_EXTENSIONS, refusal),
            byte(IPV6_NEXT).when(&[HOP_BY_HOP], &[byte(IPV6_PAYLOAD).unless(ICMPV6, refuse)]),
            byte(IPV6_NEXT).when(&[FRAGMENT], &fragment),
            byte(IPV6_NEXT).when(&[UDP], &[no_dhcp_reply(IPV6_PAYLOAD)]),
            word(IPV6_SOURCE).when(&[0], &unnamed),
            ends_in_own(IPV6_SOURCE),
            pass.clone(),
        ]
    }
}
