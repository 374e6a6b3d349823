//! Any vhost-user daemon, run as the manifest says.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use service_manifest::Custom;

use super::Kind;
use crate::backend::{Backend, Daemon, Launch, Site};

impl Kind for Custom {
    fn launch(&mut self, site: Site) -> Result<Box<dyn Backend>> {
        let socket = site.socket();
        let socket = socket.to_str().context("the socket's path is not UTF-8")?;
        let (program, arguments) = self.command.split_first().context("its command is empty")?;
        let mut command = Command::new(program);
        command.args(arguments.iter().map(|argument| argument.replace("{socket}", socket)));
        let socket = format!("{socket}{}", self.socket_suffix).into();
        let launch = Launch { command, input: Stdio::null(), socket, config_len: self.config_len };
        Daemon::launch(launch, site.settings)
    }
}
