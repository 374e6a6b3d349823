//! What runs in a built-in VM: commands, services and a container's entry point.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use service_manifest::{Argv, Process, Readiness, Service};

use super::Profile;
use super::time::Time;
use crate::error::in_plain_words;

const DEFAULT_READY_SECONDS: u64 = 60;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a line for the shell, or a list of a program and its arguments")]
pub enum Command {
    Shell(String),
    Words(Argv),
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a TCP port's number from 1 to 65535, a line for the shell, or a list of words"
)]
pub enum Ready {
    Port(NonZeroU16),
    Command(Command),
}

/// The one key that is required, or a table with that and more.
#[derive(Clone, JsonSchema)]
#[schemars(untagged, inline, description = "")]
pub enum ShortOrTable<S, T> {
    Short(S),
    Table(T),
}

/// serde's own `untagged` would not say what is wrong in a table.
impl<'de, S: DeserializeOwned, T: DeserializeOwned> Deserialize<'de> for ShortOrTable<S, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = match toml::Value::deserialize(deserializer)? {
            table @ toml::Value::Table(_) => table.try_into().map(Self::Table),
            short => short.try_into().map(Self::Short),
        };
        parsed.map_err(|error| D::Error::custom(in_plain_words(error.message())))
    }
}

/// Declares a table with some keys of its own, and those that say how a process runs.
macro_rules! process_table {
    ($name:ident { $($own:tt)* }) => {
        #[derive(Clone, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            /// Labels its output.
            name: Option<String>,
            /// `USER` or `USER:GROUP`, each a name or a number.
            user: Option<String>,
            /// Its environment variables.
            #[serde(default)]
            environment: BTreeMap<String, String>,
            /// The folder that it starts in.
            folder: Option<String>,
            /// A TCP port that it listens on once it is ready, or a command that then succeeds.
            ready: Option<Ready>,
            /// How long it may take to become ready, by default "60s".
            ready_within: Option<Time>,
        }

        impl $name {
            fn service(self, command: Argv, name: &str, profile: Profile) -> Result<Service, String> {
                let ready = self.ready.map(|ready| ready.readiness(profile)).transpose()?;
                let Self { user, environment, folder, .. } = self;
                let process = Process { command, user, environment, folder, ready, stop_signal: None };
                checked(self.name.unwrap_or(name.into()), process, self.ready_within)
            }
        }
    };
}

process_table!(ServiceKeys {
    /// A line for the shell, or a list of a program and its arguments.
    command: Command,
});

process_table!(ContainerKeys {
    /// The file from `docker save` or `podman save`.
    archive: String,
    /// Runs in place of the image's entry point and its arguments.
    command: Option<Command>,
});

impl Command {
    pub fn argv(&self, profile: Profile) -> Result<Argv, String> {
        let argv = match self {
            Self::Shell(_) if profile == Profile::Minimal => {
                return Err("a minimal VM has no shell; write a list of words".into());
            }
            Self::Shell(line) => vec!["sh".into(), "-c".into(), line.clone()],
            Self::Words(words) if words.is_empty() => return Err("this command is empty".into()),
            Self::Words(words) => words.clone(),
        };
        if argv.concat().contains('\0') {
            Err("a command can have no NUL".into())
        } else {
            Ok(argv)
        }
    }

    /// Without its folder.
    fn program(&self) -> &str {
        let path = match self {
            Self::Shell(line) => {
                line.split_whitespace().find(|it| *it != "exec" && !it.contains('='))
            }
            Self::Words(words) => words.first().map(String::as_str),
        };
        path.and_then(|path| path.rsplit('/').next()).unwrap_or("service")
    }
}

impl Ready {
    fn readiness(self, profile: Profile) -> Result<Readiness, String> {
        match self {
            Self::Port(port) => Ok(Readiness::Port(port.get())),
            Self::Command(Command::Shell(line)) if line.trim().parse::<u32>().is_ok() => {
                Err("write a port's number without quotes".into())
            }
            Self::Command(command) => command.argv(profile).map(Readiness::Command),
        }
    }
}

fn checked(name: String, process: Process, within: Option<Time>) -> Result<Service, String> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    if let Some((variable, _)) = process.environment.iter().find(is_bad) {
        return Err(format!("{variable:?} cannot be an environment variable, or have that value"));
    } else if process.folder.as_ref().is_some_and(|folder| !folder.starts_with('/')) {
        return Err("write `folder` as a full path in the VM".into());
    } else if process.user.as_ref().is_some_and(|user| user.is_empty() || user.starts_with(':')) {
        return Err("write `user` as USER or USER:GROUP".into());
    } else if within.is_some_and(|time| time.0.as_secs() == 0) {
        return Err("`ready_within` is at least a second".into());
    }
    let ready_seconds = within.map_or(DEFAULT_READY_SECONDS, |time| time.0.as_secs());
    Ok(Service { name, process, ready_seconds })
}

impl ShortOrTable<Command, ServiceKeys> {
    pub fn service(&self, profile: Profile) -> Result<Service, String> {
        match self {
            Self::Short(command) => {
                let process = Process { command: command.argv(profile)?, ..Process::default() };
                checked(command.program().into(), process, None)
            }
            Self::Table(keys) => {
                keys.clone().service(keys.command.argv(profile)?, keys.command.program(), profile)
            }
        }
    }
}

impl ShortOrTable<String, ContainerKeys> {
    pub fn archive(&self) -> &str {
        match self {
            Self::Short(archive) | Self::Table(ContainerKeys { archive, .. }) => archive,
        }
    }

    /// With only what the system file says of it.
    pub fn service(&self) -> Result<Service, String> {
        let file = self.archive().trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let name = file.split('.').find(|part| !part.is_empty()).unwrap_or("container");
        let Self::Table(keys) = self else { return checked(name.into(), Process::default(), None) };
        let command = keys.command.as_ref().map(|it| it.argv(Profile::Standard)).transpose()?;
        keys.clone().service(command.unwrap_or_default(), name, Profile::Standard)
    }
}
