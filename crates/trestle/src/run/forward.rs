//! Forwarding loopback ports to VMs.
//!
//! QEMU forwards to an address, and its DHCP server hands those out in the order of asking. So we
//! watch the server's replies until each VM has its own, which needs nothing of the VM.

use std::io::{BufReader, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use service_manifest::{Mac, Protocol};
use system_plan::Layout;
use system_plan::emit;
use system_plan::system::Address;

use super::qemu::USER_NETWORK;
use super::qmp::Monitor;
use crate::host::process::inherit;
use crate::status::say;

/// What the user asked for: `[HOST_PORT:]VM:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forward {
    /// Zero for any that is free.
    host_port: u16,
    vm: String,
    port: u16,
}

impl FromStr for Forward {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let port = |text: &str| text.parse().ok().filter(|&port| port != 0);
        let parts = match text.split(':').collect::<Vec<_>>()[..] {
            [vm, inside] => Some((0, vm)).zip(port(inside)),
            [outside, vm, inside] => port(outside).zip(Some(vm)).zip(port(inside)),
            _ => None,
        };
        let ((host_port, vm), port) =
            parts.ok_or("write [HOST_PORT:]VM:PORT, such as 2222:guest:22")?;
        Ok(Self { host_port, vm: vm.into(), port })
    }
}

#[derive(Clone, Copy)]
enum Target {
    Address(Ipv4Addr),
    LeaseOf([u8; 6]),
}

struct Route {
    forward: Forward,
    target: Target,
    /// Keeps the port from others until QEMU is about to start.
    reservation: Option<TcpListener>,
}

pub struct Forwarder(Vec<Route>);

impl Forwarder {
    /// Checks that each VM can be reached, and that each port is free.
    pub fn new(forwards: &[Forward], layout: &Layout, board_mac: &str) -> Result<Self> {
        let routes = forwards.iter().map(|forward| {
            ensure!(layout.board.card.is_none(), "QEMU's {} has no network", layout.board.name);
            let target = target(layout, &forward.vm, board_mac)?;
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, forward.host_port))
                .with_context(|| format!("cannot listen on port {}", forward.host_port))?;
            let forward = Forward { host_port: listener.local_addr()?.port(), ..forward.clone() };
            Ok(Route { forward, target, reservation: Some(listener) })
        });
        routes.collect::<Result<_>>().map(Self).context("--forward")
    }

    /// Returns QEMU's ends of two sockets, which are to be kept until it has started.
    pub fn attach(mut self, qemu: &mut Command) -> Result<Vec<UnixStream>> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        let ((monitor, their_monitor), (packets, their_packets)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        for (id, socket) in [("monitor", &their_monitor), ("packets", &their_packets)] {
            let descriptor = inherit(qemu, socket);
            qemu.args(["-chardev", &format!("socket,id={id},fd={descriptor}")]);
        }
        qemu.args(["-mon", "chardev=monitor,mode=control"]);
        qemu.args(["-object", "filter-mirror,id=mirror,netdev=net,queue=tx,outdev=packets"]);
        for Route { forward: Forward { host_port, vm, port }, reservation, .. } in &mut self.0 {
            *reservation = None;
            say(format_args!("forwarding 127.0.0.1:{host_port} to {vm}:{port}"));
        }
        std::thread::spawn(move || {
            // Our own errors are QEMU's refusals. The others say only that it has ended.
            if let Err(error) = self.serve(monitor, packets)
                && !error.is::<std::io::Error>()
            {
                say(format_args!("error: --forward: {error:#}"));
            }
        });
        Ok(vec![their_monitor, their_packets])
    }

    fn serve(mut self, monitor: UnixStream, packets: UnixStream) -> Result<()> {
        // QEMU stands still while a packet is unread, so this must not wait for its monitor.
        let (sender, leases) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let mut packets = BufReader::new(packets);
            while let Ok(packet) = next_packet(&mut packets) {
                lease(&packet).into_iter().for_each(|lease| _ = sender.send(lease));
            }
        });
        let mut monitor = Monitor::open(monitor)?;
        let mut latest = None;
        loop {
            self.0.retain(|Route { forward, target, .. }| {
                let address = match (*target, latest) {
                    (Target::Address(address), _) => address,
                    (Target::LeaseOf(wanted), Some((mac, address))) if mac == wanted => address,
                    (Target::LeaseOf(_), _) => return true,
                };
                if let Err(error) = add_forward(&mut monitor, forward, address) {
                    say(format_args!("error: --forward: {error:#}"));
                }
                false
            });
            if self.0.is_empty() {
                return monitor.execute("object-del", json!({ "id": "mirror" })).map(drop);
            }
            let Ok(lease) = leases.recv() else { return Ok(()) };
            latest = Some(lease);
        }
    }
}

