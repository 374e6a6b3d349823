//! `container` and `root`: the user's own root file system, on the built-in kernel.
//!
//! The tool keeps it as a read-only disk on the board, and the guest has that as its last device.

use std::path::{Path, PathBuf};

use service_manifest::Service;
use volumes::Name;

use super::{Device, System, file};
use crate::{Error, Spanned};

/// What every board calls the device that has its data disk.
const STORAGE: &str = "storage";

#[derive(Clone, Debug)]
pub struct Application {
    /// An archive, or a folder.
    pub source: Spanned<PathBuf>,
    /// With None, it is a `root`.
    pub container: Option<Service>,
    pub disk: Name,
}

impl Application {
    pub(super) fn read(
        system: &System,
        guest: &str,
        table: &file::Vm,
        folder: Option<&Path>,
    ) -> Result<Option<Self>, Error> {
        let source = &system.source;
        let (span, path, container) = match (&table.container, &table.root) {
            (None, None) => return Ok(None),
            (Some(_), Some(root)) => {
                return Err(source.at(root, "a guest has `container` or `root`, not both"));
            }
            (Some(keys), None) => {
                let service = keys.get_ref().service().map_err(|it| source.at(keys, it))?;
                (keys.span(), keys.get_ref().archive(), Some(service))
            }
            (None, Some(root)) => (root.span(), root.get_ref().as_str(), None),
        };
        if let Some(package) = table.packages.first() {
            let message = "`packages` are for the built-in root; install these in your own";
            return Err(source.at(package, message));
        } else if let Some(service) = table.services.first().filter(|_| container.is_none()) {
            let message = "a `root` has its own init to start services; add a unit with `files`";
            return Err(source.at(service, message));
        }
        let path = Spanned::new(span, folder.unwrap_or(Path::new("")).join(path));
        Ok(Some(Self { source: path, container, disk: Name::of_root(guest) }))
    }

    pub(super) fn device(&self, system: &System, label: String) -> Result<Device, Error> {
        let service = system.storage_service().map(|index| &system.vms[index]);
        let message = "this is kept on the board's disk, so a service VM needs \"storage\" in its \
                       `passthrough`";
        let service = service.ok_or_else(|| system.source.at(&self.source, message))?;
        let keys: [(&str, toml::Value); 4] = [
            ("type", "block".into()),
            ("image", self.disk.as_str().into()),
            ("read_only", true.into()),
            ("service", service.name.get_ref().as_str().into()),
        ];
        let span = || self.source.span();
        let keys =
            keys.map(|(key, it)| (Spanned::new(span(), key.into()), Spanned::new(span(), it)));
        Device::read(system, label, Spanned::new(span(), keys.into()), None)
    }
}

impl System {
    /// The service VM that has the board's disk.
    pub(super) fn storage_service(&self) -> Option<usize> {
        let has_storage = |vm: &super::Vm| vm.passthrough.iter().any(|it| it.get_ref() == STORAGE);
        self.vms.iter().position(|vm| vm.is_service && has_storage(vm))
    }

    pub fn applications(&self) -> impl Iterator<Item = &Application> {
        self.vms.iter().filter_map(|vm| vm.application.as_ref())
    }

    /// Points at the line that names `application`.
    pub fn error_in(&self, application: &Application, problem: impl std::fmt::Display) -> Error {
        let path = application.source.get_ref().display();
        self.source.at(&application.source, format!("{path}: {problem}"))
    }
}
