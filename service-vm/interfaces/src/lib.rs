//! Network interfaces, by name. A VM needs no `ip` program for any of this.

mod filter;

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
pub use filter::{Instruction, admit_only, close};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoBridgePort, InfoData, InfoKind, InfoPortData, InfoPortKind, InfoVlan, LinkAttribute,
    LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::neighbour::{
    NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

fn ask(request: Message, flags: u16) -> Result<()> {
    let mut message = NetlinkMessage::from(request);
    message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.send(&bytes, 0)?;
    match NetlinkMessage::<Message>::deserialize(&socket.recv_from_full()?.0)?.payload {
        NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io().into()),
        _ => Ok(()),
    }
}

pub fn index(name: &str) -> Result<u32> {
    nix::net::if_::if_nametoindex(name).with_context(|| format!("there is no interface {name}"))
}

/// Changes an interface, or makes it, and brings it up.
fn link(name: &str, flags: u16, attributes: impl IntoIterator<Item = LinkAttribute>) -> Result<()> {
    let mut link = LinkMessage::default();
    (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    link.attributes.extend([LinkAttribute::IfName(name.into())].into_iter().chain(attributes));
    ask(Message::NewLink(link), flags).with_context(|| format!("interface {name}"))
}

pub fn bring_up(name: &str) -> Result<()> {
    link(name, 0, [])
}

pub fn add_bridge(name: &str) -> Result<()> {
    link(name, NLM_F_CREATE, [LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge)])])
}

pub fn add_vlan(name: &str, port: &str, id: u16) -> Result<()> {
    let info = vec![
        LinkInfo::Kind(InfoKind::Vlan),
        LinkInfo::Data(InfoData::Vlan(vec![InfoVlan::Id(id)])),
    ];
    link(name, NLM_F_CREATE, [LinkAttribute::Link(index(port)?), LinkAttribute::LinkInfo(info)])
}

pub fn set_mac(name: &str, mac: [u8; 6]) -> Result<()> {
    link(name, 0, [LinkAttribute::Address(mac.into())])
}

pub fn set_mtu(name: &str, mtu: u16) -> Result<()> {
    link(name, 0, [LinkAttribute::Mtu(mtu.into())])
}

pub fn join(port: &str, bridge: &str) -> Result<()> {
    link(port, 0, [LinkAttribute::Controller(index(bridge)?)])
}

/// Frames for `mac` go to this port of its bridge, whoever else claims that address.
pub fn pin_mac(port: &str, mac: [u8; 6]) -> Result<()> {
    let mut entry = NeighbourMessage::default();
    (entry.header.family, entry.header.ifindex) = (AddressFamily::Bridge, index(port)?);
    entry.header.state = NeighbourState::Noarp;
    entry.header.flags = NeighbourFlags::Controller | NeighbourFlags::Sticky;
    entry.attributes.push(NeighbourAttribute::LinkLayerAddress(mac.into()));
    ask(Message::NewNeighbour(entry), NLM_F_CREATE).with_context(|| format!("interface {port}"))
}

/// The bridge drops what comes from this port under any address that is not pinned to it, and
/// sends the port no other's frames.
pub fn lock(port: &str) -> Result<()> {
    let settings = vec![
        InfoBridgePort::Learning(false),
        InfoBridgePort::Locked(true),
        InfoBridgePort::UnicastFlood(false),
    ];
    let info = vec![
        LinkInfo::PortKind(InfoPortKind::Bridge),
        LinkInfo::PortData(InfoPortData::BridgePort(settings)),
    ];
    link(port, 0, [LinkAttribute::LinkInfo(info)])
}

pub fn add_address(name: &str, host: Ipv4Addr, prefix: u8) -> Result<()> {
    let mut address = AddressMessage::default();
    (address.header.family, address.header.prefix_len) = (AddressFamily::Inet, prefix);
    address.header.index = index(name)?;
    address.attributes.push(AddressAttribute::Local(host.into()));
    ask(Message::NewAddress(address), NLM_F_CREATE).with_context(|| format!("interface {name}"))
}

pub fn add_default_route(gateway: Ipv4Addr) -> Result<()> {
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.table) =
        (AddressFamily::Inet, RouteHeader::RT_TABLE_MAIN);
    (route.header.protocol, route.header.kind) = (RouteProtocol::Static, RouteType::Unicast);
    route.attributes.push(RouteAttribute::Gateway(RouteAddress::Inet(gateway)));
    ask(Message::NewRoute(route), NLM_F_CREATE).with_context(|| format!("gateway {gateway}"))
}
