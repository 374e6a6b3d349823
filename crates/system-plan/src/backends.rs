//! What a service VM runs for each device that it serves, and what it tells its bridge.

use std::path::{Path, PathBuf};

use service_manifest::{self as manifest, BlockBackend, Kind, Limits, Mac, NetBackend, Step};

use crate::networks::bridge_name;
use crate::software::{DATA, argv};
use crate::system::{Daemon, Device, DeviceKind, Disk, Nic, Profile, SharedMemory, Vm};
use crate::{Plan, Program, Software};

impl Software {
    /// The guest's side of a device.
    pub(crate) fn add_driver(&mut self, device: &Device) {
        let DeviceKind::Daemon(daemon) = &device.kind else { return };
        self.kernel_config.extend(daemon.kernel_config.iter().cloned());
        let mount = |target| Step::Mount {
            source: daemon.tag.clone(),
            target,
            kind: Some("virtiofs".into()),
        };
        self.init.setup.extend(daemon.mount.clone().map(mount));
    }

    /// The service VM's side.
    fn add_daemon(&mut self, daemon: &Daemon) {
        self.kernel_config.extend(daemon.kernel_config.iter().cloned());
        self.packages.extend(daemon.recipe.packages.iter().cloned());
        self.crates.extend(daemon.recipe.from_crate.clone());
        self.files.extend(daemon.files.clone());
        let Some(mock) = &daemon.recipe.mock else { return };
        mock.files.iter().for_each(|(path, text)| self.write(path, text.as_str()));
        let setup: Vec<Step> = mock.setup.iter().cloned().map(Step::Run).collect();
        if !setup.iter().all(|step| self.init.setup.contains(step)) {
            self.init.setup.extend(setup);
        }
    }
}

impl Disk {
    fn path(&self) -> PathBuf {
        Path::new(DATA).join(Self::FOLDER).join(self.name.get_ref())
    }

    /// None for a folder.
    fn image(&self) -> Option<manifest::Image> {
        let (size, read_only) = (self.size, self.read_only);
        Some(manifest::Image { path: self.path(), format: self.format?, size, read_only })
    }

    fn folder(&self) -> Option<manifest::Folder> {
        let folder = manifest::Folder { path: self.path(), read_only: self.read_only };
        self.format.is_none().then_some(folder)
    }
}

impl Plan {
    pub fn disks(&self) -> impl Iterator<Item = &Disk> {
        self.system.vms.iter().flat_map(|vm| &vm.devices).filter_map(Device::storage)
    }

    pub(crate) fn add_backends(&self, service: usize, software: &mut Software) {
        for &(guest, number) in &self.vms[service].served {
            let device = &self.system.vms[guest].devices[number];
            // An unlimited NIC is the one device that is never relayed.
            if !matches!(device.kind, DeviceKind::Net(_)) || device.limits != Limits::default() {
                software.programs.insert(Program::Relay);
            }
            match &device.kind {
                DeviceKind::Block(block) => match block.backend {
                    BlockBackend::TrestleBlock => _ = software.programs.insert(Program::Block),
                    BlockBackend::QemuStorageDaemon => {
                        _ = software.packages.insert("qemu-utils".into())
                    }
                },
                DeviceKind::Net(nic) => match nic.backend {
                    NetBackend::TrestleNet => _ = software.programs.insert(Program::Net),
                    NetBackend::Passt => _ = software.packages.insert("passt".into()),
                    NetBackend::VhostNet => {}
                },
                DeviceKind::Daemon(daemon) => software.add_daemon(daemon),
            }
        }
    }

    pub(crate) fn add_bridge(&self, service: usize, software: &mut Software) {
        // First, as the real devices' interrupts come through it. A minimal kernel has it built in.
        if software.profile == Profile::Standard {
            software.programs.insert(Program::Module);
            software.init.setup.insert(0, Step::LoadModule(Program::Module.path().into()));
        }
        if !self.vms[service].served.is_empty() {
            software.programs.insert(Program::Bridge);
            let json = serde_json::to_vec(&self.served_devices(service));
            software.write(manifest::BRIDGE_MANIFEST, json.expect("manifests are plain data"));
            software.init.daemons.insert(0, argv([Program::Bridge.path()]));
        }
    }

    /// The bridge's manifest.
    pub fn served_devices(&self, service: usize) -> Vec<manifest::Device> {
        let links = self.vms[service].served.iter().zip(&self.vms[service].config.served);
        let lease = self.uplink_lease(service);
        let devices = (0..).zip(links).map(|(index, (&(guest, number), link))| {
            let vm = &self.system.vms[guest];
            let device = &vm.devices[number];
            // It copies the service VM's addresses when it starts.
            let is_passt =
                matches!(device.kind, DeviceKind::Net(Nic { backend: NetBackend::Passt, .. }));
            manifest::Device {
                label: link.label.clone(),
                window_base: self.window(guest, number).1,
                window_size: link.window.size,
                queue_sizes: device.queue_sizes(vm.shared_memory),
                is_polled: self.vms[guest].config.virtio[number].is_polled,
                user: Some((1 + index) * manifest::Device::IDS),
                awaited: lease.as_ref().filter(|_| is_passt).map(Into::into),
                virtio_id: device.virtio_id(),
                limits: device.limits,
                device_files: match &device.kind {
                    DeviceKind::Daemon(daemon) => daemon.device_files(),
                    _ => Vec::new(),
                },
                kind: self.backend(vm, device, index),
            }
        });
        devices.collect()
    }

    fn backend(&self, vm: &Vm, device: &Device, index: u32) -> Kind {
        match &device.kind {
            DeviceKind::Block(block) => Kind::Block(manifest::Block {
                image: block.image().expect("a block device has an image"),
                request_limit: (vm.shared_memory == SharedMemory::Window)
                    .then_some(Disk::WINDOW_LIMIT),
                backend: block.backend,
            }),
            DeviceKind::Net(nic) => Kind::Net(manifest::Net {
                tap: format!("tap{index}"),
                bridge: bridge_name(nic.network),
                allows_any_mac: nic.allows_any_mac,
                allows_any_ip: nic.allows_any_ip,
                address: nic.address.fixed(),
                others_addresses: (self.nics_on(device.service, nic.network))
                    .filter_map(|(_, other)| other.address.fixed())
                    .filter(|&other| Some(other) != nic.address.fixed())
                    .collect(),
                mac: nic.mac.as_ref().map_or_else(
                    || Mac::Derived { board_identity: self.identity(device.service) },
                    |mac| Mac::Fixed(*mac.get_ref()),
                ),
                backend: nic.backend,
            }),
            DeviceKind::Daemon(daemon) if daemon.is_in_kernel => {
                Kind::KernelVsock { cid: daemon.cid }
            }
            DeviceKind::Daemon(daemon) => Kind::Custom(manifest::Custom {
                command: daemon.command(),
                socket_suffix: daemon.recipe.socket_suffix.clone(),
                config_len: daemon.recipe.config_size,
                hidden_features: daemon.recipe.hidden_features.iter().map(|bit| 1 << bit).sum(),
                image: daemon.storage.as_ref().and_then(Disk::image),
                folder: daemon.storage.as_ref().and_then(Disk::folder),
            }),
        }
    }

    fn identity(&self, service: usize) -> Option<PathBuf> {
        let nic_address = || Some(format!("/sys/class/net/{}/address", self.uplink(service)?));
        self.board.identity.clone().or_else(nic_address).map(Into::into)
    }
}
