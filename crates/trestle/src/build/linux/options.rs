//! The options that Linux has, from its Kconfig files and makefiles.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{can_driver, kbuild};
use crate::host::cache::Cache;
use crate::run::state::{read_json, write_json};

const FILE: &str = "options.json";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Facts {
    pub can_be_module: bool,
    /// The objects that it adds to the kernel or builds as modules, without their endings.
    pub objects: Vec<String>,
}

/// By their names with `CONFIG_`.
#[derive(Default, Serialize, Deserialize)]
pub struct Options(BTreeMap<String, Facts>);

impl Options {
    pub fn get(cache: &Cache) -> Result<Self> {
        let options = read_json(&Self::entry(cache)?.join(FILE))?;
        options.context("the cache has lost the list of Linux's options")
    }

    pub fn entry(cache: &Cache) -> Result<PathBuf> {
        let (entry, _) = cache.pinned_entry(&format!("{}-options", kbuild::PACKAGE), |entry| {
            let (source, inputs) = kbuild::source(cache)?;
            write_json(&entry.join(FILE), &Self::scan(&source)?).map(|()| inputs)
        })?;
        Ok(entry)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).chain([can_driver::OPTION])
    }

    pub(super) fn facts(&self, name: &str) -> Facts {
        self.0.get(name).cloned().unwrap_or_default()
    }

    fn scan(source: &Path) -> Result<Self> {
        let (mut options, mut makefiles) = (Self::default(), Vec::new());
        let is_other_architecture = |entry: &walkdir::DirEntry| {
            let is_architecture = entry.path().parent() == Some(&source.join("arch"));
            is_architecture && entry.file_type().is_dir() && entry.file_name() != "arm64"
        };
        let walk = walkdir::WalkDir::new(source).into_iter();
        for entry in walk.filter_entry(|entry| !is_other_architecture(entry)) {
            let entry = entry?;
            let read =
                || fs::read(entry.path()).map(|it| String::from_utf8_lossy(&it).into_owned());
            match entry.file_name().to_string_lossy() {
                _ if !entry.file_type().is_file() => {}
                name if name.starts_with("Kconfig") => options.read_kconfig(&read()?),
                name if name == "Makefile" || name == "Kbuild" => makefiles.push(read()?),
                _ => {}
            }
        }
        makefiles.iter().for_each(|text| options.read_makefile(text));
        Ok(options)
    }

    fn read_kconfig(&mut self, text: &str) {
        let mut current = String::new();
        for line in text.lines() {
            let mut words = line.split_whitespace();
            match (words.next(), words.next()) {
                (Some("config" | "menuconfig"), Some(name)) => {
                    current = format!("CONFIG_{name}");
                    self.0.entry(current.clone()).or_default();
                }
                (Some("tristate" | "def_tristate"), _) => {
                    let option = self.0.get_mut(&std::mem::take(&mut current));
                    option.into_iter().for_each(|it| it.can_be_module = true);
                }
                (Some("bool" | "def_bool" | "int" | "hex" | "string"), _) => current.clear(),
                _ => {}
            }
        }
    }

    fn read_makefile(&mut self, text: &str) {
        for line in text.replace("\\\n", " ").lines() {
            let rule = line.trim_start().strip_prefix("obj-$(").and_then(|it| it.split_once(')'));
            let Some((name, rest)) = rule else { continue };
            let objects = rest.split(['=', ' ', '\t']).filter_map(|word| word.strip_suffix(".o"));
            if let Some(option) = self.0.get_mut(name) {
                option
                    .objects
                    .extend(objects.filter_map(|it| it.rsplit('/').next()).map(Into::into));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_options_type_and_objects_are_found() {
        let mut options = Options::default();
        options.read_kconfig(
            "menuconfig BUS\n\tbool \"Bus\"\n\thelp\n\t  tristate pins\nconfig CHIP\n\ttristate\n",
        );
        options
            .read_makefile("obj-$(CONFIG_BUS) += bus/\nobj-$(CONFIG_CHIP)+=a/chip.o \\\n\tb.o\n");
        let [bus, chip] = ["CONFIG_BUS", "CONFIG_CHIP"].map(|name| options.facts(name));
        assert!(!bus.can_be_module && bus.objects.is_empty());
        assert!(chip.can_be_module && chip.objects == ["chip", "b"]);
    }
}
