//! What the user adds to a built-in VM.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use service_manifest::Argv;
use toml::Spanned;

use super::own_guest::{read_file, read_files};
use super::{check_packages, file};
use crate::Error;
use crate::error::Source;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    #[default]
    Standard,
    /// No BusyBox, and a small kernel without modules.
    Minimal,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a line for the shell, or a list of a program and its arguments")]
pub enum Command {
    Shell(String),
    Words(Argv),
}

#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub profile: Profile,
    pub packages: Vec<String>,
    pub files: BTreeMap<String, Vec<u8>>,
    pub kernel_config: Vec<String>,
    pub startup: Vec<Argv>,
    pub services: Vec<Argv>,
    /// The lines of an `authorized_keys` file.
    pub ssh_keys: Vec<String>,
}

impl Contents {
    pub(super) fn read(
        source: &Source,
        table: &file::Vm,
        folder: Option<&Path>,
    ) -> Result<Self, Error> {
        let profile = file::value(&table.profile);
        if let Some(profile) =
            table.profile.as_ref().filter(|_| profile == Profile::Minimal && table.shell)
        {
            return Err(source.at(profile, "a minimal VM has no shell"));
        } else if let Some(key) = table.ssh_keys.first().filter(|_| table.manages.is_empty()) {
            return Err(source.at(key, "`ssh_keys` lead to trestlectl, which needs `manages`"));
        }
        check_packages(source, &table.packages)?;
        let command = |command: &Spanned<Command>| match command.get_ref() {
            Command::Shell(_) if profile == Profile::Minimal => {
                Err(source.at(command, "a minimal VM has no shell; write a list of words"))
            }
            Command::Shell(line) => Ok(vec!["sh".into(), "-c".into(), line.clone()]),
            Command::Words(words) if words.is_empty() => {
                Err(source.at(command, "this command is empty"))
            }
            Command::Words(words) => Ok(words.clone()),
        };
        let firmware = table.firmware.iter().map(|(name, path)| {
            (Spanned::new(name.span(), format!("/usr/lib/firmware/{name}")), path.clone())
        });
        let files = file::Vm {
            files: firmware.chain(table.files.clone()).collect(),
            ..file::Vm::default()
        };
        let ssh_keys = table.ssh_keys.iter().map(|path| ssh_keys(source, path, folder));
        Ok(Self {
            profile,
            packages: table.packages.iter().map(Spanned::to_string).collect(),
            files: read_files(source, &files, folder)?,
            kernel_config: kernel_options(source, &table.kernel_config, folder)?,
            startup: table.startup.iter().map(command).collect::<Result<_, _>>()?,
            services: table.services.iter().map(command).collect::<Result<_, _>>()?,
            ssh_keys: ssh_keys.collect::<Result<Vec<_>, _>>()?.concat(),
        })
    }
}

/// The lines of a text file that are not blank.
fn read_lines(
    source: &Source,
    path: &Spanned<String>,
    folder: Option<&Path>,
) -> Result<Vec<String>, Error> {
    let bytes = read_file(source, path, folder)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    Ok(lines.filter(|line| !line.is_empty()).map(String::from).collect())
}

fn ssh_keys(
    source: &Source,
    path: &Spanned<String>,
    folder: Option<&Path>,
) -> Result<Vec<String>, Error> {
    let mut keys = read_lines(source, path, folder)?;
    keys.retain(|line| !line.starts_with('#'));
    let is_key =
        |line: &String| ["ssh-", "ecdsa-", "sk-"].iter().any(|kind| line.starts_with(kind));
    match !keys.is_empty() && keys.iter().all(is_key) {
        true => Ok(keys),
        false => Err(source.at(path, "it is not an SSH public key, such as id_ed25519.pub")),
    }
}

/// Each entry is a line of a kernel's configuration, or a file of such lines.
pub(super) fn kernel_options(
    source: &Source,
    entries: &[Spanned<String>],
    folder: Option<&Path>,
) -> Result<Vec<String>, Error> {
    let mut options = Vec::new();
    for entry in entries {
        let lines = match entry.get_ref().trim() {
            line if line.starts_with("CONFIG_") => vec![line.into()],
            _ => read_lines(source, entry, folder)?,
        };
        for line in lines {
            let unset = line.strip_prefix("# ").and_then(|rest| rest.strip_suffix(" is not set"));
            match unset.map(|name| (name, "n")).or(line.split_once('=')) {
                Some((name, value)) if name.starts_with("CONFIG_") && !line.contains('\n') => {
                    options.push(format!("{}={}", name.trim(), value.trim()));
                }
                _ if line.starts_with('#') => {}
                _ => {
                    return Err(source.at(
                        entry,
                        format!("`{line}` is not a kernel option such as CONFIG_NAME=y"),
                    ));
                }
            }
        }
    }
    Ok(options)
}
