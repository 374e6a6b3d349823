//! Linux's source and its build system.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::can_driver;
use crate::build::debian;
use crate::build::inputs::Input;
use crate::host::cache::{Cache, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::status::Step;

pub const PACKAGE: &str = "linux-source-6.12";

/// The values of options, by their names with `CONFIG_`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Config(pub BTreeMap<String, String>);

impl Config {
    /// Of two lines for one option, the later counts.
    pub fn parse(text: &str) -> Self {
        let lines = text.lines().filter(|line| line.starts_with("CONFIG_"));
        let pairs = lines.filter_map(|line| line.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("n", String::as_str)
    }

    /// A line of `wanted` that does not hold here.
    pub fn first_lacking(&self, wanted: &Self) -> Option<String> {
        let mut known = wanted.0.iter().filter(|(name, _)| *name != can_driver::OPTION);
        let (name, value) = known.find(|(name, value)| self.get(name) != *value)?;
        Some(format!("{name}={value}"))
    }

    pub fn check_has(&self, wanted: &Self) -> Result<()> {
        let refusal = |line| Err(anyhow!("Linux did not accept {line}; see what it depends on"));
        self.first_lacking(wanted).map_or(Ok(()), refusal)
    }

    pub fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let names = self.0.keys().chain(other.0.keys()).map(String::as_str);
        names.filter(|name| self.get(name) != other.get(name)).collect()
    }
}

/// The source tree, and the package that it came from.
pub fn source(cache: &Cache) -> Result<(PathBuf, Vec<Input>)> {
    let (entry, inputs) = cache.pinned_entry(PACKAGE, |entry| {
        let mut step = Step::begin(format_args!("getting {PACKAGE} from Debian"));
        let root = entry.join("root");
        let mut inputs =
            debian::extract(cache, debian::BOARD_ARCHITECTURE, &[PACKAGE], &root, &mut step)?;
        inputs.retain(|input| input.name == PACKAGE);
        let mut tar = command("tar");
        tar.current_dir(entry).args(["--extract", "--no-same-owner", "--file"]);
        tar.arg(root.join(format!("usr/src/{PACKAGE}.tar.xz"))).run_in(&mut step)?;
        remove_folder(&root).map(|()| inputs)
    })?;
    Ok((entry.join(PACKAGE), inputs))
}

/// For Linux, and for U-Boot, which has the same build system.
pub fn cross_make(source: &Path, objects: &Path) -> Command {
    let mut make = command("make");
    make.current_dir(source).arg(format!("O={}", objects.display()));
    make.arg(format!("-j{}", std::thread::available_parallelism().map_or(1, usize::from)));
    make.arg("CROSS_COMPILE=aarch64-linux-gnu-");
    make
}

/// A place to build in, which keeps its objects from one build to the next.
pub struct Kbuild {
    source: PathBuf,
    source_inputs: Vec<Input>,
    pub workshop: PathBuf,
    pub objects: PathBuf,
    _lock: File,
}

impl Kbuild {
    pub fn open(cache: &Cache, workshop: &str) -> Result<Self> {
        let is_awkward = |c: char| c.is_whitespace() || c == ':';
        let root = cache.root().display().to_string();
        ensure!(
            !root.contains(is_awkward),
            "Linux cannot be built in {root}; set XDG_CACHE_HOME to a path without spaces or colons"
        );
        let (source, source_inputs) = source(cache)?;
        let (workshop, _lock) = cache.workshop(workshop)?;
        Ok(Self { source, source_inputs, objects: workshop.join("objects"), workshop, _lock })
    }

    pub fn make(&self) -> Command {
        let mut make = cross_make(&self.source, &self.objects);
        make.arg("ARCH=arm64");
        make.args(["KBUILD_BUILD_USER=trestle", "KBUILD_BUILD_HOST=trestle"]);
        make.args(["KBUILD_BUILD_TIMESTAMP=1970-01-01", "KBUILD_BUILD_VERSION=1"]);
        make
    }

    /// For the modules in a folder outside the source.
    pub fn make_external(&self, folder: &Path) -> Command {
        let mut make = self.make();
        make.arg(format!("M={}", folder.display())).arg("modules");
        make
    }

    /// Turns off every option that `wanted` does not need, and returns what Linux made of that.
    pub fn configure(&self, wanted: &str, step: &mut Step) -> Result<Config> {
        let file = self.workshop.join("wanted.config");
        fs::write(&file, wanted)?;
        self.make().arg("allnoconfig").env("KCONFIG_ALLCONFIG", &file).run_in(step)?;
        Ok(Config::parse(&fs::read_to_string(self.objects.join(".config"))?))
    }

    /// The source, and the compiler.
    pub fn inputs(&self, config: &Config) -> Result<Vec<Input>> {
        let compiler = config.0.get("CONFIG_CC_VERSION_TEXT");
        let compiler = compiler.context("Linux does not name its compiler")?.trim_matches('"');
        let compiler =
            Input::new(["c-compiler", compiler, "none of it is in the image", "this machine"]);
        Ok([&self.source_inputs[..], &[compiler]].concat())
    }

    /// The files that the last `make modules` has built.
    pub fn modules(&self) -> Result<Vec<PathBuf>> {
        let objects = fs::read_to_string(self.objects.join("modules.order"))?;
        Ok(objects.lines().map(|object| self.objects.join(object).with_extension("ko")).collect())
    }
}
