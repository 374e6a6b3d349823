use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Argv, Image};

/// Any other vhost-user daemon.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Custom {
    /// In an argument, `{socket}` stands for the path at which the daemon must listen, `{run}` for
    /// a folder of its own, and `{image}` and `{folder}` for the fields below. It may start with
    /// [`BridgeOptions`].
    pub command: Argv,
    /// What the daemon adds to the socket's path, as some number their sockets.
    pub socket_suffix: String,
    /// How much config space to fetch from the daemon.
    pub config_len: u32,
    /// Feature bits that the driver is not offered.
    pub hidden_features: u64,
    pub image: Option<Image>,
    pub folder: Option<Folder>,
}

/// Made if missing, and replaced by its [`seed_of`] if there is one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folder {
    pub path: PathBuf,
    pub read_only: bool,
}

/// What the bridge does for a daemon that counts on QEMU being its front end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BridgeOptions {
    /// `--config-writes=ignore` or `=whole`.
    pub config_writes: ConfigWrites,
    /// `--config-word=OFFSET:VALUE` shows the driver 32 bits in place of the daemon's.
    pub config_words: Vec<(u8, u32)>,
    /// `--display=PATH` is the framebuffer or file that a GPU daemon draws on.
    pub display: Option<String>,
    /// `--late-calls=QUEUE` delays that queue's interrupts.
    pub late_calls: Option<usize>,
}

/// How the driver's writes to config space reach the daemon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ConfigWrites {
    #[default]
    AsWritten,
    Ignore,
    /// With all earlier ones, as a write of the whole space.
    Whole,
}

impl BridgeOptions {
    /// Returns the options at the start of `command`, and the rest of it.
    pub fn split(command: &[String]) -> Result<(Self, &[String]), String> {
        let count = command.iter().take_while(|word| word.starts_with("--")).count();
        let mut options = Self::default();
        for word in &command[..count] {
            options.take(word).ok_or_else(|| {
                format!(
                    "`{word}` is not a program, nor one of --config-writes=ignore, \
                     --config-writes=whole, --config-word=OFFSET:VALUE, --display=PATH and \
                     --late-calls=QUEUE"
                )
            })?;
        }
        Ok((options, &command[count..]))
    }

    fn take(&mut self, word: &str) -> Option<()> {
        match word.split_once('=')? {
            ("--config-writes", "ignore") => self.config_writes = ConfigWrites::Ignore,
            ("--config-writes", "whole") => self.config_writes = ConfigWrites::Whole,
            ("--config-word", text) => {
                let (offset, value) = text.split_once(':')?;
                let offset = offset.parse().ok().filter(|offset| offset % 4 == 0)?;
                self.config_words.push((offset, value.parse().ok()?));
            }
            ("--display", path) => self.display = Some(path.into()),
            ("--late-calls", queue) => self.late_calls = Some(queue.parse().ok()?),
            _ => return None,
        }
        Some(())
    }
}

/// The name of the tar archive, beside a shared folder, that is waiting to become that folder.
pub fn seed_of(folder: &str) -> String {
    format!(".{folder}.seed")
}
