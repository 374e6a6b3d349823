//! What the planner would tell a bridge.

use service_manifest::{
    Carries, Daemon, Hang, Launch, Protocol, Queue, Recovery, ServedDevice, Storage,
};
use volumes::{Declared, Kind};

use super::{PROGRAMS, WINDOW};

pub fn queues(carries: Carries) -> Vec<Queue> {
    vec![Queue { carries, entries: 64, entries_with_large_pages: 16 }; 2]
}

/// Its backend can be replaced at any time.
pub fn custom(command: &[&str], config_size: u32) -> ServedDevice {
    let command = command.iter().map(|&word| word.into()).collect();
    ServedDevice {
        label: "guest.0".into(),
        window_base: WINDOW.base,
        window_size: WINDOW.size,
        queues: queues(Carries::Buffers),
        protocol: Protocol::Plain,
        storage: None,
        limits: Default::default(),
        launch: Launch::Daemon(Daemon { command, config_size, ..Daemon::default() }),
        values: Default::default(),
        recovery: Recovery::Resume,
        hang: Hang { request_seconds: 30, ping_seconds: None },
        hidden_features: 0,
        user: None,
        awaited: None,
        device_files: Vec::new(),
        memory_sharers: None,
    }
}

/// The test's fake answers on its socket.
pub fn stand_in(config_size: u32) -> ServedDevice {
    custom(&[&format!("{PROGRAMS}/stand-in"), "--socket", "{socket}"], config_size)
}

/// On qemu-storage-daemon.
pub fn disk(name: &str, size: u64) -> ServedDevice {
    let volume = Declared {
        name: name.parse().unwrap(),
        kind: Kind::Disk,
        size: Some(size),
        sector_bytes: 512,
        renamed_from: None,
        is_writable: true,
        users: vec!["guest.0".into()],
        link: name.into(),
    };
    let storage = Storage { volume, read_only: false, sector_size: 512, is_attachable: true };
    ServedDevice {
        queues: queues(Carries::BlockRequests),
        protocol: Protocol::Block { request_bytes: None },
        storage: Some(storage),
        launch: Launch::QemuStorageDaemon,
        recovery: Recovery::Relay,
        ..stand_in(0)
    }
}
