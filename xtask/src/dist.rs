//! `cargo xtask dist`: an archive of the tool whose user builds neither Rust nor Linux.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use system_plan::device_type::DeviceType;
use system_plan::emit::root::OTHER_DRIVERS;
use system_plan::system::Profile;
use system_plan::{Board, Software};
use trestle::build::Builder;
use trestle::build::linux::{Linux, Options};
use trestle::host::cache::{Cache, SHIPPED_FOLDER, remove_folder};
use trestle::host::process::{CommandOutcome, command};
use trestle::host::tools;

pub fn run() -> Result<u8> {
    let prebuilt = prebuilt_entries(&Builder::new(Cache::open()?)?)?;
    // Static, so that it runs on older distributions than the one that built it.
    let target = format!("{ARCH}-unknown-linux-musl");
    tools::install_rust_targets(crate::workspace(), &[&target])?;
    let build = crate::workspace().join("target");
    let mut cargo = crate::cargo();
    cargo.args([
        "build",
        "--release",
        "--locked",
        "--package=trestle",
        "--target",
        &target,
        "--target-dir",
    ]);
    ensure!(cargo.arg(&build).status()?.success(), "the tool did not build");

    let name = format!("trestle-{}-{ARCH}-linux", env!("CARGO_PKG_VERSION"));
    let (dist, archive) = (build.join("dist"), format!("{name}.tar.gz"));
    let folder = dist.join(&name);
    remove_folder(&folder)?;
    fs::create_dir_all(&folder)?;
    fs::copy(build.join(target).join("release/trestle"), folder.join("trestle"))?;
    fs::create_dir(folder.join(SHIPPED_FOLDER))?;
    command("cp").arg("-r").args(prebuilt).arg(folder.join(SHIPPED_FOLDER)).read()?;
    let manual = ["README.md", "docs", "images"];
    command("cp").current_dir(crate::workspace()).arg("-r").args(manual).arg(&folder).read()?;
    command("tar")
        .current_dir(&dist)
        .args(["--owner=0", "--group=0", "-czf", &archive, &name])
        .read()?;
    println!("{}", dist.join(archive).display());
    Ok(0)
}

/// The board's programs, the standard kernel with every stock driver, and each board's minimal kernel.
fn prebuilt_entries(builder: &Builder) -> Result<BTreeSet<PathBuf>> {
    let types = DeviceType::names().filter_map(DeviceType::named);
    let mut standard = Software::default();
    types.for_each(|it| {
        [it.drivers.guest, it.drivers.service].iter().for_each(|it| standard.add_drivers(it))
    });
    OTHER_DRIVERS.iter().for_each(|lines| standard.add_drivers(lines));
    let minimal = Board::all().map(|board| Software {
        profile: Profile::Minimal,
        board_kernel_config: board.kernel_config,
        ..Software::default()
    });
    let mut entries =
        BTreeSet::from([builder.programs.folder().clone(), Options::entry(&builder.cache)?]);
    for software in minimal.chain([standard]) {
        let (linux, modules) = Linux::for_software(&builder.cache, &software)?;
        entries.extend(modules.folders.into_iter().chain([linux.folder]));
    }
    Ok(entries)
}