pub(super) fn is_on_qemus_network(layout: &Layout, vm: usize) -> bool {
    layout.board.card.is_none() && target(layout, layout.name(vm), "0:0:0:0:0:0").is_ok()
}

/// The VM's first NIC that is on the board's network.
fn target(layout: &Layout, name: &str, board_mac: &str) -> Result<Target> {
    let index = (0..layout.vms.len()).find(|&vm| layout.name(vm) == name);
    let index = index.with_context(|| format!("there is no VM named `{name}`"))?;
    let has_real_nic = |vm: usize| {
        layout.vms[vm].hardware.iter().any(|name| layout.board.devices[name].interface.is_some())
    };
    let vm = &layout.system.vms[index];
    let virtual_nic = || {
        vm.devices.iter().enumerate().find_map(|(number, device)| {
            let nic = device.nic.as_ref()?;
            let served = &layout.vms[device.service].served;
            let link = served.iter().position(|&link| link == (index, number))?;
            let served = emit::bridge::manifest(layout, device.service).swap_remove(link);
            let Protocol::Net(net) = served.protocol else { return None };
            let mac = match net.mac {
                Mac::Fixed(mac) => mac,
                // From the real NIC's address, as sysfs shows that.
                Mac::Derived { .. } => {
                    Mac::derive(&served.label, format!("{board_mac}\n").as_bytes())
                }
            };
            let is_bridged = nic.is_on_network
                && has_real_nic(device.service)
                && nic.network.is_none_or(|it| layout.system.networks[it].is_untagged_uplink());
            is_bridged.then_some((nic.address, mac))
        })
    };
    let nic = if has_real_nic(index) {
        let octets = board_mac.split(':').map(|octet| u8::from_str_radix(octet, 16).ok());
        octets
            .collect::<Option<Vec<_>>>()
            .and_then(|mac| Some((layout.uplink_address(index), mac.try_into().ok()?)))
    } else {
        virtual_nic()
    };
    match nic.with_context(|| format!("{name} has no NIC that is bridged to the board's"))? {
        (Address::Dhcp, mac) => Ok(Target::LeaseOf(mac)),
        (Address::Static(host, _), _) if host.octets().starts_with(&USER_NETWORK) => {
            Ok(Target::Address(host))
        }
        _ => bail!("{name}'s `address` must be \"dhcp\", or in 10.0.2.0/24"),
    }
}

fn next_packet(stream: &mut impl Read) -> std::io::Result<Vec<u8>> {
    let mut len = [0; 4];
    stream.read_exact(&mut len)?;
    let mut packet = vec![0; u32::from_be_bytes(len) as usize];
    stream.read_exact(&mut packet).map(|()| packet)
}

/// The client and its address, if this is a reply of QEMU's DHCP server (RFC 2131, figure 1).
fn lease(frame: &[u8]) -> Option<([u8; 6], Ipv4Addr)> {
    const IPV4_WITHOUT_OPTIONS: [u8; 3] = [0x08, 0x00, 0x45];
    const UDP: u8 = 17;
    const SERVER_TO_CLIENT: [u8; 4] = [0, 67, 0, 68];
    let (headers, reply) = frame.split_at_checked(42)?;
    let is_reply = headers[12..15] == IPV4_WITHOUT_OPTIONS
        && headers[23] == UDP
        && headers[34..38] == SERVER_TO_CLIENT;
    let address: [u8; 4] = *reply.get(16..)?.first_chunk()?;
    let client = *reply.get(28..)?.first_chunk()?;
    (is_reply && address.starts_with(&USER_NETWORK)).then_some((client, address.into()))
}

fn add_forward(monitor: &mut Monitor, forward: &Forward, to: Ipv4Addr) -> Result<()> {
    let Forward { host_port, port, .. } = forward;
    let line = format!("hostfwd_add net tcp:127.0.0.1:{host_port}-{to}:{port}");
    let answer = monitor.execute("human-monitor-command", json!({ "command-line": line }))?;
    ensure!(answer == "", "QEMU says {answer}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_port_is_optional_and_no_address_can_be_named() {
        let forward = |host_port| Ok(Forward { host_port, vm: "guest".into(), port: 22 });
        assert_eq!(("guest:22".parse(), "2222:guest:22".parse()), (forward(0), forward(2222)));
        for text in ["22", "guest:", "guest:0", "70000:guest:22", "0.0.0.0:2222:guest:22"] {
            assert!(text.parse::<Forward>().is_err(), "{text}");
        }
    }
}
