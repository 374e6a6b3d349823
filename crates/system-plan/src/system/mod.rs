//! A system file, read and checked as far as that is possible without a board.

mod address;
mod application;
mod caretaker;
mod contents;
mod cores;
mod device;
mod file;
mod lifecycle;
mod native;
mod network;
mod own_guest;
mod schema;
mod service;
mod storage;
mod time;
mod update;
mod user_files;

use std::io::Read;
use std::path::Path;

pub use address::{Address, Routing};
pub use application::Application;
pub use caretaker::Caretaker;
pub use contents::{Contents, Profile};
pub use cores::{Cores, Numbered};
pub use device::{Device, Nic};
pub use lifecycle::Lifecycle;
pub use native::{Component, Member, Region};
pub use network::{DEFAULT_MTU, Network};
pub use own_guest::OwnGuest;
pub use schema::schema;
use schemars::JsonSchema;
use serde::Deserialize;
pub use storage::{SystemVolume, VolumeUse};
pub use time::{Claim, Schedule};
pub use update::Update;
pub use user_files::{UserFile, UserFiles};
use vm_config::{MAX_CMDLINE_BYTES, MAX_PEERS, MAX_VIRTIO};

use crate::error::{Source, in_plain_words};
use crate::layout::placement::LARGE_PAGE;
use crate::{Error, Size, Spanned};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 24;
const MAX_NETWORKS: usize = 64;
/// With the VMMs and Trestle's own, Microkit takes 63 protection domains.
const MAX_COMPONENTS: usize = 32;
/// Microkit has 63 PDs, less the console, the timer, two ticks and the components' supervisor. A VM
/// takes two of them.
const FREE_PDS: usize = 58;
const MIN_BUILT_IN_MEMORY: Size = Size(64 << 20);

#[derive(Clone, Debug)]
pub struct System {
    pub(crate) source: Source,
    pub has_boot_prompt: bool,
    pub update: Option<Update>,
    pub caretaker: Option<Caretaker>,
    /// The service VMs and then the guests, each in the file's order.
    pub vms: Vec<Vm>,
    pub networks: Vec<Network>,
    pub components: Vec<Component>,
    pub regions: Vec<Region>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SharedMemory {
    /// A piece of memory for each device, through which the guest copies its I/O.
    Window,
    /// All of its RAM, with no copy.
    All,
}

#[derive(Clone, Debug)]
pub struct Vm {
    pub name: Spanned<String>,
    pub is_service: bool,
    pub memory: Spanned<Size>,
    pub cores: Cores,
    pub shared_memory: SharedMemory,
    pub passthrough: Vec<Spanned<String>>,
    pub regions: Vec<Spanned<String>>,
    pub schedule: Schedule,
    pub lifecycle: Lifecycle,
    pub contents: Contents,
    pub shell: bool,
    pub is_standalone: bool,
    /// A service VM's own, on its default network, if the file sets it.
    pub address: Option<Spanned<Address>>,
    /// A service VM's. A guest's is in its NICs.
    pub routing: Routing,
    pub application: Option<Application>,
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
        let file: file::System = toml::from_str(text)
            .map_err(|error| source.error(error.span(), in_plain_words(error.message())))?;
        let (services, guests) = (file::in_order(file.service), file::in_order(file.vm));
        if let Some((name, _)) = services.iter().chain(&guests).nth(MAX_PEERS) {
            return Err(source.at(name, format!("a system has at most {MAX_PEERS} VMs")));
        } else if let Some(name) =
            file.network.keys().nth(MAX_NETWORKS).or(file.pd.keys().nth(MAX_COMPONENTS))
        {
            return Err(source.at(
                name,
                format!(
                    "a system has at most {MAX_NETWORKS} networks and {MAX_COMPONENTS} components"
                ),
            ));
        }
        let spare_pds = FREE_PDS - 2 * (services.len() + guests.len());
        if let Some(name) = file.pd.keys().nth(spare_pds) {
            let message = format!("these VMs leave room for at most {spare_pds} components");
            return Err(source.at(name, message));
        }

