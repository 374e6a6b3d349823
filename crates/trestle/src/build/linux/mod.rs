//! The built-in VMs' kernels, unpatched, and the `sel4-virt` module for them.
//!
//! One standard kernel serves every board. A VM gets further drivers as [modules](Modules), and a
//! kernel of its own only for an option that no module can bring.

mod can_driver;
mod kbuild;
mod modules;
mod options;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kbuild::Kbuild;
pub(super) use kbuild::{Config, cross_make};
pub use modules::Modules;
pub use options::Options;
use system_plan::system::Profile;
use system_plan::{Board, Software};

use super::inputs::Input;
use super::sources;
use crate::host::cache::{Cache, key};
use crate::host::process::CommandOutcome;
use crate::status::Step;

const CONFIGS: &str = "images/linux/";
const BASE_CONFIG: &str = "images/linux/base.config";
const MODULES_CONFIG: &str = "images/linux/modules.config";
const MINIMAL_CONFIG: &str = "images/minimal.config";
const MODULE: &str = "service-vm/module/";

pub struct Linux {
    /// Its entry in the cache.
    pub folder: PathBuf,
    pub image: PathBuf,
    pub module: PathBuf,
    /// Has the trees that boards' firmware needs.
    pub device_trees: PathBuf,
    /// The source, and the compiler.
    pub inputs: Vec<Input>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// With the `sel4-virt` module, the boards' device trees, and what other modules are built from.
    Standard,
    /// With the `sel4-virt` module, and all others that its configuration has.
    Tailored,
    /// With `sel4-virt` inside it.
    Minimal,
    Plain,
}

fn read_configs(is_wanted: impl Fn(&str) -> bool) -> String {
    let files = sources::under("images/").filter(|(path, _)| is_wanted(path));
    files.map(|(_, text)| String::from_utf8_lossy(text)).collect()
}

/// The standard kernel's configuration, less the modules that it is made ready for.
fn built_in_config() -> String {
    read_configs(|path| path.starts_with(CONFIGS) && path != MODULES_CONFIG)
}

fn standard_config() -> String {
    built_in_config() + &read_configs(|path| path == MODULES_CONFIG)
}

fn with_lines(config: String, lines: &[String]) -> String {
    lines.iter().fold(config, |config, line| config + line + "\n")
}

impl Linux {
    /// The standard kernel.
    pub fn get(cache: &Cache) -> Result<Self> {
        Self::of_kind(cache, Kind::Standard, &standard_config(), "linux-build")
    }

    /// The kernel that `software` runs on, and the modules that it needs there.
    pub fn for_software(cache: &Cache, software: &Software) -> Result<(Self, Modules)> {
        if software.profile == Profile::Minimal {
            return Ok((Self::minimal(cache, software)?, Modules::default()));
        }
        let standard = Self::get(cache)?;
        if let Some(modules) = Modules::for_standard(cache, &standard, &software.driver_groups())? {
            return Ok((standard, modules));
        }
        let config = with_lines(built_in_config(), &software.kernel_options());
        let tailored = Self::of_kind(cache, Kind::Tailored, &config, "linux-build-with-lines")?;
        let mut modules = Modules::default();
        modules.add(&tailored.folder)?;
        Ok((tailored, modules))
    }

    /// A service VM's small kernel, with one board's drivers and no `module` or `device_trees`.
    fn minimal(cache: &Cache, software: &Software) -> Result<Self> {
        let board = software.board_kernel_config.as_ref().map(|name| format!("{CONFIGS}{name}"));
        let files = [BASE_CONFIG].into_iter().chain(board.as_deref()).chain([MINIMAL_CONFIG]);
        let config: String = files.map(|file| read_configs(|path| path == file)).collect();
        let config = with_lines(config, &software.kernel_options());
        Self::of_kind(cache, Kind::Minimal, &config, "linux-build-minimal")
    }

