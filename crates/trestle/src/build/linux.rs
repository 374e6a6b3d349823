//! Building the built-in VMs' kernel, unpatched, and the `sel4-virt` module for it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use system_plan::system::Profile;
use system_plan::{Board, Software};

use super::inputs::Input;
use super::{can_driver, debian, sources};
use crate::host::cache::{Cache, key, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::status::Step;

const PACKAGE: &str = "linux-source-6.12";
const CONFIGS: &str = "images/linux/";
const MODULE: &str = "service-vm/module/";

pub struct Linux {
    pub image: PathBuf,
    pub module: PathBuf,
    /// Has the modules that the configuration asks for.
    pub stock_modules: PathBuf,
    /// Has the trees that boards' firmware needs.
    pub device_trees: PathBuf,
    /// The source, and the compiler.
    pub inputs: Vec<Input>,
}

/// What to build, and where its objects are kept between builds.
struct Recipe<'a> {
    /// Every other option is off.
    config: &'a str,
    workshop: &'a str,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// With the `sel4-virt` module and the boards' device trees beside it.
    Standard,
    /// With `sel4-virt` inside it.
    Minimal,
    Plain,
}

impl Linux {
    pub fn get(cache: &Cache) -> Result<Self> {
        Self::with_lines(cache, &BTreeSet::new())
    }

    pub fn for_software(cache: &Cache, software: &Software) -> Result<Self> {
        match software.profile {
            Profile::Standard => Self::with_lines(cache, &software.kernel_config),
            Profile::Minimal => Self::minimal(cache, software),
        }
    }

    /// The built-in kernel, with these lines added to its configuration.
    pub fn with_lines(cache: &Cache, lines: &BTreeSet<String>) -> Result<Self> {
        let fragments: Vec<&[u8]> = sources::under(CONFIGS).map(|(_, text)| text).collect();
        let mut config = String::from_utf8(fragments.concat())?;
        config.extend(lines.iter().map(|line| format!("{line}\n")));
        let inputs = sources::hash_inputs(sources::under(CONFIGS).chain(sources::under(MODULE)));
        let inputs = inputs.chain([PACKAGE.as_bytes()]).map(Vec::from);
        let name = key("linux", inputs.chain(device_trees().chain(lines.clone()).map(Vec::from)));
        // The stock devices' options change most objects, so sharing a workshop would save nothing.
        let workshop = if lines.is_empty() { "linux-build" } else { "linux-build-with-lines" };
        let recipe = Recipe { config: &config, workshop, kind: Kind::Standard };
        Self::from_recipe(cache, &name, &recipe)
    }

    /// A service VM's small kernel, with one board's drivers and no `module` or `device_trees`.
    pub fn minimal(cache: &Cache, software: &Software) -> Result<Self> {
        let board = software.board_kernel_config.as_ref().map(|name| format!("{CONFIGS}{name}"));
        let files = [format!("{CONFIGS}base.config")]
            .into_iter()
            .chain(board)
            .chain(["images/minimal.config".into()]);
        let fragments: Vec<&[u8]> =
            files.flat_map(|name| sources::under(&name).next()).map(|(_, text)| text).collect();
        let mut config = String::from_utf8(fragments.concat())?;
        config.extend(software.kernel_config.iter().map(|line| format!("{line}\n")));
        let name = key(
            "linux",
            sources::hash_inputs(sources::under(MODULE))
                .map(Vec::from)
                .chain([PACKAGE, &config].map(Vec::from)),
        );
        Self::from_recipe(
            cache,
            &name,
            &Recipe { config: &config, workshop: "linux-build-minimal", kind: Kind::Minimal },
        )
    }

    /// A guest's kernel that has only the options in `config`, and no `module` or `device_trees`.
    /// Kernels with the same `name` share their objects.
    pub fn with_config(cache: &Cache, name: &str, config: &str) -> Result<Self> {
        let recipe = Recipe { config, workshop: &format!("linux-build-{name}"), kind: Kind::Plain };
        Self::from_recipe(cache, &key("linux", [PACKAGE, config]), &recipe)
    }

    fn from_recipe(cache: &Cache, name: &str, recipe: &Recipe) -> Result<Self> {
        let (entry, inputs) = cache.pinned_entry(name, |entry| build(cache, recipe, entry))?;
        Ok(Self {
            image: entry.join("Image"),
            module: entry.join("sel4-virt.ko"),
            stock_modules: entry.join("modules"),
            device_trees: entry.join("dts"),
            inputs,
        })
    }
}

fn device_trees() -> impl Iterator<Item = String> {
    Board::names().filter_map(|name| Some(Board::real(name, None).ok()?.card?.device_tree))
}

