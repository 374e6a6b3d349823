//! What goes inside each built-in VM.

use std::collections::{BTreeMap, BTreeSet};

use service_manifest::{Argv, Init};
use vm_config::VmConfig;

use crate::Plan;
use crate::system::{Address, DeviceKind};

pub(crate) const DATA: &str = "/data";
pub(crate) const BRIDGE: &str = "br0";
const DHCP_SCRIPT: &str = "/etc/trestle/dhcp-event";
const DHCP_SERVER_CONFIG: &str = "/etc/trestle/udhcpd.conf";
/// A panic ends in a warm reset, which tells it from a reboot.
pub const BUILT_IN_CMDLINE: &str = "console=ttyAMA0 quiet panic=-1 reboot=panic_warm";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hypervisor {
    Sel4,
    Kvm,
}

impl std::fmt::Display for Hypervisor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            Self::Sel4 => "seL4",
            Self::Kvm => "KVM",
        })
    }
}

/// Who may use the serial line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The user's own emulator: every built-in VM has a shell and an agent.
    Open,
    /// An image to hand on: only VMs with `shell = true` do.
    AsDeclared,
}

/// Trestle's programs for the inside of a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    Bridge,
    Net,
    Block,
    Module,
    KvmVmm,
    Card,
}

impl Program {
    pub fn path(self) -> &'static str {
        match self {
            Self::Bridge => "/usr/bin/vhost-bridge",
            Self::Net => "/usr/bin/trestle-net",
            Self::Block => "/usr/bin/trestle-block",
            Self::KvmVmm => "/usr/bin/kvm-vmm",
            Self::Card => "/usr/bin/trestle-card",
            Self::Module => "/usr/lib/modules/sel4-virt.ko",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Software {
    pub packages: BTreeSet<String>,
    pub programs: BTreeSet<Program>,
    /// By path. Those that start with `#!` are executable.
    pub files: BTreeMap<String, Vec<u8>>,
    pub init: Init,
    /// Lines to add to the built-in kernel's configuration.
    pub kernel_config: BTreeSet<String>,
    pub crates: BTreeSet<Crate>,
}

/// A program from crates.io, which is built unmodified and installed in `/usr/bin`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Crate {
    pub name: String,
    pub version: String,
    /// In place of its default ones.
    pub features: Vec<String>,
    /// Debian's packages of the libraries and headers that it is built against.
    pub build_packages: Vec<String>,
}

pub(crate) fn argv<const N: usize>(words: [&str; N]) -> Argv {
    words.map(String::from).into()
}

impl Software {
    /// A VM with BusyBox and no devices.
    pub fn bare(hostname: &str) -> Self {
        let mut software = Self::default();
        software.init.hostname = hostname.into();
        software.packages.insert("busybox".into());
        software.write("/etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/:\n");
        software.write("/etc/group", "root:x:0:\nnogroup:x:65534:\n");
        software.write("/etc/hosts", format!("127.0.0.1 localhost {hostname}\n::1 localhost\n"));
        software.write(DHCP_SCRIPT, include_str!("../../../images/rootfs/dhcp-event"));
        // Or an idle VM wakes twice a second to look for memory to compact.
        software.set("/proc/sys/vm/compaction_proactiveness", "0");
        software.init.setup.push(argv(["ip", "link", "set", "lo", "up"]));
        software
    }

    pub fn write(&mut self, path: &str, contents: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), contents.into());
    }

    /// Writes to a file in `/sys` or `/proc` at start-up.
    pub fn set(&mut self, file: &str, value: &str) {
        self.init.settings.push((file.into(), value.into()));
    }

    /// The guests count and merge their own requests, so a disk that serves them need not.
    pub fn streamline_disk(&mut self, disk: &str) {
        let queue = disk.replace("/dev/", "/sys/block/") + "/queue";
        self.set(&format!("{queue}/iostats"), "0");
        self.set(&format!("{queue}/nomerges"), "1");
    }

    /// Brings an interface up with this address.
    pub fn configure(&mut self, interface: &str, address: Address) {
        if address == Address::Dhcp {
            return self.ask_for_address(interface);
        }
        self.init.setup.push(argv(["ip", "link", "set", interface, "up"]));
        if let Address::Static(host, prefix) = address {
            self.init.setup.push(argv([
                "ip",
                "address",
                "add",
                &format!("{host}/{prefix}"),
                "dev",
                interface,
            ]));
        }
    }

    fn ask_for_address(&mut self, interface: &str) {
        let retries = ["-T", "1", "-t", "5", "-A", "5"];
        let client = argv(["udhcpc", "-f", "-i", interface, "-s", DHCP_SCRIPT]);
        self.init.daemons.push([client, argv(retries)].concat());
        self.init.awaited.push(format!("/run/lease-{interface}"));
    }

    /// Without an uplink nobody else would, so the service VM hands out addresses.
    fn serve_addresses(&mut self, subnet: usize) {
        let third = 100 + subnet.to_le_bytes()[0];
        let net = format!("192.168.{third}");
        let range = format!("start {net}.10\nend {net}.250\noption subnet 255.255.255.0\n");
        self.write(
            DHCP_SERVER_CONFIG,
            format!("interface {BRIDGE}\nlease_file /run/leases\n{range}"),
        );
        self.configure(BRIDGE, Address::Static([192, 168, third, 1].into(), 24));
        // Nothing else is on this network, so there is no need to wait for ARP replies.
        self.init.daemons.push(argv(["udhcpd", "-f", "-a", "1", DHCP_SERVER_CONFIG]));
    }
}

