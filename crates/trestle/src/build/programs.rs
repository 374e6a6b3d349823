//! Cross-building Trestle's Rust programs.

use std::fs;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;

use super::inputs::{self, Input};
use super::sources;
use crate::host::cache::{Cache, key, shipped};
use crate::host::process::{CommandOutcome, command};
use crate::host::tools::{self, LINUX_TARGET, PD_TARGET};
use crate::status::Step;

const LINUX_PACKAGES: [&str; 7] =
    ["trestlectl", "irq-latency", "trestle-init", "vhost-bridge", "backends", "kvm-vmm", "store"];
const LINUX_PROGRAMS: [&str; 11] = [
    "trestle-relay",
    "trestlectl",
    "trestle-disk",
    "irq-latency",
    "trestle-init",
    "vhost-bridge",
    "trestle-net",
    "trestle-block",
    "trestle-folder",
    "trestle-backend",
    "kvm-vmm",
];
/// A change under these does not change any program.
const HOST_ONLY: [&str; 8] = [
    "benches/micro/",
    "benches/system/",
    "crates/qemu-plugin/",
    "crates/system-plan/",
    "crates/trestle/",
    "images/",
    "tests/",
    "xtask/",
];

pub struct Programs(PathBuf);

impl Programs {
    fn entry_name() -> String {
        static NAME: OnceLock<String> = OnceLock::new();
        let inputs = sources::under("").filter(|(path, _)| {
            !path.contains("/tests/") && !HOST_ONLY.iter().any(|folder| path.starts_with(folder))
        });
        NAME.get_or_init(|| key("programs", sources::hash_inputs(inputs))).clone()
    }

    /// A release archive has them beside the tool.
    pub fn shipped() -> Option<Self> {
        shipped(&Self::entry_name()).map(Self)
    }

    pub fn get(cache: &Cache) -> Result<Self> {
        let entry = cache.entry(&Self::entry_name(), |entry| {
            let (workshop, _lock) = cache.workshop("board-build")?;
            // Cargo goes by the files' times, so no other sources may be built into this target.
            let folder = workshop.join("sources");
            sources::mirror(sources::under(""), &folder)?;
            tools::install_rust_targets(&workshop, &tools::BOARD_TARGETS)?;
            let mut step = Step::begin("building Trestle's programs for the board");
            let builds: [(_, &[_], &[_]); 2] = [
                (PD_TARGET, &["pds"], &system_plan::emit::microkit::PROGRAMS),
                (LINUX_TARGET, &LINUX_PACKAGES, &LINUX_PROGRAMS),
            ];
            let in_folder = |program| {
                let mut command = command(program);
                command.current_dir(&folder);
                command
            };
            let mut inputs = vec![Input::rust(in_folder("rustc"))?];
            // Rust's own linker, so that no C library for the target is needed. Panic messages
            // name the same files on every machine.
            let flags = format!(
                "-Clinker=rust-lld\x1f--remap-path-prefix={}=cargo",
                tools::cargo_home()?.display()
            );
            for (target, packages, programs) in builds {
                let cargo = |subcommand| {
                    let mut cargo = in_folder("cargo");
                    cargo.args([subcommand, "--target", target]);
                    cargo.args(packages.iter().map(|package| format!("--package={package}")));
                    cargo.arg(if target == PD_TARGET {
                        "--features=sel4"
                    } else {
                        "--features=arm64"
                    });
                    cargo
                };
                let mut build = cargo("build");
                build.args(["--locked", "--profile=board", "--target-dir=../target"]);
                build.env("CARGO_ENCODED_RUSTFLAGS", &flags).run_in(&mut step)?;
                inputs.extend(Input::libraries(&mut cargo("tree"))?);
                let built = workshop.join("target").join(target).join("board");
                programs
                    .iter()
                    .try_for_each(|name| fs::copy(built.join(name), entry.join(name)).map(drop))?;
            }
            inputs::record(entry, &inputs)
        });
        entry.map(Self)
    }

    pub fn folder(&self) -> &PathBuf {
        &self.0
    }
}
