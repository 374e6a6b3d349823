//! All that is in one built-in VM's root file system.

use std::collections::{BTreeMap, BTreeSet};

use service_manifest::{Argv, CGROUP_DIRECTORY, Init, Step};

use super::networks::DHCP_SCRIPT;
use crate::system::{Profile, UserFiles};
use crate::{Crate, Spanned};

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
    /// Those that Trestle needs. They work as they are unpacked.
    pub packages: BTreeSet<String>,
    /// Those that the system file names. Their install scripts run.
    pub user_packages: BTreeSet<String>,
    pub programs: BTreeSet<Program>,
    /// The names of Trestle's own backends, which go in `/usr/bin`.
    pub backends: BTreeSet<String>,
    /// By path. Those that start with `#!` are executable.
    pub files: BTreeMap<String, Vec<u8>>,
    pub init: Init,
    pub user_files: UserFiles,
    /// Lines of a kernel's configuration, in a group for each of Trestle's needs.
    pub drivers: BTreeSet<Vec<String>>,
    /// The system file's own lines.
    pub kernel_config: Vec<String>,
    pub profile: Profile,
    /// The file in `images/linux` that has the board's drivers.
    pub board_kernel_config: Option<String>,
    pub crates: BTreeSet<Crate>,
}

const ACCOUNTS: [(&str, &str); 2] = [
    ("/etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/:\n"),
    ("/etc/group", "root:x:0:\nnogroup:x:65534:\n"),
];

pub(crate) fn argv<const N: usize>(words: [&str; N]) -> Argv {
    words.map(String::from).into()
}

impl Software {
    /// A VM with no program but its init, and no devices.
    pub(super) fn empty(hostname: &str) -> Self {
        let mut software = Self::default();
        software.init.hostname = hostname.into();
        ACCOUNTS.into_iter().for_each(|(path, text)| software.write(path, text));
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
        software.mount_cgroups();
        software
    }

    pub(super) fn mount_cgroups(&mut self) {
        let (source, target) = ("cgroup2".to_owned(), CGROUP_DIRECTORY.into());
        let step = Step::Mount { kind: Some(source.clone()), source, target };
        if !self.init.setup.contains(&step) {
            self.init.setup.push(step);
        }
    }

    pub(super) fn install(&mut self, packages: &[Spanned<String>]) {
        self.user_packages.extend(packages.iter().map(Spanned::to_string));
        if !self.user_packages.is_empty() {
            // Ours would hide the users that install scripts have added.
            ACCOUNTS.iter().for_each(|(path, _)| _ = self.files.remove(*path));
        }
    }

    pub fn add_drivers(&mut self, lines: &[impl ToString]) {
        if !lines.is_empty() {
            self.drivers.insert(lines.iter().map(ToString::to_string).collect());
        }
    }

    /// All lines. Of two for one option, the later counts.
    pub fn kernel_options(&self) -> Vec<String> {
        self.drivers.iter().flatten().chain(&self.kernel_config).cloned().collect()
    }

    /// Lines that can be built apart from the others. The user's may count on any of Trestle's.
    pub fn driver_groups(&self) -> Vec<Vec<String>> {
        match self.kernel_config.is_empty() {
            true => self.drivers.iter().cloned().collect(),
            false => vec![self.kernel_options()],
        }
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
