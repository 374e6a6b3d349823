//! Drivers as modules for the standard kernel, built without building that kernel again.
//!
//! That is sound only if no source of the kernel itself reads an option that the drivers change.
//! Kbuild records which options each object has read, so this is known exactly.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use object::{Object, ObjectSymbol};
use serde::{Deserialize, Serialize};

use super::kbuild::{Config, Kbuild};
use super::{Linux, Options, built_in_config, can_driver, standard_config, with_lines};
use crate::build::inputs::{self, Input};
use crate::host::cache::{Cache, key};
use crate::host::process::CommandOutcome;
use crate::run::state::{read_json, write_json};
use crate::status::{Step, say};

const FOLDER: &str = "modules";
/// The names of those to load at boot, in order. An entry without it needs another kernel.
const LOAD_LIST: &str = "load.json";
const KERNEL_FACTS: &str = "kernel.json";

#[derive(Default)]
pub struct Modules {
    /// By the file's name.
    pub files: BTreeMap<String, PathBuf>,
    /// Each comes after those that it needs.
    pub to_load: Vec<String>,
    pub inputs: Vec<Input>,
    /// Their entries in the cache.
    pub folders: Vec<PathBuf>,
}

/// What a module has to agree with.
#[derive(Serialize, Deserialize)]
struct KernelFacts {
    config: Config,
    options_read: BTreeSet<String>,
    exports: BTreeSet<String>,
}

struct Module {
    file: PathBuf,
    exports: BTreeSet<String>,
    imports: BTreeSet<String>,
}

impl Modules {
    /// None if some group of options needs another kernel. Each group is built once.
    pub(super) fn for_standard(
        cache: &Cache,
        kernel: &Linux,
        groups: &[Vec<String>],
    ) -> Result<Option<Self>> {
        let mut modules = Self::default();
        let kernel_name = kernel.folder.file_name().unwrap_or_default().display().to_string();
        let versions = inputs::to_text(&kernel.inputs);
        for group in groups {
            let name = key("modules", [&kernel_name, &versions].into_iter().chain(group));
            let (entry, inputs) =
                cache.pinned_entry(&name, |entry| build(cache, kernel, group, entry))?;
            if !entry.join(LOAD_LIST).exists() {
                return Ok(None);
            }
            modules.inputs.extend(inputs);
            modules.add(&entry)?;
        }
        Ok(Some(modules))
    }

    pub(super) fn add(&mut self, entry: &Path) -> Result<()> {
        for file in fs::read_dir(entry.join(FOLDER))? {
            let file = file?;
            self.files.insert(file.file_name().display().to_string(), file.path());
        }
        let mut names: Vec<String> = read_json(&entry.join(LOAD_LIST))?.unwrap_or_default();
        names.retain(|name| !self.to_load.contains(name));
        self.to_load.extend(names);
        self.folders.push(entry.into());
        Ok(())
    }
}

/// Saves, beside the kernel that `kbuild` has just built, what its modules have to agree with.
pub(super) fn describe_kernel(kbuild: &Kbuild, config: Config, entry: &Path) -> Result<()> {
    let mut options_read = BTreeSet::new();
    for file in walkdir::WalkDir::new(&kbuild.objects) {
        let file = file?.into_path();
        if file.extension().is_some_and(|ending| ending == "cmd") {
            let text = fs::read_to_string(file)?;
            let rests = text.split("$(wildcard include/config/").skip(1);
            options_read.extend(rests.filter_map(|rest| Some(rest.split_once(')')?.0.to_owned())));
        }
    }
    let options_read = options_read.into_iter().map(|name| format!("CONFIG_{name}")).collect();
    let symbols = fs::read_to_string(kbuild.objects.join("vmlinux.symvers"))?;
    let exports = symbols.lines().filter_map(|line| Some(line.split('\t').nth(1)?.into()));
    let facts = KernelFacts { config, options_read, exports: exports.collect() };
    write_json(&entry.join(KERNEL_FACTS), &facts)
}

/// Keeps the modules of a kernel that was built for `wanted`. Linux has all that is `=y` inside it.
pub(super) fn collect_tailored(
    cache: &Cache,
    kbuild: &Kbuild,
    wanted: &str,
    entry: &Path,
    step: &mut Step,
) -> Result<Vec<Input>> {
    let can = can_driver::build_if_wanted(cache, kbuild, &Config::parse(wanted), step)?;
    let (can_file, inputs) = can.unzip();
    let to_load: Vec<String> = can_file.iter().map(|file| name_of(file)).collect();
    save(kbuild.modules()?.into_iter().chain(can_file), &to_load, entry)?;
    Ok(inputs.unwrap_or_default())
}

