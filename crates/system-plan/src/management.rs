//! What a service VM needs to manage its guests: a link to each one's VMM, and `trestlectl`.

use service_manifest::{CONTROL_MANIFEST, ManagedGuest, Step};
use vm_config::{Management, Served};

use crate::software::{DATA, argv};
use crate::{Plan, Program, Software};

const ADMINISTRATOR: &str = "trestle";
const HOME: &str = "/etc/trestle/administrator";

impl Plan {
    /// After the devices' links, whose numbers these follow.
    pub(crate) fn link_managers(&mut self) {
        for (guest, vm) in self.system.vms.iter().enumerate() {
            let (Some(service), Some(desk)) = (self.system.manager(guest), self.vms[guest].desk)
            else {
                continue;
            };
            let (peer, store) = (self.vms[guest].peer_number(service), self.vms[guest].store);
            let store_bytes = store.map_or(0, |store| store.size);
            self.vms[guest].config.management =
                Some(Management { peer, store_bytes, key: vm.lifecycle.key });
            let link = Served {
                label: ManagedGuest::link(vm.name.get_ref()),
                window: desk,
                peer: self.vms[service].peer_number(guest),
                shares_core: false,
                is_device: false,
            };
            self.vms[service].config.served.push(link);
            self.vms[service].managed.push(guest);
        }
    }

    pub(crate) fn add_control(&self, service: usize, software: &mut Software) {
        let guests = self.vms[service].managed.iter().map(|&guest| {
            let devices = self.system.vms[guest].devices.iter();
            let devices =
                devices.map(|device| (device.type_name.to_string(), device.service == service));
            ManagedGuest { name: self.name(guest).into(), devices: devices.collect() }
        });
        let guests: Vec<_> = guests.collect();
        if !guests.is_empty() {
            software.programs.insert(Program::Control);
            software.write(
                CONTROL_MANIFEST,
                serde_json::to_vec(&guests).expect("manifests are plain data"),
            );
        }
        let keys = &self.system.vms[service].contents.ssh_keys;
        if !keys.is_empty() {
            software.add_ssh(keys, self.hardware(service).any(|device| device.disk.is_some()));
        }
    }
}

impl Software {
    /// The one account that has keys has `trestlectl` for its shell.
    fn add_ssh(&mut self, keys: &[String], has_disk: bool) {
        let shell = Program::Control.path();
        self.packages.insert("dropbear-bin".into());
        self.files
            .entry("/etc/passwd".into())
            .or_default()
            .extend(format!("{ADMINISTRATOR}:x:0:0::{HOME}:{shell}\n").bytes());
        self.write("/etc/shells", format!("{shell}\n"));
        self.write(&format!("{HOME}/.ssh/authorized_keys"), keys.join("\n") + "\n");
        // The host key is made at the first connection.
        let source = format!("{}/ssh", if has_disk { DATA } else { "/run" });
        self.init.setup.push(Step::Mount { source, target: "/etc/dropbear".into(), kind: None });
        // No passwords, and no forwarding either way.
        self.init.daemons.push(argv(["dropbear", "-F", "-E", "-R", "-s", "-j", "-k", "-m"]));
    }
}
