//! Trestle's own sources, as they were when this tool was built.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use walkdir::WalkDir;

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

/// Like [`write`], and removes all else from `folder`.
pub fn mirror(files: impl Iterator<Item = File>, folder: &Path) -> Result<()> {
    let files: Vec<File> = files.collect();
    let wanted: BTreeSet<_> = files.iter().map(|(path, _)| folder.join(path)).collect();
    fs::create_dir_all(folder)?;
    for entry in WalkDir::new(folder).min_depth(1).contents_first(true) {
        let entry = entry?;
        let (path, is_folder) = (entry.path(), entry.file_type().is_dir());
        if is_folder && fs::read_dir(path)?.next().is_none() {
            fs::remove_dir(path)?;
        } else if !is_folder && !wanted.contains(path) {
            fs::remove_file(path)?;
        }
    }
    write(files.into_iter(), folder)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_mirror_equals_its_list_and_only_what_changed_looks_new() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("sources");
        let before: [File; 5] =
            [("a/same", b"1"), ("a/edited", b"2"), ("gone/deep/x", b""), ("b", b""), ("c/x", b"")];
        mirror(before.into_iter(), &folder).unwrap();
        for (path, _) in before {
            fs::File::open(folder.join(path))
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH)
                .unwrap();
        }

        let after: [File; 4] = [("a/same", b"1"), ("a/edited", b"3"), ("b/x", b"4"), ("c", b"5")];
        mirror(after.into_iter(), &folder).unwrap();
        let entries = WalkDir::new(&folder).min_depth(1).sort_by_file_name().into_iter();
        let paths: Vec<_> = entries.map(|entry| entry.unwrap().into_path()).collect();
        assert_eq!(paths, ["a", "a/edited", "a/same", "b", "b/x", "c"].map(|it| folder.join(it)));
        for (path, contents) in after {
            assert_eq!(fs::read(folder.join(path)).unwrap(), contents);
            let modified = folder.join(path).metadata().unwrap().modified().unwrap();
            assert_eq!(modified == SystemTime::UNIX_EPOCH, path == "a/same", "{path}");
        }
    }
}
