//! What a service VM needs to manage its guests: `trestlectl`, and a way to reach that.

use service_manifest::{
    ADMINISTRATOR_HOME, CARETAKER_MANIFEST, CONTROL_MANIFEST, DATA_DIRECTORY, ManagedGuest, Step,
};

use super::{Program, Software, argv};
use crate::Layout;
use crate::emit::{caretaker, update};

const ADMINISTRATOR: &str = "trestle";

impl Software {
    pub(super) fn add_control(&mut self, layout: &Layout, service: usize) {
        let guests = layout.vms[service].managed.iter().map(|&guest| {
            let devices = layout.system.vms[guest].devices.iter();
            let devices =
                devices.map(|device| (device.type_name.to_string(), device.service == service));
            ManagedGuest { name: layout.name(guest).into(), devices: devices.collect() }
        });
        let guests: Vec<_> = guests.collect();
        let is_caretaker = layout.system.is_caretaker(service);
        if is_caretaker {
            self.add_caretaking(layout);
        }
        if !guests.is_empty() || is_caretaker {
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

    fn add_caretaking(&mut self, layout: &Layout) {
        let plain = "manifests are plain data";
        self.write(
            CARETAKER_MANIFEST,
            serde_json::to_vec(&caretaker::manifest(layout)).expect(plain),
        );
        if let Some(updater) = update::updater(layout) {
            self.write(slots::UPDATER_MANIFEST, serde_json::to_vec(&updater).expect(plain));
        }
        // The card's own name then shows in the network's list of leases.
        let dhcp_clients = self.init.daemons.iter_mut().filter(|daemon| daemon[0] == "udhcpc");
        dhcp_clients.for_each(|client| client.extend(argv(["-x", "hostname:{hostname}"])));
        self.init.setup.push(Step::Run(argv([Program::Control.path(), "board", "begin"])));
        self.init.daemons.push(argv([Program::Control.path(), "board", "attend"]));
    }

    /// The one account that has keys has `trestlectl` for its shell.
    fn add_ssh(&mut self, keys: &[String], has_disk: bool) {
        let shell = Program::Control.path();
        self.packages.insert("dropbear-bin".into());
        let text = format!("{ADMINISTRATOR}:x:0:0::{ADMINISTRATOR_HOME}:{shell}\n");
        self.init.setup.push(Step::Append { file: "/etc/passwd".into(), text });
        self.write("/etc/shells", format!("{shell}\n"));
        self.write(&format!("{ADMINISTRATOR_HOME}/.ssh/authorized_keys"), keys.join("\n") + "\n");
        // The host key is made at the first connection.
        let source = format!("{}/ssh", if has_disk { DATA_DIRECTORY } else { "/run" });
        self.init.setup.push(Step::Mount { source, target: "/etc/dropbear".into(), kind: None });
        // No passwords, and no forwarding either way.
        self.init.daemons.push(argv(["dropbear", "-F", "-E", "-R", "-s", "-j", "-k", "-m"]));
    }
}