    /// A guest's kernel that has only the options in `config`, and no `module` or `device_trees`.
    /// Kernels with the same `name` share their objects.
    pub fn with_config(cache: &Cache, name: &str, config: &str) -> Result<Self> {
        Self::of_kind(cache, Kind::Plain, config, &format!("linux-build-{name}"))
    }

    /// Every option that is not in `config` is off.
    fn of_kind(cache: &Cache, kind: Kind, config: &str, workshop: &str) -> Result<Self> {
        let module = sources::under(MODULE).filter(|_| kind != Kind::Plain);
        let lines = config.lines().filter(|line| line.starts_with("CONFIG_")).map(Vec::from);
        let inputs = sources::hash_inputs(module).map(Vec::from).chain(lines);
        let inputs = inputs.chain(device_trees(kind).map(Vec::from));
        let name = key("linux", inputs.chain([kbuild::PACKAGE.into()]));
        let (folder, inputs) =
            cache.pinned_entry(&name, |entry| build(cache, kind, config, workshop, entry))?;
        Ok(Self {
            image: folder.join("Image"),
            module: folder.join("sel4-virt.ko"),
            device_trees: folder.join("dts"),
            folder,
            inputs,
        })
    }
}

fn device_trees(kind: Kind) -> impl Iterator<Item = String> {
    let boards = Board::names().filter(move |_| kind == Kind::Standard);
    boards.filter_map(|name| Some(Board::real(name, None).ok()?.card?.device_tree))
}

fn build(
    cache: &Cache,
    kind: Kind,
    wanted: &str,
    workshop: &str,
    entry: &Path,
) -> Result<Vec<Input>> {
    let kbuild = Kbuild::open(cache, workshop)?;
    let mut step = Step::begin("building Linux, which takes a few minutes the first time");
    let config = kbuild.configure(wanted, &mut step)?;
    config.check_has(&Config::parse(wanted))?;

    let mut make = kbuild.make();
    make.arg("Image").args(device_trees(kind));
    if kind == Kind::Minimal {
        for (path, contents) in sources::under(MODULE) {
            let contents = String::from_utf8_lossy(contents).replace("obj-m", "obj-y");
            fs::create_dir_all(kbuild.workshop.join(MODULE))?;
            fs::write(kbuild.workshop.join(path), contents)?;
        }
        // The path leads there from the source tree and from the objects alike.
        make.arg(format!("drivers-y=../../{workshop}/{MODULE}"));
    }
    match kind {
        Kind::Standard => make.arg("modules_prepare").run_in(&mut step)?,
        Kind::Tailored => make.arg("modules").run_in(&mut step)?,
        Kind::Minimal | Kind::Plain => make.run_in(&mut step)?,
    }
    fs::copy(kbuild.objects.join("arch/arm64/boot/Image"), entry.join("Image"))?;
    for tree in device_trees(kind) {
        let copy = entry.join("dts").join(&tree);
        fs::create_dir_all(copy.parent().unwrap_or(entry))?;
        fs::copy(kbuild.objects.join("arch/arm64/boot/dts").join(tree), copy)?;
    }

    let mut inputs = kbuild.inputs(&config)?;
    if kind == Kind::Standard {
        modules::describe_kernel(&kbuild, config, entry)?;
        fs::copy(kbuild.objects.join("vmlinux.symvers"), kbuild.objects.join("Module.symvers"))?;
    } else if kind == Kind::Tailored {
        inputs.extend(modules::collect_tailored(cache, &kbuild, wanted, entry, &mut step)?);
    }
    if matches!(kind, Kind::Standard | Kind::Tailored) {
        sources::write(sources::under(MODULE), &kbuild.workshop)?;
        let folder = kbuild.workshop.join(MODULE);
        kbuild.make_external(&folder).run_in(&mut step)?;
        fs::copy(folder.join("sel4-virt.ko"), entry.join("sel4-virt.ko"))?;
    }
    Ok(inputs)
}
