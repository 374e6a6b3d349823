//! Cross-building other people's programs from crates.io, against Debian's C library.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::{Context, Result};
use system_plan::Crate;

use super::debian;
use super::inputs::{self, Input};
use crate::host::cache::{Cache, key, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::host::tools;
use crate::status::Step;

const TARGET: &str = "aarch64-unknown-linux-gnu";
/// Most dependencies only parse arguments and format logs, and optimising them would take most of
/// the build's time. Those that move data are optimised.
const PROFILE: [&str; 7] = [
    "opt-level=2",
    "strip=true",
    "package.'*'.opt-level=0",
    "package.vhost-user-backend.opt-level=2",
    "package.virtio-queue.opt-level=2",
    "package.virtio-vsock.opt-level=2",
    "package.vm-memory.opt-level=2",
];

/// Returns the folder that has the crate's programs.
pub fn programs(cache: &Cache, wanted: &Crate) -> Result<PathBuf> {
    let Crate { name, version, features } = wanted;
    let features = features.join(",");
    let inputs = [name, version, &features, &PROFILE.join(",")];
    let entry = cache.entry(&key("crate", inputs), |entry| {
        let libraries = debian::sysroot(cache)?;
        let (workshop, _lock) = cache.workshop("crates-build")?;
        tools::install_rust_targets(&workshop, &[TARGET])?;
        // Under one name for every crate, or Cargo would see new flags and compile everything again.
        let sysroot = workshop.join("sysroot");
        remove_folder(&sysroot)?;
        symlink(libraries, &sysroot)?;
        let root = sysroot.display();
        let libraries = format!("{root}/{}", debian::LIBRARIES);
        let flags = [
            "-Clinker=aarch64-linux-gnu-gcc".into(),
            format!("-Clink-arg=--sysroot={root}"),
            format!("-Clink-arg=-B{libraries}"),
        ];

        let mut step = Step::begin(format_args!("building {name} {version} for the board"));
        let mut cargo = command("cargo");
        cargo.current_dir(&workshop).args(["install", "--locked", "--no-track"]);
        cargo.args(["--target-dir=target", "--target", TARGET, "--root"]).arg(entry);
        cargo.args(PROFILE.map(|setting| format!("--config=profile.release.{setting}")));
        cargo.args(["--no-default-features", &format!("--features={features}")]);
        cargo.args([&format!("--version=={version}"), "--", name]);
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        cargo.run_in(&mut step).with_context(|| format!("cannot build {name} {version}"))
    })?;
    Ok(entry.join("bin"))
}

/// The crate, and the libraries that its own lock file has it link.
pub fn inputs(cache: &Cache, Crate { name, version, features, .. }: &Crate) -> Result<Vec<Input>> {
    let features = features.join(",");
    let entry = cache.entry(&key("crate-inputs", [name, version, &features]), |entry| {
        // Asking about it also downloads it.
        let facts = command("cargo")
            .current_dir(entry)
            .args(["info", "--color=never", &format!("{name}@{version}")])
            .read()?;
        let licences =
            facts.lines().find_map(|line| line.strip_prefix("license: ")).unwrap_or_default();
        let registries = std::fs::read_dir(tools::cargo_home()?.join("registry/src"))?.flatten();
        let mut manifests =
            registries.map(|it| it.path().join(format!("{name}-{version}/Cargo.toml")));
        let mut tree = command("cargo");
        tree.current_dir(entry).args([
            "tree",
            "--target",
            TARGET,
            "--no-default-features",
            &format!("--features={features}"),
        ]);
        tree.arg("--manifest-path")
            .arg(manifests.find(|it| it.exists()).context("Cargo has not kept its source")?);
        let own = Input::new([name, version, licences, &format!("crates.io: {name} {version}")]);
        inputs::record(entry, &[Input::libraries(&mut tree)?, vec![own]].concat())
    })?;
    inputs::recorded(&entry)
}
