//! Turning a few lines of C or assembly into bytes for the board.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use object::{Object, ObjectSection};

use super::files::write;
use super::process::{CommandOutcome, command};

/// Compiles `source`, whose language `file_name` tells, and returns one section of it.
pub fn section(file_name: &str, source: &str, includes: &[&Path], name: &str) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    write(folder.path().join(file_name), source)?;
    let mut compiler = command("aarch64-linux-gnu-gcc");
    compiler.current_dir(&folder).args(["-ffreestanding", "-c", file_name, "-o", "object"]);
    includes.iter().for_each(|folder| _ = compiler.arg("-I").arg(folder));
    compiler.read()?;
    let bytes = fs::read(folder.path().join("object"))?;
    let object = object::File::parse(&*bytes)?;
    let section = object.section_by_name(name);
    Ok(section.with_context(|| format!("{file_name} has no {name}"))?.data()?.into())
}
