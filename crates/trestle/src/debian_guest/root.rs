//! Debian's root disk. The packages are unpacked here, and their arm64 install scripts run in QEMU.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mbrman::{BOOT_ACTIVE, CHS, MBR, MBRPartitionEntry};

use super::ROOT_DISK;
use super::boot::{BootFiles, INITRD, KERNEL};
use crate::build::{Builder, debian, installer};
use crate::host::cache::{Cache, key, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::status::Step;

/// Debian's essential packages, and then what a server needs.
const BASE_SYSTEM: &str = "base-files base-passwd bash bsdutils coreutils dash debianutils \
    diffutils dpkg findutils grep gzip hostname init-system-helpers libc-bin ncurses-base \
    ncurses-bin perl-base sed sysvinit-utils tar util-linux \
    apt dbus e2fsprogs iproute2 kmod login mawk mount openssh-server passwd systemd-resolved \
    systemd-sysv udev";
const CONFIGURE: &str = include_str!("configure.sh");

const SECTOR: u32 = 512;
const DISK_SECTORS: u32 = (2 << 30) / SECTOR;
/// U-Boot looks for a boot menu only in a partition.
const FIRST_SECTOR: u32 = 2048;
const LINUX_PARTITION: u8 = 0x83;

fn boot_menu() -> String {
    // U-Boot replaces the command line in the VMM's device tree with this one.
    let cmdline = vm_config::with_panic_words("console=ttyAMA0 quiet");
    format!("label debian\nlinux /boot/{KERNEL}\ninitrd /boot/{INITRD}\nappend {cmdline}\n")
}

pub fn disk(builder: &Builder, boot: &BootFiles, added: &[String]) -> Result<PathBuf> {
    let packages = BASE_SYSTEM.split(' ').chain(added.iter().map(String::as_str));
    let packages = Vec::from_iter(BTreeSet::from_iter(packages));
    let name =
        key("debian-root", [&packages[..], &[CONFIGURE, &boot_menu(), &boot.name()]].concat());
    let entry = builder.cache.entry(&name, |entry| {
        let mut step = Step::begin("installing Debian, which takes a few minutes the first time");
        let (tree, disk) = (entry.join("tree"), entry.join(ROOT_DISK));
        unpack(&builder.cache, &packages, boot, &tree, &mut step)?;
        format(&tree, &disk, &mut step)?;
        remove_folder(&tree)?;
        installer::run(&builder.cache, &disk, "/dev/vda1", &mut step)
    })?;
    Ok(entry.join(ROOT_DISK))
}

fn unpack(
    cache: &Cache,
    packages: &[&str],
    boot: &BootFiles,
    tree: &Path,
    step: &mut Step,
) -> Result<()> {
    debian::extract(cache, debian::BOARD_ARCHITECTURE, packages, tree, step)?;
    remove_folder(&tree.join("var/lib/apt/lists"))?;
    fs::create_dir_all(tree.join("boot/extlinux"))?;
    fs::write(tree.join("boot/extlinux/extlinux.conf"), boot_menu())?;
    fs::copy(boot.kernel(), tree.join("boot").join(KERNEL))?;
    fs::copy(boot.initrd(), tree.join("boot").join(INITRD))?;
    command("cp").arg("--archive").arg(boot.modules()).arg(tree.join("usr/lib")).run_in(step)?;
    fs::write(tree.join(installer::SCRIPT), CONFIGURE)?;
    Ok(fs::set_permissions(tree.join(installer::SCRIPT), fs::Permissions::from_mode(0o755))?)
}

fn format(tree: &Path, disk: &Path, step: &mut Step) -> Result<()> {
    let mut file = File::create_new(disk)?;
    file.set_len(u64::from(DISK_SECTORS) * u64::from(SECTOR))?;
    let sectors = DISK_SECTORS - FIRST_SECTOR;
    let mut table = MBR::new_from(&mut file, SECTOR, *b"debi")?;
    table[1] = MBRPartitionEntry {
        boot: BOOT_ACTIVE,
        first_chs: CHS::empty(),
        sys: LINUX_PARTITION,
        last_chs: CHS::empty(),
        starting_lba: FIRST_SECTOR,
        sectors,
    };
    table.write_into(&mut file)?;
    let options = format!("offset={},lazy_itable_init=0,root_owner=0:0", FIRST_SECTOR * SECTOR);
    let mut mke2fs = command("mke2fs");
    mke2fs.args(["-F", "-t", "ext4", "-b", "4096", "-L", "debian", "-E", &options, "-d"]);
    mke2fs.arg(tree).arg(disk).arg(format!("{}k", sectors * SECTOR / 1024)).run_in(step)
}
