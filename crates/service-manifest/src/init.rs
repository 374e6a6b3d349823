use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::Argv;

pub const INIT_MANIFEST: &str = "/etc/trestle/init.json";

/// The initramfs holds Debian's packages as a squashfs, and our files in a folder that overlays it.
pub const PACKAGES_LAYER: &str = "/layers/packages.squashfs";
pub const FILES_LAYER: &str = "/layers/files";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Init {
    pub hostname: String,
    /// Whether the console has a root shell.
    pub shell: bool,
    /// The serial port on which the host tool may run commands.
    pub agent: Option<String>,
    /// The watchdog's time-out, if there is one to keep from running out.
    pub watchdog_seconds: Option<u32>,
    /// Device files that appear late, and that have to be there before anything else.
    pub devices: Vec<String>,
    /// Done in order. The VM fails to start if one does.
    pub setup: Vec<Step>,
    /// Then started, and started again whenever they end.
    pub daemons: Vec<Argv>,
    /// Then these are waited for, for a few seconds.
    pub awaited: Vec<String>,
    /// Then the user's own commands run once, in order,
    pub startup: Vec<Argv>,
    /// and the user's own daemons start.
    pub services: Vec<Argv>,
}

/// Only `Run` needs a program, so that a VM can do without BusyBox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Run(Argv),
    Write {
        file: String,
        value: String,
    },
    LoadModule(String),
    /// With no `kind`, `source` is a folder. Missing folders are made.
    Mount {
        source: String,
        target: String,
        kind: Option<String>,
    },
    BringUp(String),
    AddBridge {
        name: String,
        mtu: u16,
    },
    AddVlan {
        name: String,
        port: String,
        id: u16,
    },
    Join {
        port: String,
        bridge: String,
    },
    AddAddress {
        interface: String,
        host: Ipv4Addr,
        prefix: u8,
    },
}