        let (update, caretaker, vms, networks, components, regions) = Default::default();
        let mut system = Self {
            source,
            has_boot_prompt: file.boot.prompt,
            update,
            caretaker,
            vms,
            networks,
            components,
            regions,
        };
        for (name, table) in &services {
            system.vms.push(system.read_vm(name.clone(), true, table, folder)?);
        }
        for (name, table) in file::in_order(file.network) {
            system.networks.push(system.read_network(name, table)?);
        }
        for (index, (_, table)) in services.iter().enumerate() {
            system.vms[index].routing = system.read_routing(index, table)?;
        }
        for (name, table) in &guests {
            system.vms.push(system.read_vm(name.clone(), false, table, folder)?);
        }
        // A danger to data is reported before a file that has yet to be built.
        system.check_volumes()?;
        for (vm, (_, table)) in system.vms.iter_mut().zip(services.iter().chain(&guests)) {
            vm.contents = Contents::read(&system.source, table, folder)?;
        }
        for (name, table) in file::in_order(file.pd) {
            system.components.push(system.read_component(name, table, folder)?);
        }
        system.regions = system.read_regions(file::in_order(file.region))?;
        system.update =
            file.update.as_ref().map(|it| system.read_update(it, folder)).transpose()?;
        system.caretaker = system.read_caretaker(&services, file.update.map(|it| it.span()))?;
        system.check().map(|()| system)
    }

    /// What no single table shows.
    fn check(&self) -> Result<(), Error> {
        if self.vms.is_empty() {
            return Err(self.source.error(None, "it has no VM; add a [vm.NAME] table"));
        }
        device::check_unique(self)?;
        self.check_managers()?;
        self.check_addresses()?;
        time::check_budgets(&self.source, &Vec::from_iter(self.claims()))
    }

