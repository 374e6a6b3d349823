use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::{Application, Argv, Service};

pub const INIT_MANIFEST: &str = "/etc/trestle/init.json";

/// The initramfs holds the layers of the built-in root, from the lowest: Debian's packages and what
/// their install scripts have added, each as a squashfs, and a folder of Trestle's files.
pub const PACKAGES_LAYER: &str = "/layers/packages.squashfs";
pub const INSTALLED_LAYER: &str = "/layers/installed.squashfs";
pub const FILES_LAYER: &str = "/layers/files";
/// The system file's `files`. As a layer they would hide the links and owners of folders below,
/// so init moves them into the root.
pub const USER_FILES: &str = "/layers/user";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Init {
    pub hostname: String,
    /// Whether the console has a root shell.
    pub shell: bool,
    /// The serial port on which the host tool may run commands.
    pub agent: Option<String>,
    /// The watchdog's time-out, if there is one to keep from running out.
    pub watchdog_seconds: Option<u32>,
    /// The address of the registers that lead to the board's keeper, if it has one.
    pub post: Option<u64>,
    /// The address of what the board's caretaker tells this VM.
    pub notice: Option<u64>,
    /// Device files that appear late, and that have to be there before anything else.
    pub devices: Vec<String>,
    /// Kernel modules to load, in order.
    pub modules: Vec<String>,
    /// What takes the place of the built-in root.
    pub application: Option<Application>,
    /// Done in order. The VM fails to start if one does.
    pub setup: Vec<Step>,
    /// Then started, and started again whenever they end. `{hostname}` is the name that the VM then has.
    pub daemons: Vec<Argv>,
    /// Then these are waited for, for a few seconds.
    pub awaited: Vec<String>,
    /// Then the user's own commands run once, in order,
    pub startup: Vec<Argv>,
    /// and the user's own daemons start, each once the one before is ready.
    pub services: Vec<Service>,
}

/// Only `Run` needs a program, so that a VM can do without BusyBox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Run(Argv),
    Write {
        file: String,
        value: String,
    },
    Append {
        file: String,
        text: String,
    },
    /// The ext4 on the disk with this serial number, which is made if the disk is blank.
    MountDisk {
        serial: String,
        target: String,
        read_only: bool,
    },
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
    AddDefaultRoute(Ipv4Addr),
}
