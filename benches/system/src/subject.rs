//! The things that are measured. Each has the same kernel, programs, RAM and outer devices.

use std::fmt;

use anyhow::{Error, Result};
use clap::ValueEnum;
use system_plan::emit::kvm;
use system_plan::system::Address;
use system_plan::{BUILT_IN_CMDLINE, Board, Hypervisor, Layout, Software, System};
use trestle::build::Builder;
use trestle::run::qemu::Peripherals;
use trestle::run::{BareLinux, Launch, Member};

/// The VM that runs the workloads, whatever the subject.
pub const VM: &str = "subject";
pub const PROBE: &str = "irq-latency";
const ADDRESS: [u8; 4] = [192, 168, 50, 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Subject {
    /// Linux on the emulated board
    Native,
    /// A guest of Linux/KVM, with Debian's QEMU, vhost-net and virtio-pci
    Kvm,
    /// Like kvm, with virtio-mmio as on Trestle
    KvmMmio,
    /// A service VM on seL4
    Service,
    /// A guest on seL4 with shared_memory = "all"
    Trestle,
    /// A guest on seL4 with its default window
    TrestleWindow,
    /// Like trestle, with trestle-net and with qemu-storage-daemon
    TrestleOther,
    /// Like trestle, with a limit on its disk that is never reached
    TrestleRelayed,
    /// Like trestle, with a 100 GiB image that has never been written
    TrestleSparse,
    /// Like kvm, on a board with two cores
    KvmTwoCores,
    /// Like kvm-mmio, on a board with two cores
    KvmMmioTwoCores,
    /// Like trestle, with the service VM and the guest on a core each
    TrestleApart,
    /// The same, with the default window
    TrestleWindowApart,
    /// Like trestle, with two vCPUs on two cores
    TrestleWide,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Subject {
    pub const MAIN: &[Self] = &[
        Self::Native,
        Self::Kvm,
        Self::KvmMmio,
        Self::Service,
        Self::Trestle,
        Self::TrestleWindow,
    ];
    /// Those of the default run.
    pub const HEADLINE: &[Self] =
        &[Self::Native, Self::Kvm, Self::KvmMmio, Self::Trestle, Self::TrestleWindow];
    pub const VARIANTS: &[Self] = &[Self::TrestleOther, Self::TrestleRelayed, Self::TrestleSparse];
    pub const ON_SEVERAL_CORES: &[Self] = &[
        Self::KvmTwoCores,
        Self::KvmMmioTwoCores,
        Self::TrestleApart,
        Self::TrestleWindowApart,
        Self::TrestleWide,
    ];
    /// Each is one table of the results, and its subjects are up at the same time.
    pub const GROUPS: [&[Self]; 3] = [Self::MAIN, Self::VARIANTS, Self::ON_SEVERAL_CORES];

    /// The guest's. Its service VM is on core 0.
    fn cores(self) -> &'static [u8] {
        match self {
            Self::TrestleApart | Self::TrestleWindowApart => &[1],
            Self::TrestleWide => &[1, 2],
            _ => &[0],
        }
    }

    /// What the workloads do their I/O on.
    pub fn disk(self) -> &'static str {
        if self == Self::Service { "/data/bench.img" } else { "/dev/vda" }
    }

    /// None unless it runs on seL4.
    pub fn layout(
        self,
        builder: &Builder,
        packages: &[&str],
        folder: &std::path::Path,
    ) -> Result<Option<Layout>> {
        let (sharing, disk, net) = match self {
            Self::Native
            | Self::Kvm
            | Self::KvmMmio
            | Self::KvmTwoCores
            | Self::KvmMmioTwoCores => return Ok(None),
            Self::Service | Self::Trestle | Self::TrestleApart | Self::TrestleWide => {
                ("all", "image = 'raw.img'", "")
            }
            Self::TrestleWindow | Self::TrestleWindowApart => ("window", "image = 'raw.img'", ""),
            Self::TrestleOther => (
                "all",
                "image = 'raw.img'\nbackend = 'qemu-storage-daemon'",
                "backend = 'trestle-net'",
            ),
            Self::TrestleRelayed => {
                ("all", "image = 'raw.img'\nrequests_per_second = 10000000", "")
            }
            Self::TrestleSparse => ("all", "image = 'sparse.img'\nsize = '100G'", ""),
        };
        let address = format!("address = '{}/24'", std::net::Ipv4Addr::from(ADDRESS));
        std::fs::copy(builder.programs.folder().join(PROBE), folder.join(PROBE))?;
        let common = format!(
            "memory = '512M'\npackages = {packages:?}\nfiles = {{ '/usr/bin/{PROBE}' = '{PROBE}' }}"
        );
        let cores = self.cores();
        let text = if self == Self::Service {
            format!("[service.{VM}]\n{common}\n{address}\npassthrough = ['net', 'storage', 'gpio']")
        } else {
            format!(
                "[service.io]\nmemory = '256M'\npassthrough = ['net', 'storage']\naddress = 'none'
                 [vm.{VM}]\n{common}\ncores = {cores:?}\nshared_memory = '{sharing}'\npassthrough = ['gpio']
                 [[vm.{VM}.device]]\ntype = 'block'\n{disk}
                 [[vm.{VM}.device]]\ntype = 'net'\n{address}\n{net}"
            )
        };
        let system = System::parse("the benchmark's system", &text, Some(folder))?;
        Ok(Some(Layout::new(
            system,
            Board::emulated("qemu-virt").map_err(Error::msg)?,
            Hypervisor::Sel4,
        )?))
    }
}

