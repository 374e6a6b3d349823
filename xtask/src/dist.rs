//! `cargo xtask dist`: an archive of the tool that needs no Rust on its user's machine.

use std::env::consts::ARCH;
use std::fs;

use anyhow::{Result, ensure};
use trestle::build::programs::Programs;
use trestle::host::cache::{Cache, remove_folder};
use trestle::host::process::{CommandOutcome, command};
use trestle::host::tools;

pub fn run() -> Result<u8> {
    let programs = Programs::get(&Cache::open()?)?;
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
    command("cp").arg("-r").arg(programs.folder()).arg(&folder).read()?;
    let manual = ["README.md", "docs", "images"];
    command("cp").current_dir(crate::workspace()).arg("-r").args(manual).arg(&folder).read()?;
    command("tar")
        .current_dir(&dist)
        .args(["--owner=0", "--group=0", "-czf", &archive, &name])
        .read()?;
    println!("{}", dist.join(archive).display());
    Ok(0)
}
