//! A system file, read and checked as far as that is possible without a board.

mod address;
mod device;
mod file;
mod own_guest;
mod stock;
mod storage;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

pub use address::Address;
pub use device::{Block, Device, DeviceKind, Nic};
pub use own_guest::OwnGuest;
use serde::Deserialize;
pub use stock::Daemon;
pub use storage::Disk;
use toml::Spanned;
use vm_config::{MAX_PEERS, MAX_VCPUS, MAX_VIRTIO};

use crate::error::Source;
use crate::placement::LARGE_PAGE;
use crate::{Error, Size};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 24;
/// What Linux on arm64 reads of a command line.
const MAX_CMDLINE_BYTES: usize = 1800;
const MIN_BUILT_IN_MEMORY: Size = Size(64 << 20);

#[derive(Clone, Debug)]
pub struct System {
    pub(crate) source: Source,
    pub has_boot_prompt: bool,
    /// The service VMs and then the guests, each in the file's order.
    pub vms: Vec<Vm>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SharedMemory {
    Window,
    All,
}

#[derive(Clone, Debug)]
pub struct Vm {
    pub name: Spanned<String>,
    pub is_service: bool,
    pub memory: Spanned<Size>,
    pub vcpus: usize,
    pub core: Spanned<u8>,
    pub shared_memory: SharedMemory,
    pub passthrough: Vec<Spanned<String>>,
    pub packages: Vec<String>,
    pub files: BTreeMap<String, Vec<u8>>,
    pub shell: bool,
    /// A service VM's own, on its guests' network.
    pub address: Address,
    pub cmdline: Option<String>,
    /// None for the built-in Linux.
    pub own: Option<OwnGuest>,
    pub devices: Vec<Device>,
}

impl System {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let mut source = Source { name: path.display().to_string(), text: String::new() };
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut source.text));
        match read {
            Err(error) => Err(source.error(None, format!("cannot read it: {error}"))),
            Ok(len) if len as u64 > MAX_FILE_BYTES => {
                Err(source.error(None, "a system file is at most 1 MiB"))
            }
            Ok(_) => Self::parse(&source.name, &source.text, path.parent()),
        }
    }

    /// Paths in `text` are relative to `folder`. Without one, no disk is imported.
    pub fn parse(name: &str, text: &str, folder: Option<&Path>) -> Result<Self, Error> {
        let source = Source { name: name.into(), text: text.into() };
        let file: file::System =
            toml::from_str(text).map_err(|error| source.error(error.span(), error.message()))?;
        let services = file.service.into_iter().map(|(name, vm)| (false, name, vm));
        let guests = file.vm.into_iter().map(|(name, vm)| (true, name, vm));
        let mut tables: Vec<_> = services.chain(guests).collect();
        tables.sort_by_key(|(is_guest, name, _)| (*is_guest, name.span().start));
        if let Some((_, name, _)) = tables.get(MAX_PEERS) {
            return Err(source.at(name, format!("a system has at most {MAX_PEERS} VMs")));
        }

        let mut system = Self { source, has_boot_prompt: file.boot.prompt, vms: Vec::new() };
        for (is_guest, name, table) in tables {
            let vm = system.read_vm(name, !is_guest, table, folder)?;
            system.vms.push(vm);
        }
        if system.vms.is_empty() {
            return Err(system.source.error(None, "it has no VM; add a [vm.NAME] table"));
        }
        device::check_unique(&system)?;
        Ok(system)
    }

    pub fn name(&self) -> &str {
        &self.source.name
    }

    fn read_vm(
        &self,
        name: Spanned<String>,
        is_service: bool,
        table: file::Vm,
        folder: Option<&Path>,
    ) -> Result<Vm, Error> {
        let source = &self.source;
        self.check_name(&name)?;
        if is_service && let Some((key, span)) = table.guest_only_key() {
            return Err(source.error(Some(span), format!("`{key}` is for guests, not service VMs")));
        }
        if let Some(address) = table.address.as_ref().filter(|_| !is_service) {
            return Err(source.at(address, "a guest's `address` goes in its net device's table"));
        }
        let Some(mut memory) = table.memory.clone() else {
            return Err(source.at(&name, format!("{name} needs `memory`, such as \"256MiB\"")));
        };
        memory.get_mut().0 = memory.get_ref().0.next_multiple_of(LARGE_PAGE);
        let own = OwnGuest::read(source, &table, *memory.get_ref(), folder)?;
        if own.is_none() && *memory.get_ref() < MIN_BUILT_IN_MEMORY {
            return Err(
                source.at(&memory, format!("the built-in Linux needs {MIN_BUILT_IN_MEMORY}"))
            );
        }
        if let Some(cmdline) = &table.cmdline
            && (cmdline.get_ref().len() > MAX_CMDLINE_BYTES || cmdline.get_ref().contains('\0'))
        {
            let message =
                format!("a command line has at most {MAX_CMDLINE_BYTES} bytes and no NUL");
            return Err(source.at(cmdline, message));
        }
        check_packages(source, &table.packages)?;
        if let Some(device) = table.device.get(MAX_VIRTIO) {
            return Err(source.at(device, format!("a guest has at most {MAX_VIRTIO} devices")));
        }
        let files = own_guest::read_files(source, &table, folder)?;
        let (vcpus, core) = self.read_cores(&name, table.cores)?;
        let devices = table.device.into_iter().map(|device| Device::read(self, device, folder));
        Ok(Vm {
            is_service,
            memory,
            vcpus,
            core,
            shared_memory: table.shared_memory.map_or(SharedMemory::Window, Spanned::into_inner),
            passthrough: table.passthrough,
            packages: table.packages.into_iter().map(Spanned::into_inner).collect(),
            files,
            shell: table.shell,
            address: table.address.map_or(Address::Dhcp, Spanned::into_inner),
            cmdline: table.cmdline.map(Spanned::into_inner),
            own,
            devices: devices.collect::<Result<_, _>>()?,
            name,
        })
    }

    /// Names go into XML, device trees, host names and paths, so they are plain.
    fn check_name(&self, name: &Spanned<String>) -> Result<(), Error> {
        let text = name.get_ref();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        let problem = if !text.starts_with(|c: char| c.is_ascii_alphabetic())
            || !text.chars().all(is_plain)
            || text.len() > MAX_NAME_BYTES
        {
            format!("a name is a letter and then letters, digits, - or _, {MAX_NAME_BYTES} at most")
        } else if ["console", "timer", "trestle"].contains(&text.as_str()) {
            format!("the name `{text}` is taken by a part of Trestle")
        } else if self.vms.iter().any(|vm| vm.name == *name) {
            format!("a service VM and a guest are both named `{text}`")
        } else {
            return Ok(());
        };
        Err(self.source.at(name, problem))
    }

    fn read_cores(
        &self,
        name: &Spanned<String>,
        cores: Option<Spanned<Vec<u8>>>,
    ) -> Result<(usize, Spanned<u8>), Error> {
        let cores = cores.unwrap_or_else(|| Spanned::new(name.span(), vec![0]));
        let problem = match cores.get_ref().as_slice() {
            list if !(1..=MAX_VCPUS).contains(&list.len()) => {
                format!("`cores` has one entry for each vCPU, from 1 to {MAX_VCPUS} of them")
            }
            list if list.iter().all(|&core| core == list[0]) => {
                return Ok((list.len(), Spanned::new(cores.span(), list[0])));
            }
            _ => "a VM's vCPUs must share one core: seL4 reads and writes a vCPU's system \
                  registers wrongly from any other"
                .into(),
        };
        Err(self.source.at(&cores, problem))
    }
}

fn check_packages(source: &Source, packages: &[Spanned<String>]) -> Result<(), Error> {
    packages.iter().find(|name| !is_package_name(name.get_ref())).map_or(Ok(()), |package| {
        Err(source.at(package, format!("`{package}` is not a Debian package's name")))
    })
}

/// Lines of a kernel's configuration.
fn kernel_options(source: &Source, lines: &[Spanned<String>]) -> Result<Vec<String>, Error> {
    let read = |line: &Spanned<String>| match line.get_ref().trim().split_once('=') {
        Some((name, value)) if name.starts_with("CONFIG_") && !line.get_ref().contains('\n') => {
            Ok(format!("{}={}", name.trim(), value.trim()))
        }
        _ => Err(source.at(line, "write a kernel option such as \"CONFIG_VIRTIO_BALLOON=y\"")),
    };
    lines.iter().map(read).collect()
}

/// Debian Policy, 5.6.1.
fn is_package_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() >= 2
        && name.starts_with(is_plain)
        && name.chars().all(|c| is_plain(c) || "+-.".contains(c))
}
