//! What each end of a device needs: a driver in the guest, and a backend in the service VM.

use service_manifest::{BRIDGE_MANIFEST, ServedDevice, Step};

use super::{Program, Software, argv};
use crate::system::{Device, Profile};

impl Software {
    fn add_kernel_options(&mut self, device: &Device) {
        self.kernel_config.extend(device.description.kernel.options());
        self.kernel_config.extend(device.description.kernel_config.iter().cloned());
    }

    pub(super) fn add_driver(&mut self, device: &Device) {
        self.add_kernel_options(device);
        if let (Some(how), Some(target)) = (&device.description.mount, &device.mount) {
            self.init.setup.push(Step::Mount {
                source: device.expand(&how.source),
                target: target.clone(),
                kind: Some(how.file_system.clone()),
            });
        }
    }

    pub(super) fn add_backend(&mut self, device: &Device, served: &ServedDevice) {
        let backend = &device.backend;
        self.add_kernel_options(device);
        self.backends.extend(backend.programs.iter().cloned());
        self.packages.extend(backend.packages.iter().cloned());
        self.crates.extend(backend.from_crate.clone());
        self.files.extend(backend.files.contents().chain(device.files.clone()));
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
            self.init.setup.insert(0, Step::LoadModule(Program::Module.path().into()));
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
