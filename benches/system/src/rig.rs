//! Booting a subject, and the instruments around it.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use system_plan::Layout;
use tempfile::TempDir;
use trestle::build::Builder;
use trestle::build::debian::HostPackages;
use trestle::host::cache::Cache;
use trestle::host::process::{CommandOutcome, command};
use trestle::host::sdk::Sdk;
use trestle::host::tools;
use trestle::run::qemu::Peripherals;
use trestle::run::qmp::Monitor;
use trestle::run::state::State;
use trestle::run::{Launch, Machine, Platform, Screen};

use crate::namespace::{HOST, NETDEV, Namespace};
use crate::programs::{DISK_MIB, SERVERS};
use crate::rows::Row;
use crate::subject::{self, Subject, VM};
use crate::{crowd, new_disks, scenes};

const PACKAGES: [&str; 5] = ["fio", "iperf3", "netperf", "rt-tests", "sysbench"];
pub const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// With BusyBox alone.
    Bare,
    /// The same, but timed from when the processor starts, with the host's memory already in place.
    Warm,
    Timed,
    /// Under `-icount`, where a nanosecond is an instruction. One boot is enough.
    Counted,
    /// Four guests, with a shared folder and a vsock each.
    Crowd,
    /// The same, with the kernel's vsock backend.
    KernelCrowd,
    /// Counted, with a guest of top priority, and no host time in the emulator's clock.
    RealTime,
    Slots,
    /// Warm, with a minimal service VM.
    Minimal,
    /// With new disks, and with the board's disk on a real one of the host's.
    NewDisks,
}

impl Mode {
    pub const ALL: [Self; 10] = [
        Self::Bare,
        Self::Warm,
        Self::Timed,
        Self::Counted,
        Self::Crowd,
        Self::KernelCrowd,
        Self::RealTime,
        Self::Slots,
        Self::Minimal,
        Self::NewDisks,
    ];

    pub fn is_counted(self) -> bool {
        matches!(self, Self::Counted | Self::RealTime)
    }
}

pub struct Bench {
    pub builder: Builder,
    sel4: Platform,
    servers: HostPackages,
    pub seconds: u32,
}

/// A subject that is up.
pub struct Rig<'a> {
    pub bench: &'a Bench,
    pub subject: Subject,
    pub machine: Machine,
    pub boot_time: Duration,
    pub layout: Option<Layout>,
    pub folder: TempDir,
    /// Whether the disk has been written once, as that costs more than writing it again.
    pub is_disk_filled: bool,
    _network: Namespace,
}

impl Bench {
    pub fn set_up(seconds: u32) -> Result<Self> {
        let cache = Cache::open()?;
        let sdk = Sdk::get(&cache).context("Trestle's figures come from seL4 and no other host")?;
        tools::install(&cache, &[tools::BUILD_TOOLS, tools::RUN_TOOLS, &[("ip", "iproute2")]])?;
        let servers = HostPackages::get(&cache, &SERVERS)?;
        Ok(Self { builder: Builder::new(cache)?, sel4: Platform::Sel4(sdk), servers, seconds })
    }

    fn network_with_servers(&self) -> Result<Namespace> {
        let mut namespace = Namespace::new()?;
        namespace.serve(self.servers.command("iperf3").args(["--server", "--bind", HOST]))?;
        namespace.serve(self.servers.command("netserver").args(["-D", "-N", "-4", "-L", HOST]))?;
        Ok(namespace)
    }

    pub fn emulator(&self) -> Result<String> {
        let version = command("qemu-system-aarch64").arg("--version").read()?;
        Ok(format!("Emulated: {} with TCG", version.lines().next().unwrap_or("QEMU")))
    }

    pub fn launch(&self, layout: &Layout, peripherals: &Peripherals) -> Result<Launch> {
        Launch::new(&self.builder, &self.sel4, layout, peripherals)
    }

