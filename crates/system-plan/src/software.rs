//! What goes inside each built-in VM.

use std::collections::{BTreeMap, BTreeSet};

use service_manifest::{Argv, Init, Step};
use vm_config::VmConfig;

use crate::Plan;
use crate::networks::DHCP_SCRIPT;
use crate::system::{Profile, extended_kernel};

pub(crate) const DATA: &str = "/data";
const UIO_CMDLINE: &str = "uio_pdrv_genirq.of_id=generic-uio";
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
    Relay,
    Module,
    KvmVmm,
    Card,
    Control,
}

impl Program {
    pub fn path(self) -> &'static str {
        match self {
            Self::Bridge => "/usr/bin/vhost-bridge",
            Self::Net => "/usr/bin/trestle-net",
            Self::Block => "/usr/bin/trestle-block",
            Self::Relay => "/usr/bin/trestle-relay",
            Self::KvmVmm => "/usr/bin/kvm-vmm",
            Self::Card => "/usr/bin/trestle-card",
            Self::Control => "/usr/bin/trestlectl",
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
    pub profile: Profile,
    /// The file in `images/linux` that has the board's drivers.
    pub board_kernel_config: Option<String>,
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
    /// A VM with no program but its init, and no devices.
    fn empty(hostname: &str) -> Self {
        let mut software = Self::default();
        software.init.hostname = hostname.into();
        software.write("/etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/:\n");
        software.write("/etc/group", "root:x:0:\nnogroup:x:65534:\n");
        software.write("/etc/hosts", format!("127.0.0.1 localhost {hostname}\n::1 localhost\n"));
        software.init.setup.push(Step::BringUp("lo".into()));
        software
    }

    /// The same, with BusyBox.
    pub fn bare(hostname: &str) -> Self {
        let mut software = Self::empty(hostname);
        software.packages.insert("busybox".into());
        software.init.setup.push(Step::Run(argv(["busybox", "--install", "-s"])));
        software.write(DHCP_SCRIPT, include_str!("../../../images/rootfs/dhcp-event"));
        // Or an idle VM wakes twice a second to look for memory to compact.
        software.set("/proc/sys/vm/compaction_proactiveness", "0");
        software
    }

    pub fn write(&mut self, path: &str, contents: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), contents.into());
    }

    /// Writes to a file in `/sys` or `/proc` at start-up.
    pub fn set(&mut self, file: &str, value: &str) {
        self.init.setup.push(Step::Write { file: file.into(), value: value.into() });
    }

    /// The guests count and merge their own requests, so a disk that serves them need not.
    pub fn streamline_disk(&mut self, disk: &str) {
        let queue = disk.replace("/dev/", "/sys/block/") + "/queue";
        self.set(&format!("{queue}/iostats"), "0");
        self.set(&format!("{queue}/nomerges"), "1");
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
            Some(_) => vm.cmdline.clone().unwrap_or(service_manifest::DEFAULT_CMDLINE.into()),
            None => {
                let uio = (!vm.regions.is_empty()).then(|| UIO_CMDLINE.to_owned());
                let added =
                    self.hardware(index).map(|device| &device.cmdline).chain([&uio, &vm.cmdline]);
                added.flatten().fold(BUILT_IN_CMDLINE.into(), |line, more| format!("{line} {more}"))
            }
        };
        VmConfig {
            cmdline,
            has_agent: self.is_open(index, access),
            obeys_host: access == Access::Open,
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
            self.add_control(index, &mut software);
        } else {
            self.add_guest_interfaces(index, &mut software);
            vm.devices.iter().for_each(|device| software.add_driver(device));
        }
        Some(software)
    }

    pub(crate) fn common_software(&self, index: usize, access: Access) -> Software {
        let (vm, contents) = (&self.system.vms[index], &self.system.vms[index].contents);
        let mut software = match contents.profile {
            Profile::Standard => Software::bare(self.name(index)),
            Profile::Minimal => Software::empty(self.name(index)),
        };
        software.profile = contents.profile;
        software.board_kernel_config = self.board.kernel_config.clone();
        software.packages.extend(contents.packages.iter().cloned());
        software.files.extend(contents.files.clone());
        software.kernel_config.extend(contents.kernel_config.iter().cloned());
        software.kernel_config.extend(extended_kernel().filter(|_| !vm.regions.is_empty()));
        (software.init.startup, software.init.services) =
            (contents.startup.clone(), contents.services.clone());
        software.init.watchdog_seconds = self.vms[index].config.watchdog_seconds;
        software.init.shell = self.is_open(index, access) && contents.profile == Profile::Standard;
        software.init.agent = self.is_open(index, access).then(|| "/dev/ttyAMA1".into());
        software
    }

    /// The disk, the network and the backends.
    pub(crate) fn add_service(&self, index: usize, software: &mut Software) {
        if let Some(disk) = self.hardware(index).find_map(|device| device.disk.as_deref()) {
            software.init.setup.push(match self.board.card {
                Some(_) => {
                    software.programs.insert(Program::Card);
                    Step::Run(argv([Program::Card.path(), disk, DATA]))
                }
                None => Step::Mount {
                    source: disk.into(),
                    target: DATA.into(),
                    kind: Some("ext4".into()),
                },
            });
            software.streamline_disk(disk);
        }
        self.add_networks(index, software);
        self.add_backends(index, software);
    }
}