/// Leaves `entry` without modules if `group` needs another kernel.
fn build(cache: &Cache, kernel: &Linux, group: &[String], entry: &Path) -> Result<Vec<Input>> {
    let facts: KernelFacts =
        read_json(&kernel.folder.join(KERNEL_FACTS))?.context("the cache is damaged")?;
    let wanted = Config::parse(&group.join("\n"));
    let is_inside = |name: &str, value: &str| value != "m" && facts.config.get(name) == value;
    if wanted.0.iter().all(|(name, value)| is_inside(name, value)) {
        return save([], &[], entry).map(|()| Vec::new());
    }
    let give_up = |reason: String| {
        say(format_args!("this system needs a kernel of its own, as {reason}"));
        Ok(Vec::new())
    };

    let (options, kbuild) = (Options::get(cache)?, Kbuild::open(cache, "linux-build-modules")?);
    let mut enabled = wanted.0.iter().filter(|(_, value)| *value != "n");
    if let Some((name, _)) = enabled.find(|(name, _)| options.names().all(|it| it != *name)) {
        bail!("Linux has no option {name}");
    }
    let mut step = Step::begin("building drivers for Linux");
    let as_module = |(name, value): (&String, &String)| {
        let is_driver = value == "y" && options.facts(name).can_be_module && !is_inside(name, "y");
        format!("{name}={}", if is_driver { "m" } else { value })
    };
    let lines: Vec<String> = wanted.0.iter().map(as_module).collect();
    let needed = kbuild.configure(&with_lines(built_in_config(), &lines), &mut step)?;
    let config = kbuild.configure(&with_lines(standard_config(), &lines), &mut step)?;
    if let Err(refusal) = config.check_has(&Config::parse(&lines.join("\n"))) {
        return give_up(refusal.to_string());
    } else if let Some(name) = facts.option_that_changes_it(&config, &options) {
        return give_up(format!("{name} changes the kernel itself"));
    } else if kbuild.inputs(&config)?.iter().any(|input| !kernel.inputs.contains(input)) {
        return give_up("the standard one was built from another version of Linux".into());
    }

    // The C code sees every option, as the kernel did. Only the makefiles are told of fewer.
    let unneeded =
        config.0.keys().filter(|name| config.get(name) == "m" && needed.get(name) == "n");
    let mut make = kbuild.make();
    make.args(["modules", "KBUILD_MODPOST_WARN=1"]).args(unneeded.map(|name| format!("{name}=")));
    make.run_in(&mut step)?;
    let (can_file, inputs) =
        can_driver::build_if_wanted(cache, &kbuild, &wanted, &mut step)?.unzip();
    let modules = kbuild.modules()?.into_iter().chain(can_file).map(Module::read);
    let modules = match in_order(modules.collect::<Result<_>>()?, facts.exports) {
        Ok(modules) => modules,
        Err(symbol) => return give_up(format!("the standard one lacks {symbol}")),
    };

    let left_to_user = wanted.0.iter().filter(|(_, value)| *value == "m");
    let left_to_user = left_to_user.flat_map(|(name, _)| options.facts(name).objects);
    let to_load = load_list(&modules, &left_to_user.map(|name| name + ".ko").collect());
    save(modules.into_iter().map(|module| module.file), &to_load, entry)?;
    Ok(inputs.unwrap_or_default())
}

impl KernelFacts {
    fn option_that_changes_it<'a>(&'a self, config: &'a Config, all: &Options) -> Option<&'a str> {
        self.config.differences(config).into_iter().find(|name| {
            let is_or_was_inside = [config.get(name), self.config.get(name)].contains(&"y");
            let changes_objects = is_or_was_inside && !all.facts(name).objects.is_empty();
            changes_objects || self.options_read.contains(*name)
        })
    }
}

impl Module {
    fn read(file: PathBuf) -> Result<Self> {
        let bytes = fs::read(&file)?;
        let (mut exports, mut imports) = (BTreeSet::new(), BTreeSet::new());
        for symbol in object::File::parse(&*bytes)?.symbols() {
            let name = symbol.name()?;
            exports.extend(name.strip_prefix("__ksymtab_").map(String::from));
            if symbol.is_undefined() && !symbol.is_weak() {
                imports.insert(name.to_owned());
            }
        }
        Ok(Self { file, exports, imports })
    }
}

fn name_of(file: &Path) -> String {
    file.file_name().unwrap_or_default().display().to_string()
}

/// Each after those that it needs. The error is a symbol that nothing has.
fn in_order(mut left: Vec<Module>, mut known: BTreeSet<String>) -> Result<Vec<Module>, String> {
    let mut ordered = Vec::new();
    while let Some(next) = left.iter().position(|module| module.imports.is_subset(&known)) {
        known.extend(left[next].exports.iter().cloned());
        ordered.push(left.remove(next));
    }
    let imports = left.iter().flat_map(|module| module.imports.difference(&known));
    let is_exported = |symbol: &&String| left.iter().any(|it| it.exports.contains(*symbol));
    imports.min_by_key(is_exported).map_or(Ok(ordered), |symbol| Err(symbol.clone()))
}

/// All but those `left_to_user`, unless another needs them.
fn load_list(ordered: &[Module], left_to_user: &BTreeSet<String>) -> Vec<String> {
    let (mut names, mut imported) = (Vec::new(), BTreeSet::new());
    for module in ordered.iter().rev() {
        let name = name_of(&module.file);
        if !left_to_user.contains(&name) || !module.exports.is_disjoint(&imported) {
            imported.extend(module.imports.iter().cloned());
            names.insert(0, name);
        }
    }
    names
}

fn save(files: impl IntoIterator<Item = PathBuf>, to_load: &[String], entry: &Path) -> Result<()> {
    fs::create_dir(entry.join(FOLDER))?;
    for file in files {
        fs::copy(&file, entry.join(FOLDER).join(name_of(&file)))?;
    }
    write_json(&entry.join(LOAD_LIST), &to_load)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(words: &str) -> BTreeSet<String> {
        words.split_whitespace().map(String::from).collect()
    }

    fn modules() -> Vec<Module> {
        let all = [("stub", "", "bus"), ("chip", "", "bus printk"), ("core", "bus", "printk")];
        let module = |(name, exports, imports): (&str, _, _)| Module {
            file: name.into(),
            exports: set(exports),
            imports: set(imports),
        };
        all.map(module).into()
    }

    #[test]
    fn a_module_is_loaded_after_what_it_needs_even_if_that_was_left_to_the_user() {
        let ordered = in_order(modules(), set("printk")).unwrap();
        assert_eq!(load_list(&ordered, &set("stub core")), ["core", "chip"]);
    }

    #[test]
    fn a_symbol_that_nothing_has_is_named() {
        assert_eq!(in_order(modules(), set("")).err().unwrap(), "printk");
    }
}
