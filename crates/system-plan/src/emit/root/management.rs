//! What a service VM needs to manage its guests: `trestlectl`, and a way to reach that.

use service_manifest::{CONTROL_MANIFEST, DATA_DIRECTORY, ManagedGuest, Step};

use super::{Program, Software, argv};
use crate::Layout;

const ADMINISTRATOR: &str = "trestle";
const HOME: &str = "/etc/trestle/administrator";

impl Software {
    pub(super) fn add_control(&mut self, layout: &Layout, service: usize) {
        let guests = layout.vms[service].managed.iter().map(|&guest| {
            let devices = layout.system.vms[guest].devices.iter();
            let devices =
                devices.map(|device| (device.type_name.to_string(), device.service == service));
            ManagedGuest { name: layout.name(guest).into(), devices: devices.collect() }
        });
        let guests: Vec<_> = guests.collect();
        let is_updater = layout.updating().is_some_and(|(update, _)| update.updater == service);
        if let Some(updater) = crate::emit::update::updater(layout).filter(|_| is_updater) {
            let manifest = serde_json::to_vec(&updater).expect("manifests are plain data");
            self.write(slots::UPDATER_MANIFEST, manifest);
            self.init.daemons.push(argv([Program::Control.path(), "board", "confirm"]));
        }
        if !guests.is_empty() || is_updater {
            self.programs.insert(Program::Control);
            self.write(
                CONTROL_MANIFEST,
                serde_json::to_vec(&guests).expect("manifests are plain data"),
            );
        }
        let keys = &layout.system.vms[service].contents.ssh_keys;
        if !keys.is_empty() {
            self.add_ssh(keys, layout.hardware(service).any(|device| device.disk.is_some()));
        }
    }

    /// The one account that has keys has `trestlectl` for its shell.
    fn add_ssh(&mut self, keys: &[String], has_disk: bool) {
        let shell = Program::Control.path();
        self.packages.insert("dropbear-bin".into());
        let text = format!("{ADMINISTRATOR}:x:0:0::{HOME}:{shell}\n");
        self.init.setup.push(Step::Append { file: "/etc/passwd".into(), text });
        self.write("/etc/shells", format!("{shell}\n"));
        self.write(&format!("{HOME}/.ssh/authorized_keys"), keys.join("\n") + "\n");
        // The host key is made at the first connection.
        let source = format!("{}/ssh", if has_disk { DATA_DIRECTORY } else { "/run" });
        self.init.setup.push(Step::Mount { source, target: "/etc/dropbear".into(), kind: None });
        // No passwords, and no forwarding either way.
        self.init.daemons.push(argv(["dropbear", "-F", "-E", "-R", "-s", "-j", "-k", "-m"]));
    }
}
