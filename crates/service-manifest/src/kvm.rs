use serde::{Deserialize, Serialize};
use vm_config::VmConfig;

use crate::ServedDevice;

/// One guest on the KVM host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KvmGuest {
    pub vm: VmConfig,
    pub kernel: String,
    pub initrd: String,
    pub devices: Vec<ServedDevice>,
    /// The serial ports of its console, its agent and its log.
    pub ports: [String; 3],
}
