//! What each end of a device needs: a driver in the guest, and a backend in the service VM.

use std::path::Path;

use service_manifest::{BRIDGE_MANIFEST, ServedDevice, Step};

use super::{Program, Software, argv};
use crate::device_type::Mount;
use crate::system::{Device, Profile};

impl Software {
    fn add_kernel_options(&mut self, device: &Device, drivers: &[String]) {
        self.add_drivers(drivers);
        self.kernel_config.extend(device.description.kernel_config.iter().map(|it| it.to_string()));
    }

    pub(super) fn add_guest_devices(&mut self, devices: &[Device]) {
        devices.iter().for_each(|it| self.add_kernel_options(it, &it.description.drivers.guest));
        let mounted = devices.iter().filter_map(|device| Some((device.mount.as_ref()?, device)));
        let mut mounted = Vec::from_iter(mounted);
        // One that is inside another comes after it.
        mounted.sort_by_key(|(target, _)| Path::new(target).components().count());
        mounted.into_iter().for_each(|(target, device)| self.add_mount(device, target.clone()));
    }

    fn add_mount(&mut self, device: &Device, target: String) {
        let step = match (&device.description.mount, &device.storage) {
            (Some(Mount::Tag { file_system, source }), _) => Step::Mount {
                source: device.expand(source),
                target,
                kind: Some(file_system.clone()),
            },
            (Some(Mount::Ext4), Some(disk)) => {
                self.packages.extend((!disk.read_only).then(|| "e2fsprogs".into()));
                let serial = disk.name.get_ref().serial();
                Step::MountDisk { serial, target, read_only: disk.read_only }
            }
            _ => return,
        };
        self.init.setup.push(step);
    }

    pub(super) fn add_backend(&mut self, device: &Device, served: &ServedDevice) {
        let backend = &device.backend;
        self.add_kernel_options(device, &device.description.drivers.service);
        if served.memory_sharers.is_some() {
            self.add_drivers(super::QUOTA_DRIVERS);
            self.mount_cgroups();
        }
        self.install(&device.packages);
        self.user_files.extend(device.files.clone());
        self.backends.extend(backend.programs.iter().cloned());
        self.packages.extend(backend.packages.iter().cloned());
        self.crates.extend(backend.from_crate.clone());
        self.files.extend(backend.files.contents());
        if served.is_relayed() || served.queues.iter().any(|queue| queue.carries.can_be_refused()) {
            self.programs.insert(Program::Relay);
        }
        let Some(mock) = &device.description.mock else { return };
        self.files.extend(mock.files.contents());
        let setup: Vec<Step> = mock.setup.iter().cloned().map(Step::Run).collect();
        if !setup.iter().all(|step| self.init.setup.contains(step)) {
            self.init.setup.extend(setup);
        }
    }

    pub(super) fn add_bridge(&mut self, served: &[ServedDevice]) {
        // First, as the real devices' interrupts come through it. A minimal kernel has it built in.
        if self.profile == Profile::Standard {
            self.programs.insert(Program::Module);
            self.init.modules.push(Program::Module.path().into());
        }
        if !served.is_empty() {
            self.programs.insert(Program::Bridge);
            self.write(
                BRIDGE_MANIFEST,
                serde_json::to_vec(served).expect("manifests are plain data"),
            );
            self.init.daemons.insert(0, argv([Program::Bridge.path()]));
        }
    }
}
