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
    /// Device files that appear late, and that have to be there before anything else.
    pub devices: Vec<String>,
    /// Run in order. The VM fails to start if one does.
    pub setup: Vec<Argv>,
    /// Then each of these files is written with its value.
    pub settings: Vec<(String, String)>,
    /// Then started, and started again whenever they end.
    pub daemons: Vec<Argv>,
    /// The VM is up once these exist, or once it has waited a few seconds for them.
    pub awaited: Vec<String>,
    /// Folders to make for the setup to mount things on.
    pub mounts: Vec<String>,
}
