use std::path::PathBuf;
use std::time::Duration;

use store::Store;

/// What depends on the machine that the bridge runs on, not on the device.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Holds the backends' sockets. It is created if missing.
    pub run_directory: PathBuf,
    pub relay_program: PathBuf,
    pub store: Store,
    /// How long a backend may take to listen, or to answer.
    pub reply_deadline: Duration,
    /// How long a backend has between SIGTERM and SIGKILL.
    pub exit_deadline: Duration,
}

impl Default for Settings {
    /// Long enough for a busy emulated board, and well short of the VMM's own deadline.
    fn default() -> Self {
        Self {
            run_directory: service_manifest::RUN_DIRECTORY.into(),
            relay_program: "trestle-relay".into(),
            store: Store::default(),
            reply_deadline: Duration::from_secs(30),
            exit_deadline: Duration::from_secs(1),
        }
    }
}
