//! What the keeper and the caretaker are told.

use service_manifest::{BundledGuest, Caretaker, RootDevice};
use vm_config::pd::KeeperSetup;
use vm_control::keeper::Plan;

use crate::Layout;
use crate::system::{Device, Vm};

pub fn keeper(layout: &Layout) -> Option<KeeperSetup> {
    let system = &layout.system;
    let those = |test: fn(&Vm) -> bool| {
        let vms = system.vms.iter().enumerate();
        vms.filter(|(_, vm)| test(vm)).map(|(index, _)| 1 << index).sum()
    };
    let plan = Plan {
        caretaker: *system.caretaker.as_ref()?.vm.get_ref(),
        services: those(|vm| vm.is_service),
        awaited: those(|vm| vm.own.is_none() && vm.lifecycle.no_autostart.is_none()),
        trial_seconds: system.update.as_ref().map_or(0, |update| update.trial_seconds),
    };
    Some(KeeperSetup {
        plan,
        boot_words: layout.board.boot_words()?,
        has_slots: system.update.is_some(),
        power: layout.board.power.clone()?,
    })
}

pub fn manifest(layout: &Layout) -> Option<Caretaker> {
    let (system, caretaker) = (&layout.system, layout.system.caretaker.as_ref()?);
    let own_index = *caretaker.vm.get_ref();
    let (map, vms) = (layout.vms[own_index].config.map, || system.vms.iter().enumerate());
    let root = |(_, vm): (usize, &Vm)| {
        let volume = vm.application.as_ref().filter(|_| system.update.is_some())?.disk.clone();
        Some((vm.name.to_string(), RootDevice { label: vm.devices.last()?.label.clone(), volume }))
    };
    let bundled = |(index, vm): (usize, &Vm)| {
        system.check_takes_bundles(index).ok()?;
        let guest = BundledGuest {
            shape: shape(layout, index),
            starts_with_board: vm.lifecycle.no_autostart.is_none(),
            says_when_ready: vm.own.is_none(),
            trial_seconds: system.update.as_ref()?.trial_seconds,
        };
        Some((vm.name.to_string(), guest))
    };
    let takes_identity = |(index, vm): (usize, &Vm)| {
        index == own_index || vm.own.is_none() && system.follows_caretaker(index)
    };
    Some(Caretaker {
        post: map.post().0,
        logbook: map.logbook().0,
        notices: map.notices().0,
        ports: super::microkit::port_names(layout),
        takes_identity: vms().map(takes_identity).collect(),
        own_index,
        time_servers: caretaker.time_servers.clone(),
        roots: vms().filter_map(root).collect(),
        bundled: vms().filter_map(bundled).collect(),
    })
}

/// A hash of all that a guest's images count on, and that the rest of the system decides.
pub fn shape(layout: &Layout, guest: usize) -> String {
    let (vm, config) = (&layout.system.vms[guest], &layout.vms[guest].config);
    let device = |device: &Device| {
        let nic = device.nic.as_ref().map(|it| (it.network, it.address, it.allows_any_ip));
        let volume = device.storage.as_ref().map(|it| (it.name.to_string(), it.size));
        format!("{} {:?} {nic:?} {volume:?}", device.type_name, device.values)
    };
    let facts = (
        env!("CARGO_PKG_VERSION"),
        (config.ram.size, config.vcpus, config.watchdog_seconds, config.awaits_notice),
        config.management.as_ref().map(|it| (it.store_bytes, it.key)),
        Vec::from_iter(vm.devices.iter().map(device)),
        Vec::from_iter(config.regions.iter().map(|region| (&region.name, region.range))),
        (&layout.vms[guest].hardware, vm.shell, vm.own.is_some()),
    );
    slots::sha256(format!("{facts:?}").as_bytes())[..16].into()
}
