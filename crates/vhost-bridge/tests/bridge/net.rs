//! A real tap, in a network namespace that belongs to the test's thread.

use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use service_manifest::{Mac, Net, Protocol, ServedDevice};
use vhost::vhost_user::message::FrontendReq::SET_FEATURES;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU,
};

use crate::support::fake::{self, Fake};
use crate::support::{Rig, stand_in};

const MAC: [u8; 6] = [0x52, 0x54, 0, 0x12, 0x34, 0x56];

fn ip(arguments: &str) -> String {
    let output = Command::new("ip").args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn started_nic() -> (Rig, Fake) {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    ip("link add br0 type bridge");
    let (tap, bridge) = ("tap0".into(), "br0".into());
    let net = Net {
        tap,
        bridge,
        mac: Mac::Fixed(MAC),
        allows_any_mac: false,
        allows_any_ip: false,
        address: None,
        others_addresses: Vec::new(),
        has_tap: true,
        mtu: 9000,
        queue_pairs: 1,
    };
    let (mut rig, fake) =
        fake::device_with(ServedDevice { protocol: Protocol::Net(net), ..stand_in(0) }, |state| {
            state.features = !(1 << VIRTIO_NET_F_MAC)
        });
    rig.start();
    (rig, fake)
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_tap_is_up_on_its_bridge() {
    let _nic = started_nic();
    let tap = ip("-details link show tap0");
    for part in [
        ",UP",
        "mtu 9000",
        "master br0",
        "ether fe:ff:ff:ff:ff:ff",
        "pi off",
        "vnet_hdr on",
        "learning off",
        "locked on",
    ] {
        assert!(tap.contains(part), "{tap}");
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_bridge_supplies_the_mac_address() {
    let (rig, fake) = started_nic();
    let mac = 1 << VIRTIO_NET_F_MAC;
    assert_eq!((rig.offer().features & mac, &rig.offer().config[..6]), (mac, &MAC[..]));
    assert_eq!(fake.body::<u64>(SET_FEATURES) & mac, 0);
}

#[test]
#[ignore = "needs root and iproute2"]
fn offloads_are_offered_but_no_control_queue() {
    let bits = 1 << VIRTIO_NET_F_GUEST_TSO4 | 1 << VIRTIO_NET_F_CTRL_VQ;
    assert_eq!(started_nic().0.offer().features & bits, 1 << VIRTIO_NET_F_GUEST_TSO4);
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_guest_is_told_the_mtu() {
    let (offer, bit) = (started_nic().0.offer(), 1 << VIRTIO_NET_F_MTU);
    assert_eq!((offer.features & bit, &offer.config[10..12]), (bit, &9000u16.to_le_bytes()[..]));
}
