//! The root file system of each built-in VM.

mod devices;
mod management;
mod networks;
mod software;
mod storage;

use service_manifest::{Application, ServedDevice};
use software::argv;
pub use software::{Program, Software};

use super::bridge;
use crate::system::Profile;
use crate::{Access, Layout};

const REGION_DRIVERS: &[&str] = &["CONFIG_UIO=y", "CONFIG_UIO_PDRV_GENIRQ=y"];
const VLAN_DRIVERS: &[&str] = &["CONFIG_VLAN_8021Q=y"];
const QUOTA_DRIVERS: &[&str] = &["CONFIG_CGROUPS=y", "CONFIG_MEMCG=y"];
const VERITY_DRIVERS: &[&str] = &[
    "CONFIG_MD=y",
    "CONFIG_BLK_DEV_DM=y",
    "CONFIG_DM_VERITY=y",
    "CONFIG_CRYPTO=y",
    "CONFIG_CRYPTO_SHA256_ARM64=y",
];
/// The groups of kernel options that no device type lists.
pub const OTHER_DRIVERS: [&[&str]; 4] =
    [REGION_DRIVERS, VLAN_DRIVERS, QUOTA_DRIVERS, VERITY_DRIVERS];

/// None for a guest with its own kernel.
pub fn software(layout: &Layout, index: usize, access: Access) -> Option<Software> {
    let vm = Some(&layout.system.vms[index]).filter(|vm| vm.own.is_none())?;
    let mut software = common_software(layout, index, access);
    if vm.is_service {
        let served = bridge::manifest(layout, index);
        software.add_service(layout, index, &served);
        software.add_bridge(&served);
        software.add_control(layout, index);
    } else {
        software.add_guest_interfaces(layout, index);
        software.add_guest_devices(&vm.devices);
    }
    Some(software)
}

pub(super) fn common_software(layout: &Layout, index: usize, access: Access) -> Software {
    let (vm, contents) = (&layout.system.vms[index], &layout.system.vms[index].contents);
    let mut software = match contents.profile {
        Profile::Standard => Software::bare(layout.name(index)),
        Profile::Minimal => Software::empty(layout.name(index)),
    };
    software.profile = contents.profile;
    software.board_kernel_config = layout.board.kernel_config.clone();
    software.install(&contents.packages);
    software.user_files = contents.files.clone();
    software.kernel_config.extend(contents.kernel_config.iter().map(ToString::to_string));
    if !vm.regions.is_empty() {
        software.add_drivers(REGION_DRIVERS);
    }
    software.init.application = vm.application.as_ref().map(|it| Application {
        serial: it.disk.serial(),
        container: it.container.clone(),
        verity: None,
    });
    if vm.application.is_some() && layout.system.update.is_some() {
        software.add_drivers(VERITY_DRIVERS);
        software.packages.insert("dmsetup".into());
    }
    (software.init.startup, software.init.services) =
        (contents.startup.clone(), contents.services.clone());
    let config = &layout.vms[index].config;
    software.init.watchdog_seconds = config.watchdog_seconds;
    software.init.post = config.has_post.then(|| config.map.post().0);
    software.init.notice = config.awaits_notice.then(|| config.map.notice().0);
    software.init.shell = access.opens(vm) && contents.profile == Profile::Standard;
    software.init.agent = access.opens(vm).then(|| "/dev/ttyAMA1".into());
    software
}

impl Software {
    /// The disk, the network and the backends.
    pub(super) fn add_service(&mut self, layout: &Layout, index: usize, served: &[ServedDevice]) {
        if let Some(disk) = layout.hardware(index).find_map(|device| device.disk.as_deref()) {
            self.add_data_disk(layout, disk);
        }
        for network in layout.networks_of(index) {
            self.add_network(layout, index, network);
        }
        self.add_routing([&layout.system.vms[index].routing]);
        for (device, served) in layout.served_devices(index).zip(served) {
            self.add_backend(device, served);
        }
    }
}
