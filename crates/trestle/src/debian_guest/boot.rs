//! Debian's kernel and U-Boot, and an initrd that mounts the root disk.
//!
//! The kernel's own install scripts would take many minutes of emulation, so their work is done here.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cpio::NewcBuilder;

use crate::build::debian;
use crate::host::cache::{Cache, key, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::host::tools::{self, Tool};
use crate::status::Step;

pub const KERNEL: &str = "vmlinuz";
pub const INITRD: &str = "initrd.img";
pub const U_BOOT: &str = "u-boot.bin";
const MODULES: &str = "lib/modules";

const TOOLS: &[Tool] = &[("depmod", "kmod")];
const PACKAGES: [&str; 3] = ["linux-image-arm64", "u-boot-qemu", "busybox-static"];
const ROOT_DRIVERS: [&str; 4] = ["virtio_mmio", "virtio_blk", "crc32c_generic", "ext4"];
const INIT: &str = include_str!("init.sh");

pub struct BootFiles(PathBuf);

impl BootFiles {
    pub fn get(cache: &Cache) -> Result<Self> {
        let name = key("debian-boot", [&PACKAGES[..], &ROOT_DRIVERS, &[INIT]].concat());
        cache
            .entry(&name, |entry| tools::install(cache, &[TOOLS]).and_then(|()| fill(cache, entry)))
            .map(Self)
    }

    pub fn kernel(&self) -> PathBuf {
        self.0.join(KERNEL)
    }

    pub fn initrd(&self) -> PathBuf {
        self.0.join(INITRD)
    }

    pub fn u_boot(&self) -> PathBuf {
        self.0.join(U_BOOT)
    }

    pub(super) fn modules(&self) -> PathBuf {
        self.0.join(MODULES)
    }

    /// Changes whenever these files would.
    pub(super) fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().display().to_string()
    }
}

fn fill(cache: &Cache, entry: &Path) -> Result<()> {
    let mut step = Step::begin("getting Debian's kernel and U-Boot");
    let root = entry.join("root");
    debian::extract(cache, debian::BOARD_ARCHITECTURE, &PACKAGES, &root, &mut step)?;
    fs::create_dir(entry.join("lib"))?;
    fs::rename(root.join("usr").join(MODULES), entry.join(MODULES))?;
    let release = fs::read_dir(entry.join(MODULES))?.next().context("the kernel has no modules")?;
    let release = release?.file_name().display().to_string();
    fs::rename(root.join(format!("boot/vmlinuz-{release}")), entry.join(KERNEL))?;
    fs::rename(root.join("usr/lib/u-boot/qemu_arm64/u-boot.bin"), entry.join(U_BOOT))?;
    command("depmod").arg("--basedir").arg(entry).arg(&release).run_in(&mut step)?;

    let mut files = vec![
        ("init".into(), INIT.into()),
        ("bin/busybox".into(), fs::read(root.join("usr/bin/busybox"))?),
    ];
    for (order, module) in root_modules(entry, &release)?.iter().enumerate() {
        let unpacked = command("xz").args(["--decompress", "--stdout"]).arg(module).output()?;
        anyhow::ensure!(unpacked.status.success(), "cannot unpack {module}");
        files.push((format!("modules/{order:02}.ko"), unpacked.stdout));
    }
    fs::write(entry.join(INITRD), archive(files)?)?;
    remove_folder(&root)
}

/// The files of [`ROOT_DRIVERS`] and of what they need, in the order of loading.
fn root_modules(base: &Path, release: &str) -> Result<Vec<String>> {
    let mut modprobe = command("modprobe");
    modprobe.args(["--config", "/dev/null", "--show-depends", "--all", "--set-version", release]);
    let listing = modprobe.arg("--dirname").arg(base).args(ROOT_DRIVERS).read()?;
    let mut modules = Vec::new();
    for module in listing.lines().filter_map(|line| line.trim().strip_prefix("insmod ")) {
        if !modules.iter().any(|known| known == module) {
            modules.push(module.to_owned());
        }
    }
    Ok(modules)
}

fn archive(files: Vec<(String, Vec<u8>)>) -> Result<Vec<u8>> {
    let entry =
        |name: &str, mode, contents| (NewcBuilder::new(name).mode(mode), Cursor::new(contents));
    let folders = ["bin", "modules"].map(|name| entry(name, 0o040_755, Vec::new()));
    let shell = entry("bin/sh", 0o120_777, "busybox".into());
    let files = files.into_iter().map(|(name, contents)| entry(&name, 0o100_755, contents));
    Ok(cpio::write_cpio(folders.into_iter().chain([shell]).chain(files), Vec::new())?)
}