fn software(packages: &[&str]) -> Software {
    let mut software = Software::bare(VM);
    software.packages.extend(packages.iter().map(|&package| package.into()));
    software.configure("eth0", Address::Static(ADDRESS.into(), 24));
    software
}

pub fn member(name: &str) -> Member {
    Member { name: name.into(), is_vm: true, has_agent: true, ..Member::default() }
}

/// For a Linux that QEMU boots, so that it has the line that one of Trestle's VMMs would give it.
pub fn direct_cmdline() -> String {
    vm_config::with_panic_words(BUILT_IN_CMDLINE)
}

pub fn native(builder: &Builder, packages: &[&str], peripherals: &Peripherals) -> Result<Launch> {
    let mut software = software(packages);
    software
        .write(&format!("/usr/bin/{PROBE}"), std::fs::read(builder.programs.folder().join(PROBE))?);
    software.use_virtio_serial(kvm::port_number(1, 0));
    let cmdline = format!("{} mem=512M", direct_cmdline());
    let linux = BareLinux { software: &software, cmdline: &cmdline, cores: 1 };
    Launch::linux(builder, builder.output()?, linux, vec![member(VM)], peripherals)
}

pub fn kvm_with_qemu(
    builder: &Builder,
    subject: Subject,
    packages: &[&str],
    peripherals: &Peripherals,
) -> Result<Launch> {
    let (cores, transport) = match subject {
        Subject::KvmMmio => (1, "mmio"),
        Subject::KvmTwoCores => (2, "pci"),
        Subject::KvmMmioTwoCores => (2, "mmio"),
        _ => (1, "pci"),
    };
    let mut output = builder.output()?;
    let mut guest = software(packages);
    guest.init.agent = Some("/dev/ttyAMA1".into());
    let [console, agent] = [0, 1].map(|stream| kvm::serial_port(kvm::port_number(1, stream)));
    let mut host = Software::bare("host");
    host.streamline_disk("/dev/vda");
    host.packages.insert("qemu-system-arm".into());
    host.use_virtio_serial(kvm::port_number(2, 0));
    host.write("/guest/kernel", std::fs::read(&builder.linux.image)?);
    host.write("/guest/initrd", builder.initramfs(&guest, &mut output)?);
    host.write("/guest/run", include_str!("../scripts/kvm-guest.sh"));
    host.init.daemons.push(vec![
        "/guest/run".into(),
        direct_cmdline(),
        console,
        agent,
        transport.into(),
    ]);
    let cmdline = format!("{} hugepages=256", direct_cmdline());
    let linux = BareLinux { software: &host, cmdline: &cmdline, cores };
    Launch::linux(builder, output, linux, vec![member("host"), member(VM)], peripherals)
}
