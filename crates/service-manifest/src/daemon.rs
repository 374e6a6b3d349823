use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Argv, Image};

/// Any other vhost-user daemon.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Custom {
    /// In an argument, `{socket}` stands for the path at which the daemon must listen, `{run}` for
    /// a folder of its own, and `{image}` and `{folder}` for the fields below.
    pub command: Argv,
    /// What the daemon adds to the socket's path, as some number their sockets.
    pub socket_suffix: String,
    /// How much config space to fetch from the daemon.
    pub config_len: u32,
    /// Feature bits that the driver is not offered.
    pub hidden_features: u64,
    pub image: Option<Image>,
    /// Made if missing, and replaced by its [`seed_of`] if there is one.
    pub folder: Option<PathBuf>,
}

/// The name of the tar archive, beside a shared folder, that is waiting to become that folder.
pub fn seed_of(folder: &str) -> String {
    format!(".{folder}.seed")
}
