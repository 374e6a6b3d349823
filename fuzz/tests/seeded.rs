//! Each harness, on the same random input every time.

use std::fs;
use std::path::Path;

use harnesses::{block, folder, net, relay, scsi, system_file, transport, vm, vsock};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..most)
}

fn seeds() -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folders = ["../images/examples", "../images/systems", "seeds"];
    let files = folders.iter().flat_map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let mut paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|it| it == "toml"));
    paths.sort();
    paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}

/// A seed, with a few lines of others put into it.
fn spliced() -> impl Strategy<Value = String> {
    let seeds = seeds();
    let lines: Vec<_> = seeds.iter().flat_map(|seed| seed.lines()).map(String::from).collect();
    (select(seeds), vec((any::<Index>(), select(lines)), 0..4)).prop_map(|(seed, insertions)| {
        let mut lines: Vec<_> = seed.lines().collect();
        insertions.iter().for_each(|(at, line)| lines.insert(at.index(lines.len()), line));
        lines.join("\n")
    })
}

#[test]
fn every_seed_gets_as_far_as_a_plan() {
    seeds().iter().for_each(|seed| assert_ne!(system_file::plans(seed.as_bytes()), 0, "{seed}"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 200,
        ..Default::default()
    })]

    #[test]
    fn the_vmm_withstands_its_guest_bridge_and_manager(bytes in bytes(2000)) {
        vm::run(&bytes);
    }

    #[test]
    fn the_transport_withstands_its_driver_and_its_peer(bytes in bytes(1500)) {
        transport::run(&bytes);
    }

    #[test]
    fn the_block_backend_withstands_its_driver(bytes in bytes(500)) {
        block::run(&bytes);
    }

    #[test]
    #[ignore = "needs root and a loop device"]
    fn the_folder_backend_withstands_its_driver(bytes in bytes(8000)) {
        folder::run(&bytes);
    }

    #[test]
    fn the_net_backend_withstands_its_driver(bytes in bytes(500)) {
        net::run(&bytes);
    }

    #[test]
    fn the_scsi_backend_withstands_its_driver(bytes in bytes(1000)) {
        scsi::run(&bytes);
    }

    #[test]
    fn the_vsock_backend_withstands_its_driver_and_its_sockets(bytes in bytes(2000)) {
        vsock::run(&bytes);
    }

    #[test]
    fn the_relay_withstands_its_driver(bytes in bytes(500)) {
        relay::run(&bytes);
    }

    #[test]
    fn a_system_file_is_refused_or_gives_a_sound_plan(text in spliced()) {
        system_file::run(text.as_bytes());
    }
}