fn source(cache: &Cache) -> Result<(PathBuf, Vec<Input>)> {
    cache.pinned_entry(PACKAGE, |entry| {
        let mut step = Step::begin(format_args!("getting {PACKAGE} from Debian"));
        let root = entry.join("root");
        let mut inputs =
            debian::extract(cache, debian::BOARD_ARCHITECTURE, &[PACKAGE], &root, &mut step)?;
        inputs.retain(|input| input.name == PACKAGE);
        let mut tar = command("tar");
        tar.current_dir(entry).args(["--extract", "--no-same-owner", "--file"]);
        tar.arg(root.join(format!("usr/src/{PACKAGE}.tar.xz"))).run_in(&mut step)?;
        remove_folder(&root).map(|()| inputs)
    })
}

fn build(cache: &Cache, recipe: &Recipe, entry: &Path) -> Result<Vec<Input>> {
    let is_awkward = |c: char| c.is_whitespace() || c == ':';
    let root = cache.root().display().to_string();
    ensure!(
        !root.contains(is_awkward),
        "Linux cannot be built in {root}; set XDG_CACHE_HOME to a path without spaces or colons"
    );
    let (source, mut inputs) = source(cache)?;
    let (workshop, _lock) = cache.workshop(recipe.workshop)?;
    let mut step = Step::begin("building Linux, which takes a few minutes the first time");
    let objects = workshop.join("objects");
    let make = || {
        let mut make = command("make");
        make.current_dir(source.join(PACKAGE)).arg(format!("O={}", objects.display()));
        make.args(["ARCH=arm64", "CROSS_COMPILE=aarch64-linux-gnu-"]);
        make.args(["KBUILD_BUILD_USER=trestle", "KBUILD_BUILD_HOST=trestle"]);
        make.args(["KBUILD_BUILD_TIMESTAMP=1970-01-01", "KBUILD_BUILD_VERSION=1"]);
        make.arg(format!("-j{}", std::thread::available_parallelism().map_or(1, usize::from)));
        make
    };

    let wanted_file = workshop.join("wanted.config");
    fs::write(&wanted_file, recipe.config)?;
    make().arg("allnoconfig").env("KCONFIG_ALLCONFIG", &wanted_file).run_in(&mut step)?;
    let config = fs::read_to_string(objects.join(".config"))?;
    let is_set = |option: &str| config.lines().any(|line| line == option);
    let options = recipe
        .config
        .lines()
        .filter(|&line| line.starts_with("CONFIG_") && line != can_driver::OPTION);
    // Of two lines for one option, the later counts.
    for (name, value) in options.filter_map(|line| line.split_once('=')).collect::<BTreeMap<_, _>>()
    {
        let actual = config.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        ensure!(
            actual.unwrap_or("n") == value,
            "Linux did not accept {name}={value}; see what it depends on"
        );
    }
    let has_modules = is_set("CONFIG_MODULES=y");
    let trees: Vec<String> = device_trees().filter(|_| recipe.kind == Kind::Standard).collect();
    let mut inside = None;
    if recipe.kind == Kind::Minimal {
        for (path, contents) in sources::under(MODULE) {
            let contents = String::from_utf8_lossy(contents).replace("obj-m", "obj-y");
            fs::create_dir_all(workshop.join(MODULE))?;
            fs::write(workshop.join(path), contents)?;
        }
        // The path leads there from the source tree and from the objects alike.
        inside = Some(format!("drivers-y=../../{}/{MODULE}", recipe.workshop));
    }
    make()
        .arg("Image")
        .args(inside)
        .args(has_modules.then_some("modules"))
        .args(&trees)
        .run_in(&mut step)?;

    fs::copy(objects.join("arch/arm64/boot/Image"), entry.join("Image"))?;
    fs::create_dir(entry.join("modules"))?;
    if has_modules {
        for object in fs::read_to_string(objects.join("modules.order"))?.lines() {
            let module = objects.join(object).with_extension("ko");
            fs::copy(&module, entry.join("modules").join(module.file_name().unwrap_or_default()))?;
        }
    }
    for tree in trees {
        let copy = entry.join("dts").join(&tree);
        fs::create_dir_all(copy.parent().unwrap_or(entry))?;
        fs::copy(objects.join("arch/arm64/boot/dts").join(tree), copy)?;
    }
    if recipe.kind == Kind::Standard {
        sources::write(sources::under(MODULE), &workshop)?;
        let module = workshop.join(MODULE);
        make().arg(format!("M={}", module.display())).arg("modules").run_in(&mut step)?;
        fs::copy(module.join("sel4-virt.ko"), entry.join("sel4-virt.ko"))?;
    }
    if recipe.config.lines().any(|line| line == can_driver::OPTION) {
        let folder = workshop.join("virtio-can");
        can_driver::prepare(cache, &folder)?;
        make().arg(format!("M={}", folder.display())).arg("modules").run_in(&mut step)?;
        fs::copy(folder.join(can_driver::MODULE), entry.join("modules").join(can_driver::MODULE))?;
    }
    let compiler = config.lines().find_map(|line| line.strip_prefix("CONFIG_CC_VERSION_TEXT="));
    let compiler = compiler.context("Linux does not name its compiler")?.trim_matches('"');
    inputs.push(Input::new(["c-compiler", compiler, "none of it is in the image", "this machine"]));
    Ok(inputs)
}
