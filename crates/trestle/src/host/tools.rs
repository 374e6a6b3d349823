//! The system packages and Rust targets that a build needs, and installing them.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::cache::Cache;
use super::process::{CommandOutcome, command, find};
use crate::status::Step;

/// A program or an absolute path, and the Debian or Ubuntu package that has it.
pub type Tool = (&'static str, &'static str);

pub const BUILD_TOOLS: &[Tool] = &[
    ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
    ("bc", "bc"),
    ("bison", "bison"),
    ("flex", "flex"),
    ("gcc", "gcc"),
    ("/usr/include/stdio.h", "libc6-dev"),
    ("gpg", "gpg"),
    ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
    ("make", "make"),
    ("mke2fs", "e2fsprogs"),
    ("mksquashfs", "squashfs-tools"),
    ("mmdebstrap", "mmdebstrap"),
    XZ,
];
pub const DOWNLOAD_TOOLS: &[Tool] =
    &[("curl", "curl"), ("/etc/ssl/certs/ca-certificates.crt", "ca-certificates")];
pub const RUN_TOOLS: &[Tool] = &[("qemu-system-aarch64", "qemu-system-arm")];

pub const QEMU_IMG: Tool = ("qemu-img", "qemu-utils");
pub const BZIP2: Tool = ("bzip2", "bzip2");
pub const XZ: Tool = ("xz", "xz-utils");
pub const ZSTD: Tool = ("zstd", "zstd");

pub const PD_TARGET: &str = "aarch64-unknown-none-softfloat";
pub const LINUX_TARGET: &str = "aarch64-unknown-linux-musl";

pub const BOARD_TARGETS: [&str; 2] = [PD_TARGET, LINUX_TARGET];

pub fn missing_packages(tools: &[&[Tool]]) -> Vec<&'static str> {
    let missing = tools.concat().into_iter().filter(|(name, _)| find(name).is_none());
    missing.map(|(_, package)| package).collect()
}

pub fn install_command(packages: &[&str]) -> String {
    format!(
        "sudo apt-get update && sudo apt-get install --no-install-recommends {}",
        packages.join(" ")
    )
}

/// Root just installs. Anyone else is asked first, or told what to run if nobody can answer.
pub fn install(cache: &Cache, tools: &[&[Tool]]) -> Result<()> {
    if missing_packages(tools).is_empty() {
        return Ok(());
    }
    let _lock = cache.lock("system-packages")?;
    let packages = missing_packages(tools);
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    ensure!(find("apt-get").is_some(), "this machine has no apt-get; install your system's {list}");
    let is_root = nix::unistd::geteuid().is_root();
    if !is_root {
        if !agrees(&format!("install {list} with sudo?"))? {
            bail!("packages are missing; install them with\n    {}", install_command(&packages));
        }
        ensure!(command("sudo").arg("--validate").status()?.success(), "sudo refused");
    }
    let mut step = Step::begin(format_args!("installing {list}"));
    let apt = || {
        let mut apt = command(if is_root { "env" } else { "sudo" });
        apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=600"]);
        apt
    };
    // One unreachable source fails an update, but need not fail the install.
    let updated = apt().arg("update").run_in(&mut step);
    let installed = apt()
        .args(["install", "--yes", "--no-install-recommends"])
        .args(packages)
        .run_in(&mut step);
    installed.or_else(|error| updated.and(Err(error)))
}

/// A command for a tool that few systems need, which is installed now if it is missing.
pub fn on_need(tool: Tool, step: &Step) -> Result<Command> {
    if find(tool.0).is_none() {
        step.suspend(|| install(&Cache::open()?, &[&[tool]]))?;
    }
    Ok(command(tool.0))
}

fn agrees(question: &str) -> Result<bool> {
    if !std::io::stdin().is_terminal() || !std::io::stderr().is_terminal() {
        return Ok(false);
    }
    write!(std::io::stderr(), "trestle: {question} [Y/n] ")?;
    let mut answer = String::new();
    let answered = std::io::stdin().read_line(&mut answer)? != 0;
    Ok(answered && ["", "y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// Of the toolchain that applies in `folder`.
pub fn missing_rust_targets<'a>(folder: &Path, targets: &[&'a str]) -> Result<Vec<&'a str>> {
    let sysroot = command("rustc").current_dir(folder).args(["--print", "sysroot"]).read();
    let sysroot =
        sysroot.context("Rust is needed to build for the board; install it with rustup")?;
    let libraries = Path::new(sysroot.trim()).join("lib/rustlib");
    Ok(targets.iter().copied().filter(|target| !libraries.join(target).exists()).collect())
}

pub fn install_rust_targets(folder: &Path, targets: &[&str]) -> Result<()> {
    let targets = missing_rust_targets(folder, targets)?;
    if targets.is_empty() {
        return Ok(());
    }
    let mut step = Step::begin(format_args!("adding the Rust targets {}", targets.join(" and ")));
    command("rustup").current_dir(folder).args(["target", "add"]).args(targets).run_in(&mut step)
}

pub fn cargo_home() -> Result<PathBuf> {
    let named = std::env::var_os("CARGO_HOME").map(PathBuf::from);
    named.or_else(|| Some(std::env::home_dir()?.join(".cargo"))).context("HOME is not set")
}