impl Plan {
    fn is_open(&self, vm: usize, access: Access) -> bool {
        let vm = &self.system.vms[vm];
        vm.own.is_none() && (vm.shell || access == Access::Open)
    }

    /// All that a VM's VMM is told about it.
    pub fn vm_config(&self, index: usize, access: Access) -> VmConfig {
        let vm = &self.system.vms[index];
        let cmdline = match &vm.own {
            Some(_) => vm.cmdline.clone().unwrap_or("console=ttyAMA0".into()),
            None => {
                let added = self.hardware(index).map(|device| &device.cmdline).chain([&vm.cmdline]);
                added.flatten().fold(BUILT_IN_CMDLINE.into(), |line, more| format!("{line} {more}"))
            }
        };
        VmConfig {
            cmdline,
            has_agent: self.is_open(index, access),
            ..self.vms[index].config.clone()
        }
    }

    /// None for a guest with its own kernel.
    pub fn software(&self, index: usize, access: Access) -> Option<Software> {
        let vm = Some(&self.system.vms[index]).filter(|vm| vm.own.is_none())?;
        let mut software = self.common_software(index, access);
        if vm.is_service {
            self.add_service(index, &mut software);
            self.add_bridge(index, &mut software);
        } else {
            let virtual_nics = vm.devices.iter().filter_map(|device| match &device.kind {
                DeviceKind::Net(nic) => Some(nic.address),
                _ => None,
            });
            let real_nics = self.hardware(index).filter(|device| device.interface.is_some());
            for (number, address) in
                virtual_nics.chain(real_nics.map(|_| Address::Dhcp)).enumerate()
            {
                software.configure(&format!("eth{number}"), address);
            }
            for device in &vm.devices {
                if let DeviceKind::Daemon(daemon) = &device.kind {
                    software.add_driver(daemon);
                }
            }
        }
        Some(software)
    }

    pub(crate) fn common_software(&self, index: usize, access: Access) -> Software {
        let mut software = Software::bare(self.name(index));
        software.packages.extend(self.system.vms[index].packages.iter().cloned());
        software.files.extend(self.system.vms[index].files.clone());
        software.init.shell = self.is_open(index, access);
        software.init.agent = software.init.shell.then(|| "/dev/ttyAMA1".into());
        software
    }

    /// The disk, the network and the backends.
    pub(crate) fn add_service(&self, index: usize, software: &mut Software) {
        if let Some(disk) = self.hardware(index).find_map(|device| device.disk.as_deref()) {
            if self.board.card.is_some() {
                software.programs.insert(Program::Card);
                software.init.setup.push(argv([Program::Card.path(), disk, DATA]));
            } else {
                software.init.setup.push(argv([
                    "mount",
                    "-t",
                    "ext4",
                    "-o",
                    "noatime,lazytime",
                    disk,
                    DATA,
                ]));
            }
            software.init.mounts.push(DATA.into());
            software.streamline_disk(disk);
        }
        software.init.setup.push(argv(["ip", "link", "add", BRIDGE, "type", "bridge"]));
        if let Some(nic) = self.uplink(index) {
            software.init.setup.push(argv(["ip", "link", "set", nic, "master", BRIDGE, "up"]));
        }
        match self.system.vms[index].address {
            Address::Dhcp if self.uplink(index).is_none() => software.serve_addresses(index),
            address => software.configure(BRIDGE, address),
        }

        self.add_backends(index, software);
    }

    pub(crate) fn uplink(&self, service: usize) -> Option<&str> {
        self.hardware(service).find_map(|device| device.interface.as_deref())
    }
}
