//! A built-in VM's initramfs: init, a layer of Debian's packages and a layer of our own files.
//!
//! It is two archives, which Linux unpacks one after the other. The first has all that is large, and
//! is the same for VMs with the same software, so that a boot image holds it once.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use service_manifest::{FILES_LAYER, INIT_MANIFEST, INSTALLED_LAYER, PACKAGES_LAYER, USER_FILES};
use system_plan::system::UserFile;
use system_plan::{Crate, Program, Software};
use vm_config::PAGE;

use super::debian::Layer;
use super::inputs::Input;
use super::linux::Linux;
use super::programs::Programs;
use super::{Builder, Output, crates, installed};
use crate::host::cache::Cache;

const MODULES: &str = "/usr/lib/modules";
const FOLDER: u32 = 0o040_755;
const PLAIN: u32 = 0o100_644;
const EXECUTABLE: u32 = 0o100_755;
const LINK: u32 = 0o120_777;

/// What is built or fetched for an initramfs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ingredient {
    /// One of Trestle's, by its file's name.
    Program(String),
    Packages {
        names: BTreeSet<String>,
        has_users: bool,
    },
    /// What these packages' install scripts leave.
    Installed(BTreeSet<String>),
    Crate(Crate),
    /// These two are for the kernel with these added options.
    Module(Vec<String>),
    Drivers(Vec<String>),
}

/// One of the two archives. Each entry has its path there.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Recipe {
    pub ingredients: Vec<(String, Ingredient)>,
    pub files: Vec<(String, UserFile)>,
}

/// `modules` are the drivers to load at boot.
pub(super) fn recipes(software: &Software, modules: &[String]) -> Result<[Recipe; 2]> {
    let in_layer = |path: &str| format!("{FILES_LAYER}{path}");
    let (options, users) = (software.kernel_options(), &software.user_packages);
    let mut ingredients = vec![("/init".into(), Ingredient::Program("trestle-init".into()))];
    let (names, has_users) = (&software.packages | users, !users.is_empty());
    if !names.is_empty() {
        ingredients.push((PACKAGES_LAYER.into(), Ingredient::Packages { names, has_users }));
    }
    if has_users {
        ingredients.push((INSTALLED_LAYER.into(), Ingredient::Installed(users.clone())));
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
        ingredients.push((in_layer(MODULES), Ingredient::Drivers(options)));
    }
    let crates = software.crates.iter().cloned().map(Ingredient::Crate);
    ingredients.extend(crates.map(|wanted| (in_layer("/usr/bin"), wanted)));

    let mut init = software.init.clone();
    init.modules.extend(modules.iter().map(|name| format!("{MODULES}/{name}")));
    let ours = software.files.iter();
    let ours = ours.map(|(path, bytes)| (in_layer(path), UserFile::of_contents(bytes.clone())));
    let theirs = software.user_files.iter();
    let files =
        ours.chain(theirs.map(|(path, file)| (format!("{USER_FILES}{path}"), file.clone())));
    let (files, mut small): (_, Vec<_>) = files.partition(|(_, it)| it.bytes().len() as u64 > PAGE);
    small.insert(0, (in_layer(INIT_MANIFEST), UserFile::Plain(serde_json::to_vec(&init)?)));
    Ok([Recipe { ingredients, files }, Recipe { files: small, ..Recipe::default() }])
}

impl Ingredient {
    /// It, and what it is made from.
    pub(super) fn get(&self, cache: &Cache, software: &Software) -> Result<(Built, Vec<Input>)> {
        let of_layer = |layer: Layer| (Built::File(layer.image), layer.inputs);
        Ok(match self {
            Self::Program(name) => (Built::File(Programs::get(cache)?.folder().join(name)), vec![]),
            Self::Packages { names, has_users } => of_layer(Layer::get(cache, names, *has_users)?),
            Self::Installed(names) => of_layer(installed::layer(cache, names)?),
            Self::Crate(wanted) => {
                let files = fs::read_dir(crates::programs(cache, wanted)?)?;
                let files = files.map(|file| Ok(file?.path())).collect::<Result<_>>()?;
                (Built::Folder(files), crates::inputs(cache, wanted)?)
            }
            Self::Module(_) => {
                (Built::File(Linux::for_software(cache, software)?.0.module), vec![])
            }
            Self::Drivers(_) => {
                let (_, modules) = Linux::for_software(cache, software)?;
                (Built::Folder(modules.files.into_values().collect()), modules.inputs)
            }
        })
    }
}

pub(super) enum Built {
    File(PathBuf),
    Folder(Vec<PathBuf>),
}

impl Built {
    /// Each file, with its path in the archive if this has `path`.
    pub fn files(self, path: &str) -> BTreeMap<String, PathBuf> {
        let inside = |file: PathBuf| {
            (format!("{path}/{}", file.file_name().unwrap_or_default().display()), file)
        };
        match self {
            Self::File(file) => [(path.into(), file)].into(),
            Self::Folder(files) => files.into_iter().map(inside).collect(),
        }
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
        let (linux, modules) = Linux::for_software(&self.cache, software)?;
        output.inputs.extend(linux.inputs);
        let build = |recipe: &Recipe| {
            let mut archive = Archive::default();
            for (path, ingredient) in &recipe.ingredients {
                let (built, inputs) = ingredient.get(&self.cache, software)?;
                output.inputs.extend(inputs);
                for (path, file) in built.files(path) {
                    archive.add(&path, &UserFile::of_contents(fs::read(file)?))?;
                }
            }
            recipe.files.iter().try_for_each(|(path, contents)| archive.add(path, contents))?;
            let mut bytes = cpio::newc::trailer(archive.bytes)?;
            bytes.resize((bytes.len() as u64).next_multiple_of(PAGE).try_into()?, 0);
            Ok(bytes)
        };
        recipes(software, &modules.to_load)?.iter().map(build).collect()
    }
}

#[derive(Default)]
struct Archive {
    bytes: Vec<u8>,
    folders: BTreeSet<String>,
}

impl Archive {
    fn add(&mut self, path: &str, file: &UserFile) -> Result<()> {
        let path = path.trim_start_matches('/');
        for (end, _) in path.match_indices('/') {
            if self.folders.insert(path[..end].into()) {
                self.add_entry(&path[..end], FOLDER, &[])?;
            }
        }
        let mode = match file {
            UserFile::Plain(_) => PLAIN,
            UserFile::Executable(_) => EXECUTABLE,
            UserFile::Link(_) => LINK,
            UserFile::Folder => FOLDER,
        };
        self.add_entry(path, mode, file.bytes())
    }

    fn add_entry(&mut self, path: &str, mode: u32, contents: &[u8]) -> Result<()> {
        let len = contents.len().try_into().with_context(|| format!("{path} is too large"))?;
        let mut entry = cpio::NewcBuilder::new(path).mode(mode).write(&mut self.bytes, len);
        entry.write_all(contents)?;
        Ok(entry.finish().map(drop)?)
    }
}
