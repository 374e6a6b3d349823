//! The rules, run by this machine's kernel on a local socket.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::net::UnixDatagram;

use super::{Lease, Rules};

const MAC: [u8; 6] = [0x52, 0x54, 0, 1, 2, 3];
const OTHER_MAC: [u8; 6] = [0x52, 0x54, 0, 1, 2, 4];
const OWN: [u8; 4] = [10, 0, 0, 5];
const OTHER: [u8; 4] = [10, 0, 0, 1];
const OWN_V6: &str = "fe80::5054:ff:fe01:203";
const OTHER_V6: &str = "fe80::1";
const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;

fn passes(frame: &[u8]) -> bool {
    let (sender, receiver) = UnixDatagram::pair().unwrap();
    let rules = Rules { mac: MAC, addresses: vec![[10, 9, 9, 9].into(), OWN.into()] };
    crate::sys::attach_filter(&receiver, &rules.admission()).unwrap();
    receiver.set_nonblocking(true).unwrap();
    sender.send(frame).unwrap();
    receiver.recv(&mut [0]).is_ok()
}

fn frame(kind: u16, payload: &[&[u8]]) -> Vec<u8> {
    [&[0xff; 6][..], &MAC, &kind.to_be_bytes(), &payload.concat()].concat()
}

fn arp(mac: [u8; 6], sender: [u8; 4]) -> Vec<u8> {
    frame(0x0806, &[&[0, 1, 8, 0, 6, 4, 0, 2], &mac, &sender, &[0; 10]])
}

/// With four bytes of options.
fn ipv4([source, destination]: [[u8; 4]; 2], protocol: u8, payload: &[u8]) -> Vec<u8> {
    let start = [0x46, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0];
    frame(0x0800, &[&start, &source, &destination, &[1; 4], payload])
}

fn udp(port: u16, payload: &[u8]) -> Vec<u8> {
    [&[0, 9][..], &port.to_be_bytes(), &[0; 4], payload].concat()
}

fn dhcp(port: u16, mac: [u8; 6], offered: [u8; 4], options: &[u8]) -> Vec<u8> {
    let cookie = [99, 130, 83, 99];
    udp(port, &[&[0; 16][..], &offered, &[0; 8], &mac, &[0; 202], &cookie, options].concat())
}

fn octets(address: &str) -> [u8; 16] {
    address.parse::<Ipv6Addr>().unwrap().octets()
}

fn ipv6(source: &str, hops: u8, next: u8, payload: &[u8]) -> Vec<u8> {
    frame(0x86dd, &[&[0x60, 0, 0, 0, 0, 0, next, hops], &octets(source), &[0xff; 16], payload])
}

fn discovery(kind: u8, target: &str) -> Vec<u8> {
    [&[kind, 0, 0, 0, 0, 0, 0, 0][..], &octets(target)].concat()
}

fn extension(next: u8, payload: &[u8]) -> Vec<u8> {
    [&[next, 0, 0, 0, 0, 0, 0, 0][..], payload].concat()
}

#[test]
fn a_guest_may_send_all_that_a_host_needs() {
    let frames = [
        arp(MAC, OWN),
        arp(MAC, [0; 4]),
        ipv4([OWN, OTHER], TCP, &[0; 20]),
        ipv4([OWN, OTHER], UDP, &udp(53, &[])),
        ipv4([[0; 4], [255; 4]], UDP, &dhcp(67, MAC, [0; 4], &[])),
        ipv6(OWN_V6, 64, TCP, &[0; 20]),
        ipv6("2001:db8::5054:ff:fe01:203", 64, 44, &extension(UDP, &udp(53, &[]))),
        ipv6("::", 255, ICMPV6, &discovery(135, OWN_V6)),
        ipv6("::", 1, 0, &extension(ICMPV6, &[143])),
        ipv6(OWN_V6, 255, ICMPV6, &discovery(135, OTHER_V6)),
        ipv6(OWN_V6, 255, ICMPV6, &discovery(136, OWN_V6)),
        ipv6(OWN_V6, 1, UDP, &udp(547, &[])),
        // EtherCAT
        frame(0x88a4, &[&[0; 46]]),
    ];
    frames.iter().enumerate().for_each(|(index, frame)| assert!(passes(frame), "frame {index}"));
}

#[test]
fn a_guest_may_send_nothing_that_draws_anothers_traffic() {
    let advertisement = discovery(134, "::");
    let frames = [
        arp(MAC, OTHER),
        arp(OTHER_MAC, OWN),
        arp(MAC, OWN)[..30].into(),
        ipv4([OTHER, OWN], 1, &[5; 36]),
        ipv4([OWN, [255; 4]], UDP, &dhcp(68, MAC, OTHER, &[])),
        ipv4([[0; 4], [255; 4]], UDP, &dhcp(67, OTHER_MAC, [0; 4], &[])),
        ipv4([[0; 4], [255; 4]], UDP, &udp(67, &[])),
        ipv6(OTHER_V6, 64, TCP, &[0; 20]),
        ipv6(OTHER_V6, 255, ICMPV6, &discovery(135, OWN_V6)),
        ipv6(OWN_V6, 255, ICMPV6, &discovery(136, OTHER_V6)),
        ipv6(OWN_V6, 255, ICMPV6, &discovery(137, OWN_V6)),
        ipv6(OWN_V6, 255, ICMPV6, &advertisement),
        ipv6(OWN_V6, 255, 0, &extension(ICMPV6, &advertisement)),
        ipv6(OWN_V6, 255, 44, &extension(ICMPV6, &advertisement)),
        ipv6(OWN_V6, 255, 60, &extension(ICMPV6, &advertisement)),
        ipv6(OWN_V6, 64, UDP, &udp(546, &[])),
        ipv6(OWN_V6, 64, 0, &extension(UDP, &udp(546, &[]))),
        ipv6(OWN_V6, 64, 44, &extension(UDP, &udp(546, &[]))),
        frame(0x8100, &[&[0, 0], &arp(MAC, OTHER)[12..]]),
        frame(36, &[&[0xaa, 0xaa, 3, 0, 0, 0], &arp(MAC, OTHER)[12..]]),
    ];
    frames.iter().enumerate().for_each(|(index, frame)| assert!(!passes(frame), "frame {index}"));
}

#[test]
fn only_an_acknowledgement_from_the_link_grants_a_lease() {
    let reply = |destination, kind| {
        let options = [0, 53, 1, kind, 51, 4, 0, 0, 1, 0, 255];
        ipv4([OTHER, destination], UDP, &dhcp(68, MAC, OWN, &options))
    };
    let lease = Some(Lease { address: Ipv4Addr::from(OWN), seconds: 256 });
    let replies = [reply([255; 4], 5), reply(OWN, 5), reply([10, 0, 0, 6], 5), reply(OWN, 2)];
    assert_eq!(
        replies.each_ref().map(|frame| Lease::granted_by(frame)),
        [lease, lease, None, None]
    );
    let whole = &replies[0];
    assert!((0..whole.len() - 1).all(|len| Lease::granted_by(&whole[..len]).is_none()));
}
