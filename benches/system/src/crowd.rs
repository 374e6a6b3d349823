//! Four guests that each have a shared folder and a vsock, with the same vsock backend on every
//! subject. KVM serves the folders as its users do, with virtiofsd.

use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use service_manifest::{self as manifest, DATA_DIRECTORY, Step, expand};
use system_plan::emit;
use system_plan::emit::kvm;
use system_plan::{Access, Board, Hypervisor, Layout, System};
use trestle::build::Builder;
use trestle::run::qemu::Peripherals;
use trestle::run::{BareLinux, Launch};

use crate::rig::Rig;
use crate::subject::{Subject, VM, direct_cmdline, member};

pub const GUESTS: [&str; 4] = [VM, "second", "third", "fourth"];
const HOST: &str = "io";
const SCRIPT: &str = "/guests/run";
const VIRTIOFSD: [&str; 5] = [
    "/usr/libexec/virtiofsd",
    "--socket-path={socket}",
    "--shared-dir={folder}",
    "--log-level=error",
    "--rlimit-nofile=0",
];
const MIB: u32 = 1 << 20;

pub fn layout(subject: Subject, vsock: &str) -> Result<Layout> {
    let sharing = if subject == Subject::TrestleWindow { "window" } else { "all" };
    let mut text = format!(
        "[service.{HOST}]\nmemory = '384M'\npassthrough = ['storage']\npackages = ['socat']\n"
    );
    // QEMU gives its guests no watchdog.
    let watchdog = if subject == Subject::KvmMmio { "\nwatchdog = 'off'" } else { "" };
    for guest in GUESTS {
        text += &format!(
            "[vm.{guest}]\nmemory = '160M'\nshared_memory = '{sharing}'\npackages = ['socat']{watchdog}
             device = [{{ type = 'fs', folder = '{guest}', mount = '/mnt' }}, {{ type = 'vsock', backend = '{vsock}' }}]\n"
        );
    }
    let system = System::parse("the benchmark's system", &text, None)?;
    let hypervisor = if subject == Subject::KvmMmio { Hypervisor::Kvm } else { Hypervisor::Sel4 };
    Ok(Layout::new(system, Board::emulated("qemu-virt").map_err(Error::msg)?, hypervisor)?)
}

fn has_kernel_vsock(layout: &Layout) -> bool {
    layout
        .served_devices(0)
        .any(|device| matches!(device.backend.launch, manifest::Launch::VhostVsock { .. }))
}

/// A QEMU for each guest, beside its daemons.
pub fn kvm_with_qemu(
    builder: &Builder,
    layout: &Layout,
    peripherals: &Peripherals,
) -> Result<Launch> {
    let mut output = builder.output()?;
    let mut host = kvm::host(layout, []);
    host.packages.extend(["qemu-system-arm", "virtiofsd"].map(String::from));
    // No bridge mounts the volumes that it would wait for.
    host.init.awaited.retain(|path| !path.starts_with(DATA_DIRECTORY));
    for device in emit::bridge::manifest(layout, 0) {
        let manifest::Launch::Daemon(daemon) = device.launch else { continue };
        let mut values = device.values;
        let run = values["run"].clone();
        let (folder, command) = match device.storage {
            Some(storage) => (
                format!("{DATA_DIRECTORY}/{}", storage.volume.link),
                VIRTIOFSD.map(String::from).into(),
            ),
            None => (run.clone(), daemon.command),
        };
        values.insert("socket".into(), format!("{run}/vhost-user"));
        values.insert("folder".into(), folder.clone());
        let fill = |word: &String| expand(word, &values);
        host.init.daemons.push(command.iter().map(fill).collect());
        host.init.setup.push(Step::Run(["mkdir", "-p", &run, &folder].map(String::from).into()));
    }
    host.write(SCRIPT, include_str!("../scripts/kvm-crowd-guest.sh"));
    for (index, guest) in (1..).zip(GUESTS) {
        let [kernel, initrd] = builder.vm_images(layout, index, Access::Open, &mut output)?;
        let [console, agent] =
            [0, 1].map(|stream| kvm::serial_port(kvm::port_number(index, stream)));
        host.write("/guests/kernel", kernel);
        host.write(&format!("/guests/{guest}.initrd"), initrd);
        let mut command = vec![SCRIPT.into(), guest.into(), direct_cmdline(), console, agent];
        command.extend(has_kernel_vsock(layout).then(|| (2 + index).to_string()));
        host.init.daemons.push(command);
    }
    let members = [HOST].into_iter().chain(GUESTS).map(member).collect();
    let cmdline = format!("{} hugepages=320", direct_cmdline());
    let linux = BareLinux { software: &host, cmdline: &cmdline, cores: 1 };
    Launch::linux(builder, output, linux, members, peripherals)
}

