//! A built-in VM's initramfs: init, a layer of Debian's packages and a layer of our own files.
//!
//! It is two archives, which Linux unpacks one after the other. The first has all that is large, and
//! is the same for VMs with the same software, so that a boot image holds it once.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use service_manifest::{FILES_LAYER, INIT_MANIFEST, PACKAGES_LAYER, Step};
use system_plan::{Crate, Program, Software};
use vm_config::PAGE;

use super::debian::Layer;
use super::inputs::Input;
use super::linux::Linux;
use super::programs::Programs;
use super::{Builder, Output, can_driver, crates};
use crate::host::cache::Cache;

const MODULES: &str = "/usr/lib/modules";
const FOLDER: u32 = 0o040_755;
const PLAIN: u32 = 0o100_644;
const EXECUTABLE: u32 = 0o100_755;

/// What is built or fetched for an initramfs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ingredient {
    /// One of Trestle's, by its file's name.
    Program(String),
    Packages(BTreeSet<String>),
    Crate(Crate),
    /// These two are for the kernel with these added options.
    Module(BTreeSet<String>),
    StockModules(BTreeSet<String>),
}

/// One of the two archives. Each entry has its path there.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Recipe {
    pub ingredients: Vec<(String, Ingredient)>,
    pub files: Vec<(String, Vec<u8>)>,
}

pub(super) fn recipes(software: &Software) -> Result<[Recipe; 2]> {
    let in_layer = |path: &str| format!("{FILES_LAYER}{path}");
    let options = &software.kernel_config;
    let mut ingredients = vec![("/init".into(), Ingredient::Program("trestle-init".into()))];
    if !software.packages.is_empty() {
        ingredients.push((PACKAGES_LAYER.into(), Ingredient::Packages(software.packages.clone())));
    }
    for &program in &software.programs {
        let name = Path::new(program.path()).file_name().unwrap_or_default();
        let ingredient = match program {
            Program::Module => Ingredient::Module(options.clone()),
            _ => Ingredient::Program(name.display().to_string()),
        };
        ingredients.push((in_layer(program.path()), ingredient));
    }
    for name in &software.backends {
        ingredients
            .push((in_layer(&format!("/usr/bin/{name}")), Ingredient::Program(name.clone())));
    }
    if !options.is_empty() {
        ingredients.push((in_layer(MODULES), Ingredient::StockModules(options.clone())));
    }
    let crates = software.crates.iter().cloned().map(Ingredient::Crate);
    ingredients.extend(crates.map(|wanted| (in_layer("/usr/bin"), wanted)));

    let mut init = software.init.clone();
    if options.contains(can_driver::OPTION) {
        init.setup.push(Step::LoadModule(format!("{MODULES}/{}", can_driver::MODULE)));
    }
    let files = software.files.iter().map(|(path, contents)| (in_layer(path), contents.clone()));
    let (files, mut small): (_, Vec<_>) = files.partition(|(_, it)| it.len() as u64 > PAGE);
    small.insert(0, (in_layer(INIT_MANIFEST), serde_json::to_vec(&init)?));
    Ok([Recipe { ingredients, files }, Recipe { files: small, ..Recipe::default() }])
}

impl Ingredient {
    /// Its file, or a folder of its files, and what that is made from.
    pub(super) fn get(&self, cache: &Cache, software: &Software) -> Result<(PathBuf, Vec<Input>)> {
        Ok(match self {
            Self::Program(name) => (Programs::get(cache)?.folder().join(name), Vec::new()),
            Self::Packages(packages) => {
                Layer::get(cache, packages).map(|it| (it.image, it.inputs))?
            }
            Self::Crate(wanted) => {
                (crates::programs(cache, wanted)?, crates::inputs(cache, wanted)?)
            }
            Self::Module(_) => (Linux::for_software(cache, software)?.module, Vec::new()),
            Self::StockModules(_) => {
                (Linux::for_software(cache, software)?.stock_modules, Vec::new())
            }
        })
    }
}

impl Builder {
    pub fn initramfs(&self, software: &Software, output: &mut Output) -> Result<Vec<u8>> {
        Ok(self.initramfs_archives(software, output)?.concat())
    }

    /// Each is a whole number of pages.
    pub(super) fn initramfs_archives(
        &self,
        software: &Software,
        output: &mut Output,
    ) -> Result<Vec<Vec<u8>>> {
        output.inputs.extend(self.linux_for(software)?.inputs);
        if software.kernel_config.contains(can_driver::OPTION) {
            output.inputs.extend(can_driver::source(&self.cache)?.1);
        }
        let build = |recipe: &Recipe| {
            let mut archive = Archive::default();
            for (path, ingredient) in &recipe.ingredients {
                let (built, inputs) = ingredient.get(&self.cache, software)?;
                output.inputs.extend(inputs);
                archive.add_from(path, &built)?;
            }
            recipe.files.iter().try_for_each(|(path, contents)| archive.add(path, contents))?;
            let mut bytes = cpio::newc::trailer(archive.bytes)?;
            bytes.resize((bytes.len() as u64).next_multiple_of(PAGE).try_into()?, 0);
            Ok(bytes)
        };
        recipes(software)?.iter().map(build).collect()
    }
}

#[derive(Default)]
struct Archive {
    bytes: Vec<u8>,
    folders: BTreeSet<String>,
}

impl Archive {
    fn add_from(&mut self, path: &str, source: &Path) -> Result<()> {
        if !source.is_dir() {
            return self.add(path, &fs::read(source)?);
        }
        let names = fs::read_dir(source)?.map(|file| Ok(file?.file_name()));
        let names = names.collect::<Result<BTreeSet<_>>>()?;
        names.iter().try_for_each(|name| {
            self.add_from(&format!("{path}/{}", name.display()), &source.join(name))
        })
    }

    fn add(&mut self, path: &str, contents: &[u8]) -> Result<()> {
        let path = path.trim_start_matches('/');
        for (end, _) in path.match_indices('/') {
            if self.folders.insert(path[..end].into()) {
                self.add_entry(&path[..end], FOLDER, &[])?;
            }
        }
        let runs = contents.starts_with(b"#!") || contents.starts_with(b"\x7fELF");
        self.add_entry(path, if runs { EXECUTABLE } else { PLAIN }, contents)
    }

    fn add_entry(&mut self, path: &str, mode: u32, contents: &[u8]) -> Result<()> {
        let len = contents.len().try_into().with_context(|| format!("{path} is too large"))?;
        let mut entry = cpio::NewcBuilder::new(path).mode(mode).write(&mut self.bytes, len);
        entry.write_all(contents)?;
        Ok(entry.finish().map(drop)?)
    }
}
