//! Taking one program out of a Debian package whose dependencies are far more than it needs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::debian::{self, BOARD_ARCHITECTURE, LIBRARIES};
use super::inputs::Input;
use crate::host::cache::{Cache, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::status::Step;

/// It is written `PACKAGE:/PATH` in a list of packages.
pub struct Excerpt<'a> {
    package: &'a str,
    program: &'a str,
}

impl<'a> Excerpt<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        text.split_once(":/").map(|(package, program)| Self { package, program })
    }

    /// Adds the program to `root`, with the libraries that it is linked to and `root` lacks.
    /// Returns the packages that they may have come from.
    pub fn add_to(&self, cache: &Cache, root: &Path, step: &mut Step) -> Result<Vec<Input>> {
        let whole = root.with_extension("whole");
        let inputs = debian::extract(cache, BOARD_ARCHITECTURE, &[self.package], &whole, step)?;
        let mut wanted = vec![self.program.to_owned()];
        while let Some(path) = wanted.pop() {
            let copy = root.join(&path);
            if !copy.exists() {
                fs::create_dir_all(copy.parent().unwrap_or(root))?;
                fs::copy(whole.join(&path), &copy)
                    .with_context(|| format!("{} does not provide /{path}", self.package))?;
                wanted.extend(libraries_of(&copy)?);
            }
        }
        remove_folder(&whole).map(|()| inputs)
    }
}

fn libraries_of(file: &Path) -> Result<Vec<String>> {
    let headers = command("aarch64-linux-gnu-objdump").arg("--private-headers").arg(file).read()?;
    let names = headers.lines().filter_map(|line| line.trim().strip_prefix("NEEDED"));
    Ok(names.map(|name| format!("{LIBRARIES}/{}", name.trim())).collect())
}
