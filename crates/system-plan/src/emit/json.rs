//! What `check --json` prints of a system that fits. Sizes and addresses are in bytes.

use serde_json::{Value, json};

use super::report::Report;
use crate::Layout;
use crate::system::{SharedMemory, SystemVolume};

pub fn describe(layout: &Layout) -> Value {
    let system = &layout.system;
    let components = system.components.iter();
    let regions = system.regions.iter();
    let volumes = system.volumes().into_iter().filter(|it| !it.declared.name.is_root());
    json!({
        "system": system.name(),
        "board": layout.board.name,
        "vms": Vec::from_iter((0..layout.vms.len()).map(|index| vm(layout, index))),
        "components": Vec::from_iter(components.map(|it| json!({
            "name": it.name.get_ref(),
            "core": it.core.get_ref(),
        }))),
        "cores": Vec::from_iter((0..layout.board.cores).map(|core| {
            Vec::from_iter(system.claims().filter(|it| it.core == core).map(|it| it.name))
        })),
        "regions": Vec::from_iter(regions.map(|it| json!({
            "name": it.name.get_ref(),
            "size": it.size,
        }))),
        "volumes": Vec::from_iter(volumes.map(volume)),
    })
}

fn vm(layout: &Layout, index: usize) -> Value {
    let (vm, placed) = (&layout.system.vms[index], &layout.vms[index]);
    let devices = vm.devices.iter().enumerate().map(|(number, device)| {
        json!({
            "label": device.label,
            "type": device.type_name.get_ref(),
            "backend": device.backend.name,
            "service": layout.name(device.service),
            "volume": device.storage.as_ref().map(|used| used.name.get_ref()),
            "window": placed.windows.get(number).map(|window| window.size),
        })
    });
    json!({
        "name": layout.name(index),
        "role": if vm.is_service { "service" } else { "guest" },
        "memory": placed.ram.size,
        "address": placed.ram.base.0,
        "vcpus": vm.cores.vcpus(),
        "cores": vm.cores.of_vcpus(),
        "shares_all_memory": vm.shared_memory == SharedMemory::All,
        "passthrough": Vec::from_iter(vm.passthrough.iter().map(|name| name.get_ref())),
        "does_dma": layout.dma_limit(index).is_some(),
        "devices": Vec::from_iter(devices),
        "exposure": Report { layout }.exposure(index),
    })
}

fn volume(SystemVolume { declared, source }: SystemVolume) -> Value {
    json!({
        "name": declared.name,
        "kind": declared.kind,
        "size": declared.size,
        "serial": (declared.kind == volumes::Kind::Disk).then(|| declared.name.serial()),
        "is_imported": source.is_some(),
        "users": declared.users,
    })
}
