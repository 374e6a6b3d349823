//! What a service VM's bridge is told about each device that it serves.

use std::path::PathBuf;

use service_manifest::{
    Carries, Launch, Limits, Mac, Net, Protocol, Queue, ServedDevice, Storage, Values,
};

use crate::layout::networks::{bridge_name, lease_file};
use crate::system::{Device, Nic};
use crate::{Hypervisor, Layout, device_type};

const NET_CONTROL_QUEUE: Queue =
    Queue { carries: Carries::Requests, entries: 8, entries_with_large_pages: 8 };

pub fn manifest(layout: &Layout, service: usize) -> Vec<ServedDevice> {
    let links = (0..).zip(&layout.vms[service].served);
    links.map(|(link, &(guest, number))| served_device(layout, link, guest, number)).collect()
}

fn served_device(layout: &Layout, link: u32, guest: usize, number: usize) -> ServedDevice {
    let device = &layout.system.vms[guest].devices[number];
    let (description, backend) = (&device.description, &device.backend);
    let virtio = &layout.vms[guest].config.virtio[number];
    let has_own_window = virtio.own_window.is_some();
    let window = virtio.own_window.unwrap_or(layout.vms[guest].config.ram);
    let mut values = device.values.clone();
    values
        .extend(device.nic.as_ref().map(|nic| ("mtu".into(), layout.mtu(nic.network).to_string())));
    values.insert("is_on_card".into(), layout.board.card.is_some().to_string());
    values.insert("is_on_sel4".into(), (layout.hypervisor == Hypervisor::Sel4).to_string());
    // Each queue has its own relay, so several would multiply a limit.
    let is_spread = backend.queues_for_each_vcpu && device.limits == Limits::default();
    let vcpus = if is_spread { layout.vms[guest].config.vcpus } else { 1 };
    let queue_sets = u16::try_from(vcpus).expect("a VM has few vCPUs");
    values.insert("queue_sets".into(), queue_sets.to_string());
    let is_folder =
        |device: &&Device| device.description.storage == Some(device_type::Storage::Folder);
    let folders = layout.served_devices(device.service).filter(is_folder).count() as u64;
    ServedDevice {
        memory_sharers: folders.try_into().ok().filter(|_| is_folder(&device)),
        label: device.label.clone(),
        window_base: window.base.0,
        window_size: window.size,
        queues: queues(device, queue_sets, has_own_window),
        protocol: match (&device.nic, description.protocol) {
            (Some(nic), _) => Protocol::Net(net(layout, link, device, nic, queue_sets)),
            (None, device_type::Protocol::Block) => {
                let cap = description.window_request.filter(|_| has_own_window);
                Protocol::Block { request_bytes: cap.and_then(|size| size.0.try_into().ok()) }
            }
            (None, _) => Protocol::Plain,
        },
        storage: storage(layout, device),
        limits: device.limits,
        launch: launch(device, &values, virtio.is_polled),
        values,
        recovery: backend.recovery,
        hang: backend.hang,
        hidden_features: backend.hidden_features.iter().map(|bit| 1 << bit).sum(),
        user: Some((1 + link) * ServedDevice::IDS),
        awaited: awaited(layout, device).map(PathBuf::from),
        device_files: backend.device_files.iter().map(|file| device.expand(file)).collect(),
    }
}

fn queues(device: &Device, sets: u16, has_own_window: bool) -> Vec<Queue> {
    let set = device.description.queues.iter().map(|described| {
        let (entries, with_large_pages) = if has_own_window {
            // All sets together take no more of the window than one would.
            let part = |entries: u16| entries / sets.next_power_of_two();
            let entries = described.in_window.unwrap_or(described.entries);
            (part(entries), part(described.with_large_pages.unwrap_or(entries)))
        } else {
            (described.entries, described.entries)
        };
        Queue { carries: described.carries, entries, entries_with_large_pages: with_large_pages }
    });
    let mut queues = Vec::from_iter(set).repeat(sets.into());
    queues.extend((device.nic.is_some() && sets > 1).then_some(NET_CONTROL_QUEUE));
    queues
}

fn storage(layout: &Layout, device: &Device) -> Option<Storage> {
    device.storage.as_ref().map(|used| Storage {
        volume: layout.system.declared(used),
        read_only: used.read_only,
        sector_size: used.sector_size,
        is_attachable: device.description.storage == Some(device_type::Storage::AttachableImage),
    })
}

fn launch(device: &Device, values: &Values, is_polled: bool) -> Launch {
    let mut launch = device.backend.launch.clone();
    if let Launch::Daemon(daemon) = &mut launch {
        let is_set = |flag: &String| values.get(flag).is_some_and(|value| value == "true");
        let for_flags = device.backend.arguments_if.iter().filter(|(flag, _)| is_set(flag));
        let for_polling = device.backend.polling_arguments.iter().filter(|_| is_polled);
        let added = for_flags.map(|(_, arguments)| arguments).chain(for_polling);
        daemon.command.extend(added.flatten().cloned());
    }
    launch
}

fn awaited(layout: &Layout, device: &Device) -> Option<String> {
    if device.backend.uses_own_sockets {
        // It copies the service VM's addresses when it starts.
        return layout.leasing_bridge(device.service).map(|bridge| lease_file(&bridge));
    }
    device.backend.awaits.as_ref().map(|path| device.expand(path))
}

fn net(layout: &Layout, link: u32, device: &Device, nic: &Nic, queue_pairs: u16) -> Net {
    let neighbours = layout.nics_on(device.service, nic.network);
    let addresses = neighbours.filter_map(|(_, other)| other.address.fixed());
    Net {
        has_tap: nic.is_on_network,
        tap: format!("tap{link}"),
        bridge: bridge_name(nic.network),
        allows_any_mac: nic.allows_any_mac,
        allows_any_ip: nic.allows_any_ip,
        address: nic.address.fixed(),
        others_addresses: addresses.filter(|&other| Some(other) != nic.address.fixed()).collect(),
        mac: match &nic.mac {
            Some(mac) => Mac::Fixed(*mac.get_ref()),
            None => Mac::Derived { board_identity: board_identity(layout, device.service) },
        },
        mtu: layout.mtu(nic.network),
        queue_pairs,
    }
}

fn board_identity(layout: &Layout, service: usize) -> Option<PathBuf> {
    let nic_address = || Some(format!("/sys/class/net/{}/address", layout.uplink(service)?));
    layout.board.identity.clone().or_else(nic_address).map(Into::into)
}
