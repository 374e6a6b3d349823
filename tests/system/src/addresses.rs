//! Guests that pose as a neighbour, a router or a DHCP server.

use anyhow::Result;

use crate::network::LOOPBACK;
use crate::recovery::fell;
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_guest_cannot_use_anothers_mac_address),
        case!(Sel4, a_guest_cannot_use_anothers_ip_address),
        case!(Sel4, only_a_guest_that_may_answers_dhcp),
        case!(Sel4, dhcp_hands_out_no_fixed_address),
    ]
}

fn a_guest_cannot_use_anothers_mac_address(lab: &Lab) -> Result<()> {
    let guest = |name, host, rest| {
        format!(
            "[vm.{name}]\nmemory = '64M'\ndevice = [{{ type = 'net', address = '10.9.0.{host}/24', mac = '52:00:00:00:00:0{host}'{rest} }}]\n"
        )
    };
    let guests =
        [guest("owner", 2, ""), guest("thief", 3, ""), guest("trusted", 4, ", any_mac = true")]
            .concat();
    let mut machine =
        lab.boot(&format!("[service.io]\nmemory = '96M'\naddress = '10.9.0.1/24'\n{guests}"))?;
    let ping = "ping -c 1 -W 2 10.9.0.1";
    let pose_as = |last| {
        format!(
            "ip link set eth0 down; ip link set eth0 address 52:00:00:00:00:0{last}; ip link set eth0 up; {ping}"
        )
    };
    let received = "cat /sys/class/net/br0/statistics/rx_packets";
    machine.run("thief", ping)?;
    for vm in ["owner", "trusted"] {
        machine.run(vm, "ip link set eth0 down")?;
    }
    assert_ne!(machine.capture("thief", &pose_as(9))?.status, 0);
    let before = machine.run("io", received)?;
    assert_ne!(machine.capture("thief", &pose_as(2))?.status, 0);
    assert_eq!(machine.run("io", received)?, before);
    // One that may use other addresses still does not get the owner's frames.
    machine.run("trusted", &pose_as(8))?;
    assert_ne!(machine.capture("trusted", &pose_as(2))?.status, 0);
    machine.run("owner", &pose_as(2))?;
    machine.shut_down()
}

fn a_guest_cannot_use_anothers_ip_address(lab: &Lab) -> Result<()> {
    let guest = |name| format!("[vm.{name}]\nmemory = '64M'\ndevice = [{{ type = 'net' }}]\n");
    let service = "[service.io]\nmemory = '96M'\npassthrough = ['net']\n";
    let mut machine = lab.boot(&[service.into(), guest("owner"), guest("thief")].concat())?;
    let own_address =
        "ip -4 address show eth0 | awk '/inet/ { sub(\"/.*\", \"\", $2); printf $2 }'";
    let [owner, thief] = ["owner", "thief"].map(|vm| machine.run(vm, own_address).unwrap());
    let [owners_mac, thiefs_mac] = ["owner", "thief"]
        .map(|vm| machine.run(vm, "tr -d '\\n' </sys/class/net/eth0/address").unwrap());
    let ping = |address: &str| format!("ping -c 1 -W 10 {address}");
    let entry = |address: &str| format!("awk '$1 == \"{address}\" {{ printf $4 }}' /proc/net/arp");
    let pose_as = |address: &str| {
        format!(
            "ip address add {address}/32 dev eth0; arping -U -c 2 -w 2 -I eth0 -s {address} {address}; ip address del {address}/32 dev eth0"
        )
    };

    // It asks the server for the owner's lease, under the owner's name.
    let client = format!("-C -x 0x3d:01{} -r {owner}", owners_mac.replace(':', ""));
    machine.capture("thief", &format!("udhcpc -n -q -t 1 -s /bin/true {client}"))?;
    for round in ["at first", "after the service VM has restarted"] {
        machine.run("owner", &[ping(LOOPBACK), ping(&thief)].join(" && "))?;
        machine.run("io", &ping(&owner))?;
        let router = machine.run("owner", &entry(LOOPBACK))?;
        machine.run("thief", &[pose_as(LOOPBACK), pose_as(&owner)].join("; "))?;
        assert_eq!(machine.run("owner", &entry(LOOPBACK))?, router, "{round}");
        assert_eq!(machine.run("io", &entry(&owner))?, owners_mac, "{round}");
        assert_eq!(machine.run("owner", &entry(&thief))?, thiefs_mac, "{round}");
        if round == "at first" {
            fell(lab, &mut machine, "io", "reboot")?;
        }
    }
    let complaints = ["owner", "thief"].map(|vm| lab.count(&format!("{vm}.0: dropped a frame")));
    assert!(complaints[0] == 0 && complaints[1] != 0, "{complaints:?}");
    // IPv6 works with the addresses that Linux gives itself.
    let link_local = "ip -6 address show eth0 | awk '/fe80/ { sub(\"/.*\", \"\", $2); printf $2 }'";
    let link_local = machine.run("owner", link_local)?;
    machine.run("thief", &ping(&format!("{link_local}%eth0")))?;
    machine.shut_down()
}