    /// One for each core of each VM, and then one for each component.
    pub fn claims(&self) -> impl Iterator<Item = Claim<'_>> {
        let vms = self.vms.iter().flat_map(|vm| {
            let (name, schedule) = (vm.name.get_ref(), &vm.schedule);
            vm.cores.distinct().into_iter().map(move |core| Claim { name, core, schedule })
        });
        vms.chain(self.components.iter().map(|it| Claim {
            name: it.name.get_ref(),
            core: *it.core.get_ref(),
            schedule: &it.schedule,
        }))
    }

    /// True if no other VM and no component runs on `core`.
    pub fn is_alone_on(&self, vm: &Vm, core: u8) -> bool {
        self.claims().all(|claim| claim.core != core || claim.name == vm.name.get_ref())
    }

    /// True if each of the VM's vCPUs has a core to itself.
    pub fn has_own_cores(&self, vm: &Vm) -> bool {
        vm.cores.most_sharers() == 1
            && vm.cores.of_vcpus().iter().all(|&core| self.is_alone_on(vm, core))
    }

    /// True for a service VM that can wait for work by spinning, at no cost to another VM or to its budget.
    pub fn may_spin(&self, vm: &Vm) -> bool {
        let is_alone = vm.cores.vcpus() == 1 && self.has_own_cores(vm);
        vm.is_service && is_alone && vm.schedule.budget.is_none()
    }

    pub fn name(&self) -> &str {
        &self.source.name
    }

    fn read_vm(
        &self,
        name: Spanned<String>,
        is_service: bool,
        table: &file::Vm,
        folder: Option<&Path>,
    ) -> Result<Vm, Error> {
        let source = &self.source;
        self.check_name(&name)?;
        if is_service && let Some((key, span)) = table.guest_only_key() {
            return Err(source.error(Some(span), format!("`{key}` is for guests, not service VMs")));
        }
        if !is_service && let Some((key, span)) = table.service_only_key() {
            return Err(source.error(Some(span), format!("`{key}` is for service VMs, not guests")));
        }
        if table.kernel.is_some()
            && let Some((key, span)) = table.built_in_only_key()
        {
            return Err(source.error(
                Some(span),
                format!("`{key}` is for the built-in guest, not for a `kernel`"),
            ));
        }
        if !is_service && let Some((key, span)) = table.address_key() {
            let message = format!("a guest's `{key}` goes in its net device's table");
            return Err(source.error(Some(span), message));
        }
        let Some(mut memory) = table.memory.clone() else {
            return Err(source.at(&name, format!("{name} needs `memory`, such as \"256MiB\"")));
        };
        memory.get_mut().0 = memory.get_ref().0.next_multiple_of(LARGE_PAGE);
        let own = OwnGuest::read(source, table, *memory.get_ref(), folder)?;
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
        let application = Application::read(self, name.get_ref(), table, folder)?;
        let most_devices = MAX_VIRTIO - application.iter().count();
        if let Some(device) = table.device.get(most_devices) {
            return Err(source.at(device, format!("a guest has at most {most_devices} devices")));
        }
        let lifecycle = Lifecycle::read(source, table, is_service, folder)?;
        let cores = Cores::read(source, &name, table.cores.clone())?;
        let devices = table
            .device
            .iter()
            .cloned()
            .enumerate()
            .map(|(number, keys)| Device::read(self, format!("{name}.{number}"), keys, folder));
        let mut devices: Vec<Device> = devices.collect::<Result<_, _>>()?;
        device::check_one_guests(source, &devices)?;
        let root_label = format!("{name}.{}", devices.len());
        devices.extend(application.as_ref().map(|it| it.device(self, root_label)).transpose()?);
        Ok(Vm {
            routing: Routing::default(),
            application,
            is_service,
            memory,
            shared_memory: table
                .shared_memory
                .clone()
                .map_or(SharedMemory::Window, Spanned::into_inner),
            passthrough: table.passthrough.clone(),
            regions: table.regions.clone(),
            schedule: Schedule::read(
                source,
                &table.priority,
                [&table.budget, &table.period],
                cores.most_sharers(),
            )?,
            cores,
            lifecycle,
            contents: Contents::default(),
            shell: table.shell,
            is_standalone: table.standalone,
            address: table.address.clone(),
            cmdline: table.cmdline.clone().map(Spanned::into_inner),
            own,
            devices,
            name,
        })
    }

    fn read_routing(&self, service: usize, table: &file::Vm) -> Result<Routing, Error> {
        let networks = self.networks.iter().filter(|network| network.service == service);
        let addresses = networks.map(|network| &network.address).chain(&table.address);
        let dns = table.dns.iter().map(|server| *server.get_ref()).collect();
        Routing::read(&self.source, table.gateway.as_ref(), dns, addresses.map(|it| *it.get_ref()))
    }

    fn check_spelling(&self, name: &Spanned<String>) -> Result<(), Error> {
        if is_plain_name(name.get_ref()) {
            return Ok(());
        }
        Err(self.source.at(
            name,
            format!(
                "a name is a letter and then letters, digits, - or _, {MAX_NAME_BYTES} at most"
            ),
        ))
    }

    fn check_name(&self, name: &Spanned<String>) -> Result<(), Error> {
        let problem = if ["console", "timer", "trestle"].contains(&name.get_ref().as_str()) {
            format!("the name `{name}` is taken by a part of Trestle")
        } else if self.vms.iter().any(|vm| vm.name == *name) {
            format!("two parts of the system are both named `{name}`")
        } else {
            return self.check_spelling(name);
        };
        Err(self.source.at(name, problem))
    }
}

/// Names go into XML, device trees, host names and paths, so they are plain.
pub fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(is_plain)
        && name.len() <= MAX_NAME_BYTES
}

fn check_packages(source: &Source, packages: &[Spanned<String>]) -> Result<(), Error> {
    packages.iter().find(|name| !is_package_name(name.get_ref())).map_or(Ok(()), |package| {
        Err(source.at(package, format!("`{package}` is not a Debian package's name")))
    })
}

/// Debian Policy, 5.6.1.
fn is_package_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() >= 2
        && name.starts_with(is_plain)
        && name.chars().all(|c| is_plain(c) || "+-.".contains(c))
}
