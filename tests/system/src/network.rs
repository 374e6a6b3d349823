use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use anyhow::Result;
use sha2::{Digest, Sha256};
use trestle::run::Machine;

use crate::{Lab, SHARING, Test, case};

/// How QEMU's user-mode network shows this machine's loopback address.
pub const LOOPBACK: &str = "10.0.2.2";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        case!(Core, tcp_moves_data_both_ways, "window", "trestle-net", 8),
        case!(Sel4, tcp_moves_data_both_ways, "all", "trestle-net", 8),
        case!(Sel4, offloads_and_event_idx_reach_the_guest),
        case!(Sel4, default_addresses_are_stable_and_differ_between_boards),
    ];
    for sharing in SHARING {
        tests.push(case!(Sel4, tcp_moves_data_both_ways, sharing, "trestle-net", 256).long());
        tests.push(case!(Sel4, tcp_moves_data_both_ways, sharing, "vhost-net", 256).long());
        tests.push(case!(Sel4, tcp_moves_data_both_ways, sharing, "vhost-net", 8));
    }
    tests
}

fn system(sharing: &str, backend: &str) -> String {
    Lab::system(sharing, &format!("[[vm.guest.device]]\ntype = 'net'\nbackend = '{backend}'"))
}

fn tcp_moves_data_both_ways(
    lab: &Lab,
    sharing: &str,
    backend: &str,
    mebibytes: usize,
) -> Result<()> {
    let mut machine = lab.boot(&system(sharing, backend))?;
    assert!(machine.run("guest", "ip -4 address show eth0")?.contains("inet 10.0.2."));
    echo_through_this_machine(&mut machine, "guest", mebibytes)?;
    machine.shut_down()
}

/// Sends random data to a server on the loopback address and back, and compares the hashes.
pub fn echo_through_this_machine(machine: &mut Machine, vm: &str, mebibytes: usize) -> Result<()> {
    let len = mebibytes << 20;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let connect = format!("nc {LOOPBACK} {}", listener.local_addr()?.port());
    let echo = thread::spawn(move || -> Result<String> {
        let mut data = Vec::new();
        listener.accept()?.0.read_to_end(&mut data)?;
        assert_eq!(data.len(), len);
        listener.accept()?.0.write_all(&data)?;
        Ok(format!("{:x}  -\n", Sha256::digest(&data)))
    });
    let source = format!("dd if=/dev/urandom bs=1M count={mebibytes} iflag=fullblock");
    let sent = machine.run(
        vm,
        &format!(
            "rm -f copy; mkfifo copy; sha256sum <copy & {source} | tee copy | {connect}; wait"
        ),
    )?;
    let received = machine.run(vm, &format!("{connect} -e sh -c 'sha256sum >sum'; cat sum"))?;
    assert_eq!([&sent, &received], [&echo.join().unwrap()?; 2]);
    Ok(())
}

fn offloads_and_event_idx_reach_the_guest(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system("window", "trestle-net"))?;
    let features = machine.run("guest", "cat /sys/class/net/eth0/device/features")?;
    // Checksums and TCP segmentation both ways, merged buffers, indirect descriptors, EVENT_IDX.
    for bit in [0, 1, 7, 8, 11, 12, 15, 28, 29] {
        assert_eq!(features.as_bytes()[bit], b'1', "feature {bit}");
    }
    machine.shut_down()
}

fn default_addresses_are_stable_and_differ_between_boards(lab: &Lab) -> Result<()> {
    let address = || {
        let mut machine = lab.boot(&system("window", "trestle-net"))?;
        let address = machine.run("guest", "cat /sys/class/net/eth0/address");
        machine.shut_down().and(address)
    };
    let first = address()?;
    assert_eq!(address()?, first);
    std::fs::remove_dir_all(lab.path("state"))?;
    assert_ne!(address()?, first);
    Ok(())
}
