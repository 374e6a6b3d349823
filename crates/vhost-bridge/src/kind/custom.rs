//! Any vhost-user daemon, run as the manifest says.

use std::process::{Command, Stdio};

use anyhow::{Context, Error, Result};
use service_manifest::{BridgeOptions, Custom, Folder};

use super::{Kind, image, share};
use crate::backend::{Backend, Daemon, Launch, Site};

impl Kind for Custom {
    fn launch(&mut self, site: Site) -> Result<Box<dyn Backend>> {
        let mut paths = vec![("{socket}", site.socket()), ("{run}", site.folder())];
        if let Some(Folder { path: folder, read_only }) = &self.folder {
            share::prepare(folder).with_context(|| format!("folder {}", folder.display()))?;
            paths.push(("{folder}", site.sandbox.expose(folder, *read_only)?));
        }
        if let Some(image) = &self.image {
            paths.push((
                "{image}",
                site.sandbox.expose(&image::prepare(image, site)?, image.read_only)?,
            ));
        }
        let fill = |word: &String| {
            paths.iter().fold(word.clone(), |word, (name, path)| {
                word.replace(name, &path.to_string_lossy())
            })
        };
        let words: Vec<String> = self.command.iter().map(fill).collect();
        let (options, words) = BridgeOptions::split(&words).map_err(Error::msg)?;
        let (program, arguments) = words.split_first().context("its command is empty")?;
        let mut command = Command::new(program);
        command.args(arguments);
        let mut socket = site.socket().into_os_string();
        socket.push(&self.socket_suffix);
        let (socket, config_len) = (socket.into(), self.config_len);
        let launch = Launch { command, input: Stdio::null(), socket, config_len };
        Daemon::launch_with(options, launch, site)
    }

    fn features(&self, backend: u64) -> u64 {
        backend & !self.hidden_features
    }
}
