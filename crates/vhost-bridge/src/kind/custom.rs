//! Any vhost-user daemon, run as the manifest says.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use service_manifest::Custom;

use super::{Kind, image, share};
use crate::backend::{Backend, Daemon, Launch, Site};

impl Kind for Custom {
    fn launch(&mut self, site: Site) -> Result<Box<dyn Backend>> {
        let mut paths = vec![("{socket}", site.socket()), ("{run}", site.folder())];
        if let Some(folder) = &self.folder {
            share::prepare(folder).with_context(|| format!("folder {}", folder.display()))?;
            paths.push(("{folder}", folder.clone()));
        }
        if let Some(image) = &self.image {
            paths.push(("{image}", image::prepare(image, site)?));
        }
        let fill = |word: &String| {
            paths.iter().fold(word.clone(), |word, (name, path)| {
                word.replace(name, &path.to_string_lossy())
            })
        };
        let (program, arguments) = self.command.split_first().context("its command is empty")?;
        let mut command = Command::new(program);
        command.args(arguments.iter().map(fill));
        let mut socket = site.socket().into_os_string();
        socket.push(&self.socket_suffix);
        let (socket, config_len) = (socket.into(), self.config_len);
        Daemon::launch(Launch { command, input: Stdio::null(), socket, config_len }, site)
    }

    fn features(&self, backend: u64) -> u64 {
        backend & !self.hidden_features
    }
}
