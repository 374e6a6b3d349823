//! QEMU's command line.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::host::cache::{Cache, key};
use crate::host::files;
use crate::host::process::command;

/// A path as the value of one of QEMU's comma-separated options.
pub fn option_value(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
}

/// QEMU's user-mode network is this /24.
pub const USER_NETWORK: [u8; 3] = [10, 0, 2];
/// Its DHCP server hands out this many addresses in a row, by default from this one.
const LEASES: u8 = 16;
const FIRST_LEASE: u8 = 15;

/// What is plugged into the emulated board.
#[derive(Clone, Debug)]
pub struct Peripherals {
    /// The file that holds the disk.
    pub disk: PathBuf,
    /// The options of `-drive` that name the disk.
    pub drive: String,
    /// The same two for the disk with the system slots, if the system has those.
    pub slots: PathBuf,
    pub slots_drive: String,
    /// The value of `-netdev`, without its id.
    pub network: String,
    pub mac: String,
    pub extra_arguments: Vec<String>,
}

fn drive(file: &Path) -> String {
    format!("file.driver=file,file.filename={},discard=unmap", option_value(file))
}

impl Peripherals {
    /// With QEMU's user-mode network, which needs no privilege and listens on no port.
    pub fn new(disk: &Path, mac: String) -> Self {
        let slots = disk.with_extension("slots");
        Self {
            disk: disk.into(),
            drive: drive(disk),
            slots_drive: drive(&slots),
            slots,
            network: "user".into(),
            mac,
            extra_arguments: Vec::new(),
        }
    }

    /// Moves the addresses that QEMU's DHCP server hands out clear of the `fixed` ones.
    pub fn reserve(&mut self, fixed: &BTreeSet<Ipv4Addr>) -> Result<()> {
        let [a, b, c] = USER_NETWORK;
        let pool = |first| Ipv4Addr::new(a, b, c, first)..Ipv4Addr::new(a, b, c, first + LEASES);
        let mut pools = (FIRST_LEASE..=u8::MAX - LEASES).map(pool);
        let free =
            pools.find(|pool| fixed.range(pool.clone()).next().is_none()).with_context(|| {
                format!("the fixed addresses leave QEMU's DHCP server no {LEASES} in a row")
            })?;
        self.network += &format!(",dhcpstart={}", free.start);
        Ok(())
    }
}

/// The `virt` machine, with its NIC and disk where `images/boards/qemu-virt.toml` has them.
pub fn virt(peripherals: &Peripherals, cores: u8) -> Command {
    let Peripherals { drive, network, mac, extra_arguments, .. } = peripherals;
    let mut qemu = command("qemu-system-aarch64");
    qemu.args(["-nodefaults", "-no-user-config", "-display", "none"]);
    qemu.args(["-machine", "virt,virtualization=on,gic-version=2", "-cpu", "cortex-a53"]);
    qemu.args([
        "-m",
        "2G",
        "-smp",
        &cores.to_string(),
        "-global",
        "virtio-mmio.force-legacy=false",
    ]);
    qemu.args(["-netdev", &format!("{network},id=net")]);
    qemu.args([
        "-device",
        &format!("virtio-net-device,netdev=net,mac={mac},bus=virtio-mmio-bus.0"),
    ]);
    // An error pauses the board before the board sees it, and a `DiskWatch` then ends the run.
    qemu.args(["-drive", &format!("if=none,id=disk,format=raw,werror=stop,rerror=stop,{drive}")]);
    qemu.args(["-device", "virtio-blk-device,drive=disk,bus=virtio-mmio-bus.8"]);
    qemu.args(extra_arguments);
    qemu
}

/// Without it, seL4's cores starve each other on a busy host.
pub const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/qemu-plugin.so"));

pub fn let_waiting_cores_sleep(qemu: &mut Command, cache: &Cache) -> Result<()> {
    const FILE: &str = "plugin.so";
    let name = key("qemu-plugin", [PLUGIN]);
    let entry = cache.entry(&name, |folder| files::write(folder.join(FILE), PLUGIN))?;
    qemu.args(["-plugin", &format!("file={}", option_value(&entry.join(FILE)))]);
    Ok(())
}

/// Adds what `[update]` in `images/boards/qemu-virt.toml` expects.
pub fn boot_from_slots(qemu: &mut Command, flash: &Path, peripherals: &Peripherals) {
    let slots = &peripherals.slots_drive;
    qemu.arg("-bios").arg(flash);
    qemu.args(["-drive", &format!("if=none,id=slots,format=raw,werror=stop,rerror=stop,{slots}")]);
    qemu.args(["-device", "virtio-blk-device,drive=slots,bus=virtio-mmio-bus.24"]);
}

/// Adds what `[power]` there expects.
pub fn add_watchdog(qemu: &mut Command) {
    qemu.args(["-device", "i6300esb,addr=1", "-device", "pvpanic-pci,addr=2"]);
    qemu.args(["-action", "watchdog=reset,panic=shutdown"]);
}

pub fn load_sel4(qemu: &mut Command, image: &Path, address: u64) {
    qemu.args(["-device", &(loader(image, address) + ",cpu-num=0")]);
}

pub fn preload(qemu: &mut Command, file: &Path, address: u64) {
    qemu.args(["-device", &loader(file, address)]);
}

fn loader(file: &Path, address: u64) -> String {
    format!("loader,file={},addr={address:#x},force-raw=on", option_value(file))
}

/// Leaves the NIC's address in memory, as a card's boot script leaves the board's serial number.
pub fn load_serial_number(qemu: &mut Command, mac: &str, fact: u64) {
    let number = format!("0x{}", mac.replace(':', ""));
    for (address, word) in [(fact, "8"), (fact + 8, &number)] {
        qemu.args(["-device", &format!("loader,addr={address:#x},data={word},data-len=8")]);
    }
}
