//! All that is in one built-in VM's root file system.

use std::collections::{BTreeMap, BTreeSet};

use service_manifest::{Argv, Init, Step};

use super::networks::DHCP_SCRIPT;
use crate::Crate;
use crate::system::Profile;

/// Trestle's programs for the inside of a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    Bridge,
    Relay,
    Module,
    KvmVmm,
    DataDisk,
    Control,
}

impl Program {
    pub fn path(self) -> &'static str {
        match self {
            Self::Bridge => "/usr/bin/vhost-bridge",
            Self::Relay => "/usr/bin/trestle-relay",
            Self::KvmVmm => "/usr/bin/kvm-vmm",
            Self::DataDisk => "/usr/bin/trestle-disk",
            Self::Control => "/usr/bin/trestlectl",
            Self::Module => "/usr/lib/modules/sel4-virt.ko",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Software {
    pub packages: BTreeSet<String>,
    pub programs: BTreeSet<Program>,
    /// The names of Trestle's own backends, which go in `/usr/bin`.
    pub backends: BTreeSet<String>,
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

pub(crate) fn argv<const N: usize>(words: [&str; N]) -> Argv {
    words.map(String::from).into()
}

impl Software {
    /// A VM with no program but its init, and no devices.
    pub(super) fn empty(hostname: &str) -> Self {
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
        software.write(DHCP_SCRIPT, include_str!("../../../../../images/rootfs/dhcp-event"));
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
