//! Building the built-in VMs' kernel, unpatched, and the `sel4-virt` module for it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use system_plan::Board;

use super::{debian, sources};
use crate::host::cache::{Cache, key, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::status::Step;

const PACKAGE: &str = "linux-source-6.12";
const CONFIGS: &str = "images/linux/";
const MODULE: &str = "service-vm/module/";

pub struct Linux {
    pub image: PathBuf,
    pub module: PathBuf,
    /// Has the trees that boards' firmware needs.
    pub device_trees: PathBuf,
    pub version: String,
}

impl Linux {
    pub fn get(cache: &Cache) -> Result<Self> {
        let inputs = sources::hash_inputs(sources::under(CONFIGS).chain(sources::under(MODULE)));
        let name = key(
            "linux",
            inputs.chain([PACKAGE.as_bytes()]).map(Vec::from).chain(device_trees().map(Vec::from)),
        );
        let entry = cache.entry(&name, |entry| build(cache, entry))?;
        let version = fs::read_to_string(entry.join("version"))?;
        Ok(Self {
            image: entry.join("Image"),
            module: entry.join("sel4-virt.ko"),
            device_trees: entry.join("dts"),
            version,
        })
    }
}

fn device_trees() -> impl Iterator<Item = String> {
    Board::names().filter_map(|name| Some(Board::real(name, None).ok()?.card?.device_tree))
}

fn source(cache: &Cache) -> Result<PathBuf> {
    cache.entry(PACKAGE, |entry| {
        let mut step = Step::begin(format_args!("getting {PACKAGE} from Debian"));
        let root = entry.join("root");
        let versions = debian::extract(debian::BOARD_ARCHITECTURE, &[PACKAGE], &root, &mut step)?;
        let version = versions.iter().find(|line| line.starts_with(PACKAGE));
        fs::write(entry.join("version"), version.context("the source package is missing")?)?;
        let mut tar = command("tar");
        tar.current_dir(entry).args(["--extract", "--no-same-owner", "--file"]);
        tar.arg(root.join(format!("usr/src/{PACKAGE}.tar.xz"))).run_in(&mut step)?;
        remove_folder(&root)
    })
}

fn build(cache: &Cache, entry: &Path) -> Result<()> {
    let is_awkward = |c: char| c.is_whitespace() || c == ':';
    let root = cache.root().display().to_string();
    ensure!(
        !root.contains(is_awkward),
        "Linux cannot be built in {root}; set XDG_CACHE_HOME to a path without spaces or colons"
    );
    let source = source(cache)?;
    let (workshop, _lock) = cache.workshop("linux-build")?;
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

    let fragments: Vec<&[u8]> = sources::under(CONFIGS).map(|(_, contents)| contents).collect();
    let (wanted, wanted_file) =
        (String::from_utf8(fragments.concat())?, workshop.join("wanted.config"));
    fs::write(&wanted_file, &wanted)?;
    make().arg("allnoconfig").env("KCONFIG_ALLCONFIG", &wanted_file).run_in(&mut step)?;
    let config = fs::read_to_string(objects.join(".config"))?;
    for option in wanted.lines().filter(|line| line.starts_with("CONFIG_")) {
        ensure!(config.lines().any(|line| line == option), "Linux did not accept {option}");
    }
    make().args(["Image", "modules"]).args(device_trees()).run_in(&mut step)?;
    sources::write(sources::under(MODULE), &workshop)?;
    let module = workshop.join(MODULE);
    make().arg(format!("M={}", module.display())).arg("modules").run_in(&mut step)?;

    fs::copy(objects.join("arch/arm64/boot/Image"), entry.join("Image"))?;
    fs::copy(module.join("sel4-virt.ko"), entry.join("sel4-virt.ko"))?;
    for tree in device_trees() {
        let copy = entry.join("dts").join(&tree);
        fs::create_dir_all(copy.parent().unwrap_or(entry))?;
        fs::copy(objects.join("arch/arm64/boot/dts").join(tree), copy)?;
    }
    fs::copy(source.join("version"), entry.join("version"))?;
    Ok(())
}
