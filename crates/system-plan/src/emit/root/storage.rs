//! What a service VM needs to keep its guests' disks and folders.

use service_manifest::{DATA_DIRECTORY, Step, VOLUME_MANIFEST};
use volumes::{Kind, LINK_FOLDER};

use super::{Program, Software, argv};
use crate::Layout;

impl Software {
    pub(super) fn add_data_disk(&mut self, layout: &Layout, device: &str) {
        let system = &layout.system;
        let declared: Vec<_> = system.volumes().into_iter().map(|it| it.declared).collect();
        let manifest = serde_json::to_vec(&declared).expect("manifests are plain data");
        self.write(VOLUME_MANIFEST, manifest);
        self.programs.insert(Program::DataDisk);
        let medium = if layout.board.card.is_some() { "card" } else { "disk" };
        self.init.setup.push(Step::Run(argv([Program::DataDisk.path(), medium, device])));
        self.streamline_disk(device);
        for folder in declared.iter().filter(|volume| volume.kind == Kind::Folder) {
            self.packages.insert("e2fsprogs".into());
            self.init.awaited.push(format!("{DATA_DIRECTORY}/{LINK_FOLDER}/{}", folder.link));
        }
        if system.volume_uses().any(|(_, used)| used.has_qcow2_name()) {
            self.packages.insert("qemu-utils".into());
        }
    }
}