fn only_a_guest_that_may_answers_dhcp(lab: &Lab) -> Result<()> {
    let guest =
        |name, nic| format!("[vm.{name}]\nmemory = '64M'\ndevice = [{{ type = 'net', {nic} }}]\n");
    let system = [
        "[service.io]\nmemory = '96M'\naddress = '10.9.0.1/24'\n".into(),
        guest("client", "address = 'none'"),
        guest("rogue", "address = '10.9.0.2/24'"),
        guest("server", "address = '10.9.0.3/24', any_ip = true"),
    ];
    let mut machine = lab.boot(&system.concat())?;
    let serve = |host| {
        let config =
            format!("start 10.9.0.{host}\\nend 10.9.0.{host}\\noption subnet 255.255.255.0");
        format!(
            "killall udhcpd; printf '{config}\\nlease_file /dev/null\\n' >conf; udhcpd -a 1 conf"
        )
    };
    let ask = "udhcpc -n -q -t 3 -T 1 -s /etc/trestle/dhcp-event && ping -c 1 -W 3 10.9.0.1";
    machine.run("rogue", &serve(50))?;
    assert!(machine.capture("client", ask)?.errors.contains("no lease"));
    lab.step_until(&mut machine, "rogue.0: dropped a frame", 1)?;
    machine.run("server", &serve(60))?;
    machine.run("client", ask)?;
    // Not even a server can hand out what the system file gives to another.
    machine.run("rogue", "ip address flush dev eth0")?;
    machine.run("server", &serve(2))?;
    machine.capture("client", &format!("ip address flush dev eth0; {ask}"))?;
    lab.step_until(&mut machine, "client.0: the guest may not use its lease of 10.9.0.2", 1)?;
    machine.shut_down()
}

/// One network has QEMU's DHCP server, and the other the service VM's.
fn dhcp_hands_out_no_fixed_address(lab: &Lab) -> Result<()> {
    let nic = |network, address| {
        format!("{{ type = 'net', network = '{network}', address = '{address}' }}")
    };
    let guest = |name, outside, inside| {
        let nics = [nic("outside", outside), nic("inside", inside)].join(", ");
        format!("[vm.{name}]\nmemory = '64M'\ndevice = [{nics}]\n")
    };
    let system = [
        "[service.io]\nmemory = '96M'\npassthrough = ['net']\n".into(),
        "[network.outside]\nport = 'net'\n[network.inside]\naddress = 'dhcp'\n".into(),
        guest("fixed", "10.0.2.15/24", "192.168.151.10/24"),
        guest("leased", "dhcp", "dhcp"),
    ];
    let mut machine = lab.boot(&system.concat())?;
    machine.wait_until_up("fixed")?;
    let addresses = "ip -4 -o address | awk '/eth/ { print $4 }'";
    assert_eq!(machine.run("leased", addresses)?.lines().next(), Some("10.0.2.16/24"));
    // The service VM's server picks by a hash, so ask it for the very address.
    let ask = "udhcpc -n -q -i eth1 -C -x 0x3d:01aabbccddeeff -r 192.168.151.10 -s /bin/true";
    let answer = machine.capture("leased", ask)?.errors;
    assert!(
        answer.contains("lease of 192.168.151.") && !answer.contains("lease of 192.168.151.10 "),
        "{answer}"
    );
    machine.run("leased", "ping -c 1 -W 10 10.0.2.15")?;
    machine.shut_down()
}
