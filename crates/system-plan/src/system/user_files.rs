//! `files`: what the user adds to a built-in VM's root.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::own_guest::{MAX_BYTES, read_bounded};
use crate::error::Source;
use crate::{Error, Spanned};

/// What each takes in an initramfs beside its contents, so that a huge tree is refused too.
const ENTRY_BYTES: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UserFile {
    Plain(Vec<u8>),
    Executable(Vec<u8>),
    Link(Vec<u8>),
    Folder,
}

/// By their paths in the VM.
pub type UserFiles = BTreeMap<String, UserFile>;

impl UserFile {
    /// Programs and scripts are executable, as a checkout may have lost their mode.
    pub fn of_contents(bytes: Vec<u8>) -> Self {
        let runs = bytes.starts_with(b"#!") || bytes.starts_with(b"\x7fELF");
        if runs { Self::Executable(bytes) } else { Self::Plain(bytes) }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Plain(bytes) | Self::Executable(bytes) | Self::Link(bytes) => bytes,
            Self::Folder => &[],
        }
    }

    fn read(entry: &walkdir::DirEntry) -> io::Result<Self> {
        let (path, is_link) = (entry.path(), entry.path_is_symlink() && entry.depth() > 0);
        if is_link {
            return Ok(Self::Link(path.read_link()?.into_os_string().into_encoded_bytes()));
        }
        match path.metadata()? {
            found if found.is_dir() => Ok(Self::Folder),
            found if !found.is_file() => Err(io::Error::other("it is not a file or a folder")),
            found if found.permissions().mode() & 0o100 != 0 => {
                read_bounded(File::open(path)?).map(Self::Executable)
            }
            _ => read_bounded(File::open(path)?).map(Self::of_contents),
        }
    }
}

/// Each pair is a path in the VM, and a file or folder to put there.
pub(super) fn read(
    source: &Source,
    pairs: impl IntoIterator<Item = (Spanned<String>, Spanned<String>)>,
    folder: Option<&Path>,
) -> Result<UserFiles, Error> {
    let (mut files, mut total) = (UserFiles::new(), 0);
    for (target, path) in pairs {
        let (top, root) =
            (check_target(source, &target)?, folder.unwrap_or("".as_ref()).join(path.get_ref()));
        let refuse = |file: &Path, error: io::Error| {
            source.at(&path, format!("cannot read {}: {error}", file.display()))
        };
        root.metadata().map_err(|error| refuse(&root, error))?;
        // The state folder has the board's disk, and is beside the system file.
        let walk = walkdir::WalkDir::new(&root).into_iter();
        for entry in walk.filter_entry(|it| it.depth() == 0 || it.file_name() != ".trestle") {
            let entry = entry.map_err(|error| refuse(&root, error.into()))?;
            let file = UserFile::read(&entry).map_err(|error| refuse(entry.path(), error))?;
            let inside = entry.path().strip_prefix(&root).ok().and_then(Path::to_str);
            let inside = inside
                .ok_or_else(|| refuse(entry.path(), io::Error::other("its name is not UTF-8")))?;
            total += ENTRY_BYTES + file.bytes().len() as u64;
            if total > MAX_BYTES.0 {
                let message =
                    format!("`files` come to more than {MAX_BYTES}; use a disk or a folder");
                return Err(source.at(&path, message));
            }
            let place = format!("{top}/{inside}").trim_end_matches('/').to_owned();
            let is_in_file =
                |(end, _)| files.get(&place[..end]).is_some_and(|it| *it != UserFile::Folder);
            if place.match_indices('/').any(is_in_file)
                || place.is_empty() && file != UserFile::Folder
            {
                return Err(source.at(&target, "a folder and a file cannot have the same path"));
            } else if !place.is_empty() {
                files.insert(place, file);
            }
        }
    }
    Ok(files)
}

/// Returns it without a `/` at its end.
fn check_target<'a>(source: &Source, target: &'a Spanned<String>) -> Result<&'a str, Error> {
    let path = target.get_ref().trim_end_matches('/');
    let is_name = |part: &str| !["", ".", ".."].contains(&part) && !part.contains('\0');
    if !target.get_ref().starts_with('/') || !path.split('/').skip(1).all(is_name) {
        return Err(source.at(target, "write a file's full path in the VM"));
    } else if path.split('/').nth(1).is_some_and(|top| ["dev", "proc", "sys"].contains(&top)) {
        return Err(source.at(target, "a file there would be hidden by what is mounted at boot"));
    }
    Ok(path)
}