    pub fn boot(&self, subject: Subject, mode: Mode) -> Result<Rig<'_>> {
        // Otherwise in RAM, so that the host's disk plays no part.
        let place =
            if mode == Mode::NewDisks { self.builder.cache.root() } else { "/dev/shm".as_ref() };
        let folder = tempfile::Builder::new().prefix("trestle-bench-").tempdir_in(place)?;
        let raw = folder.path().join("raw.img");
        if mode != Mode::NewDisks {
            fs::write(&raw, vec![1; DISK_MIB << 20])?;
        }
        let packages: &[&str] =
            if matches!(mode, Mode::Bare | Mode::Warm) { &[] } else { &PACKAGES };
        let layout = match mode {
            Mode::Crowd => Some(crowd::layout(subject, "trestle-backend")?),
            Mode::KernelCrowd => Some(crowd::layout(subject, "vhost-vsock")?),
            Mode::RealTime => Some(scenes::real_time(folder.path())?),
            Mode::Slots => Some(scenes::slots(&self.builder, folder.path())?),
            Mode::Minimal => Some(scenes::minimal(folder.path())?),
            Mode::NewDisks => Some(new_disks::layout(folder.path())?),
            _ => subject.layout(&self.builder, packages, folder.path())?,
        };
        let state = State::lock(folder.path())?;
        let mut peripherals = match &layout {
            Some(layout) => state.peripherals(layout, &trestle::storage::Reimport::Nothing)?,
            None => Peripherals::new(&raw, state.board_mac()?),
        };
        peripherals.network = NETDEV.into();
        let monitor = format!("unix:{},server=on,wait=off", folder.path().join("qmp").display());
        peripherals.extra_arguments = vec!["-qmp".into(), monitor];
        peripherals.extra_arguments.extend(match mode {
            Mode::Counted => vec!["-icount".into(), "shift=0".into()],
            Mode::RealTime => vec!["-icount".into(), "shift=0,sleep=off".into()],
            Mode::Warm | Mode::Minimal => vec!["-mem-prealloc".into(), "-S".into()],
            Mode::Bare
            | Mode::Timed
            | Mode::Crowd
            | Mode::KernelCrowd
            | Mode::Slots
            | Mode::NewDisks => Vec::new(),
        });
        let mut launch = match (&layout, subject) {
            (Some(layout), Subject::KvmMmio) => {
                crowd::kvm_with_qemu(&self.builder, layout, &peripherals)?
            }
            (Some(layout), _) => self.launch(layout, &peripherals)?,
            (None, Subject::Native) => subject::native(&self.builder, packages, &peripherals)?,
            (None, _) => subject::kvm_with_qemu(&self.builder, subject, packages, &peripherals)?,
        };
        let network = self.network_with_servers()?;
        network.enter(&mut launch.qemu)?;

        let mut begun = Instant::now();
        let mut machine =
            launch.start(Screen::new(File::create(folder.path().join("console"))?))?;
        if matches!(mode, Mode::Warm | Mode::Minimal) {
            while !folder.path().join("qmp").exists() && begun.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_millis(100));
            }
            ask_qemu(folder.path(), "cont")?;
            begun = Instant::now();
        }
        machine.deadline = Some(begun + PATIENCE);
        machine.wait_until_up(VM).with_context(|| consoles(folder.path()))?;
        let boot_time = begun.elapsed();
        if mode == Mode::Timed {
            // Or QEMU would translate each program anew in each turn, while that is being timed.
            machine.run(VM, "echo 0 >/proc/sys/kernel/randomize_va_space")?;
        }
        let is_disk_filled = subject != Subject::Service;
        Ok(Rig {
            bench: self,
            subject,
            machine,
            boot_time,
            layout,
            folder,
            is_disk_filled,
            _network: network,
        })
    }
}

fn consoles(folder: &Path) -> String {
    fs::read_to_string(folder.join("console")).unwrap_or_default()
}

/// Runs a command of QEMU's machine protocol, and returns its result.
fn ask_qemu(folder: &Path, command: &str) -> Result<Value> {
    Monitor::open(UnixStream::connect(folder.join("qmp"))?)?.execute(command, json!({}))
}

impl Rig<'_> {
    /// Stops the emulated board and its clock, until it is next measured.
    pub fn freeze(&self) -> Result<()> {
        ask_qemu(self.folder.path(), "stop").map(drop)
    }

    pub fn measure(&mut self, row: &Row) -> Result<f64> {
        self.machine.deadline = Some(Instant::now() + PATIENCE);
        ask_qemu(self.folder.path(), "cont")?;
        (row.measure)(self).with_context(|| consoles(self.folder.path()))
    }

    pub fn run(&mut self, script: &str) -> Result<String> {
        self.machine.run(VM, script)
    }

    /// All that the emulated processor has executed.
    pub fn instructions(&mut self) -> Result<f64> {
        ask_qemu(self.folder.path(), "query-replay")?["icount"]
            .as_f64()
            .context("QEMU gave no count")
    }

    /// The exits of every VM together.
    pub fn exits(&mut self) -> Result<f64> {
        let vms: Vec<String> =
            self.machine.members().filter(|it| it.is_vm).map(|it| it.name.clone()).collect();
        let counters =
            vms.iter().map(|vm| self.machine.counters(vm)).collect::<Result<Vec<_>>>()?;
        let exits = counters.iter().flatten().filter(|(name, _)| name.ends_with("-exits"));

        Ok(exits.map(|(_, count)| *count as f64).sum())
    }

    /// The processor time that QEMU has used, in seconds.
    pub fn host_time(&self) -> Result<f64> {
        let process =
            nix::unistd::Pid::from_raw(self.machine.qemu_id().context("no QEMU")?.cast_signed());
        Ok(Duration::from(nix::time::clock_getcpuclockid(process)?.now()?).as_secs_f64())
    }
}