impl Rig<'_> {
    /// How many times a second `guests` of them, all at once, get through `script` together.
    fn together(&mut self, guests: usize, script: &str) -> Result<f64> {
        let (guests, seconds) = (&GUESTS[..guests], self.bench.seconds);
        GUESTS.iter().try_for_each(|guest| self.machine.wait_until_up(guest))?;
        // Once untimed, which also fills the caches.
        guests.iter().try_for_each(|guest| self.machine.run(guest, script).map(drop))?;
        let begun = Instant::now();
        let repeat = format!(
            "rm -f stop count; mkfifo count
             (n=0; until [ -e stop ]; do {script} || {{ n=failed; break; }}; n=$((n + 1)); done; echo $n >count) >/dev/null 2>&1 &"
        );
        guests.iter().try_for_each(|guest| self.machine.run(guest, &repeat).map(drop))?;
        std::thread::sleep(std::time::Duration::from_secs(seconds.into()));
        guests.iter().try_for_each(|guest| self.machine.run(guest, ": >stop").map(drop))?;
        let mut rounds = 0.0;
        for guest in guests {
            rounds += self
                .machine
                .run(guest, "cat count")?
                .trim()
                .parse::<f64>()
                .context(script.to_owned())?;
        }
        ensure!(rounds > 0.0, "`{script}` did not run");
        Ok(rounds / begun.elapsed().as_secs_f64())
    }

    /// Requests each second, which bypass the guest's page cache.
    pub fn shared_file(&mut self, guests: usize, is_write: bool, block: u32) -> Result<f64> {
        let count = (32 * MIB / block).min(512);
        let fill = "[ -e /mnt/file ] || dd if=/dev/zero of=/mnt/file bs=1M count=32 oflag=direct conv=fsync";
        GUESTS[..guests].iter().try_for_each(|guest| self.machine.run(guest, fill).map(drop))?;
        let files = match is_write {
            true => "if=/dev/zero of=/mnt/file oflag=direct conv=notrunc",
            false => "if=/mnt/file of=/dev/null iflag=direct",
        };
        Ok(self.together(guests, &format!("dd {files} bs={block} count={count}"))?
            * f64::from(count))
    }

    /// Mbit/s between the guests and programs in their service VM.
    pub fn vsock(&mut self, guests: usize, is_sending: bool) -> Result<f64> {
        let bytes = 8 * MIB;
        let (socat, zeroes) = ("socat -b 65536", format!("/dev/zero,readbytes={bytes}"));
        let (port, theirs, ours) = match is_sending {
            true => (1, ("-u", "/dev/null"), ("-U", zeroes.as_str())),
            false => (2, ("-U", zeroes.as_str()), ("-u", "/dev/null")),
        };
        for guest in &GUESTS[..guests] {
            let socket = format!("/run/trestle/{guest}.1/vsock_{port}");
            let (address, socket) = match self.layout.as_ref().is_some_and(has_kernel_vsock) {
                true => (format!("VSOCK-LISTEN:{port}"), format!("/run/listening-{port}")),
                false => (format!("UNIX-LISTEN:{socket},mode=666"), socket),
            };
            let listen = format!("{socat} {} {address},fork {}", theirs.0, theirs.1);
            self.machine.wait_until_up(guest)?;
            self.machine.run(
                HOST,
                &format!("[ -e {socket} ] || {{ {listen} & sleep 1; touch {socket}; }}"),
            )?;
        }
        let transfer = format!("{socat} {} VSOCK-CONNECT:2:{port} {}", ours.0, ours.1);
        Ok(self.together(guests, &transfer)? * f64::from(bytes) * 8e-6)
    }
}
