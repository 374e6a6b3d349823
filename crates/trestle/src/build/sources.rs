//! Trestle's own sources, as they were when this tool was built.

use std::fs;
use std::path::Path;

use anyhow::Result;

static FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

pub type File = (&'static str, &'static [u8]);

/// The files whose paths start with `prefix`.
pub fn under(prefix: &str) -> impl Iterator<Item = File> {
    FILES.iter().copied().filter(move |(path, _)| path.starts_with(prefix))
}

pub fn hash_inputs(files: impl Iterator<Item = File>) -> impl Iterator<Item = &'static [u8]> {
    files.flat_map(|(path, contents)| [path.as_bytes(), contents])
}

/// Leaves unchanged files alone, so that a build in `folder` is incremental.
pub fn write(files: impl Iterator<Item = File>, folder: &Path) -> Result<()> {
    for (path, contents) in files {
        let path = folder.join(path);
        if fs::read(&path).ok().as_deref() != Some(contents) {
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            fs::write(path, contents)?;
        }
    }
    Ok(())
}
