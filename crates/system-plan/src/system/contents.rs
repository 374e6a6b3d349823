//! What the user adds to a built-in VM.

use std::collections::BTreeSet;
use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;
use service_manifest::{Argv, Service};

use super::own_guest::read_file;
use super::user_files::{self, UserFiles};
use super::{System, check_packages, file};
use crate::error::{Source, suggestion};
use crate::{Error, Spanned};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    /// BusyBox, and the standard kernel.
    #[default]
    Standard,
    /// No BusyBox, and a small kernel without modules.
    Minimal,
}

#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub profile: Profile,
    pub packages: Vec<Spanned<String>>,
    pub files: UserFiles,
    /// Lines of the form `CONFIG_NAME=VALUE`.
    pub kernel_config: Vec<Spanned<String>>,
    pub startup: Vec<Argv>,
    pub services: Vec<Service>,
    /// The lines of an `authorized_keys` file.
    pub ssh_keys: Vec<String>,
}

impl System {
    /// Those that the file itself names.
    pub fn packages(&self) -> impl Iterator<Item = &Spanned<String>> {
        let of_devices = self.vms.iter().flat_map(|vm| &vm.devices).flat_map(|it| &it.packages);
        self.vms.iter().flat_map(|vm| &vm.contents.packages).chain(of_devices)
    }

    pub fn kernel_options(&self) -> impl Iterator<Item = &Spanned<String>> {
        let devices = self.vms.iter().flat_map(|vm| &vm.devices);
        let of_devices = devices.flat_map(|device| &device.description.kernel_config);
        self.vms.iter().flat_map(|vm| &vm.contents.kernel_config).chain(of_devices)
    }

    pub fn check_packages_are_in(&self, known: &BTreeSet<&str>) -> Result<(), Error> {
        self.packages()
            .try_for_each(|it| self.check_known(it, it.get_ref(), "Debian has no package", known))
    }

    /// A whole configuration from another version of Linux may turn off what this one lacks.
    pub fn check_kernel_options_are_in(&self, known: &BTreeSet<&str>) -> Result<(), Error> {
        self.kernel_options().try_for_each(|line| match line.get_ref().split_once('=') {
            Some((_, "n")) | None => Ok(()),
            Some((name, _)) => self.check_known(line, name, "Linux has no option", known),
        })
    }

    fn check_known(
        &self,
        place: &Spanned<String>,
        name: &str,
        refusal: &str,
        known: &BTreeSet<&str>,
    ) -> Result<(), Error> {
        if known.contains(name) {
            return Ok(());
        }
        let hint = suggestion(name, known.iter().copied());
        Err(self.source.at(place, format!("{refusal} `{name}`{hint}")))
    }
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
        }
        check_packages(source, &table.packages)?;
        let startup = table.startup.iter();
        let startup =
            startup.map(|it| it.get_ref().argv(profile).map_err(|why| source.at(it, why)));
        let services = table.services.iter();
        let services =
            services.map(|it| it.get_ref().service(profile).map_err(|why| source.at(it, why)));
        let firmware = table.firmware.iter().map(|(name, path)| {
            (Spanned::new(name.span(), format!("/lib/firmware/{name}")), path.clone())
        });
        let ssh_keys = table.ssh_keys.iter().map(|path| ssh_keys(source, path, folder));
        Ok(Self {
            profile,
            packages: table.packages.clone(),
            files: user_files::read(source, firmware.chain(table.files.clone()), folder)?,
            kernel_config: kernel_options(source, &table.kernel_config, folder)?,
            startup: startup.collect::<Result<_, _>>()?,
            services: services.collect::<Result<_, _>>()?,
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
) -> Result<Vec<Spanned<String>>, Error> {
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
                    let line = format!("{}={}", name.trim(), value.trim());
                    options.push(Spanned::new(entry.span(), line));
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
