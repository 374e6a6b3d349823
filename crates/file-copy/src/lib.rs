//! A file or a folder as a stream, for both ends of `trestle cp`.
//!
//! A receiver does not trust the stream. Each name there is one part of a path, and a link that the
//! stream makes is never followed.
#![forbid(unsafe_code)]

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{
    DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink,
};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

const CHUNK_BYTES: usize = 256 << 10;
/// No setuid or setgid bit travels.
const PERMISSIONS: u32 = 0o777;

/// Each is one frame.
#[derive(Serialize, Deserialize)]
enum Item {
    /// Frames of data follow, up to an empty one.
    File {
        mode: u32,
    },
    /// Frames with a name follow, each before its item, up to an empty one.
    Folder {
        mode: u32,
    },
    Link {
        target: Vec<u8>,
    },
}

/// Where a copy of `source` goes, as `cp` would have it. `folder/.` means that folder's contents.
pub fn destination(source: &Path, target: &Path) -> Result<PathBuf> {
    let ends_with = |path: &Path, end: &[u8]| path.as_os_str().as_bytes().ends_with(end);
    ensure!(target.is_dir() || !ends_with(target, b"/"), "there is no folder {}", target.display());
    Ok(match source.file_name().filter(|_| target.is_dir() && !ends_with(source, b"/.")) {
        Some(name) => target.join(name),
        None => target.into(),
    })
}

/// `source` may be a link, but no link in it is followed.
pub fn send(source: &Path, stream: impl Write) -> Result<()> {
    let mut stream = BufWriter::new(stream);
    let real =
        source.canonicalize().with_context(|| format!("cannot read {}", source.display()))?;
    send_item(&real, &mut stream)?;
    Ok(stream.flush()?)
}

fn send_item(path: &Path, stream: &mut impl Write) -> Result<()> {
    let cannot = || format!("cannot read {}", path.display());
    let found = path.symlink_metadata().with_context(cannot)?;
    let (mode, mut begin) =
        (found.mode(), |item| write_frame(stream, &postcard::to_allocvec(&item)?));
    if found.is_symlink() {
        return begin(Item::Link { target: path.read_link()?.as_os_str().as_bytes().into() });
    } else if found.is_dir() {
        begin(Item::Folder { mode })?;
        for entry in fs::read_dir(path).with_context(cannot)? {
            let entry = entry?;
            write_frame(stream, entry.file_name().as_bytes())?;
            send_item(&entry.path(), stream)?;
        }
    } else {
        ensure!(found.is_file(), "{} is not a file, a folder or a link", path.display());
        // To its end, as a file in /proc does not tell its length.
        let (mut file, mut chunk) = (File::open(path).with_context(cannot)?, vec![0; CHUNK_BYTES]);
        begin(Item::File { mode })?;
        while let len @ 1.. = file.read(&mut chunk).with_context(cannot)? {
            write_frame(stream, &chunk[..len])?;
        }
    }
    write_frame(stream, &[])
}

fn write_frame(stream: &mut impl Write, bytes: &[u8]) -> Result<()> {
    stream.write_all(&u32::try_from(bytes.len())?.to_le_bytes())?;
    Ok(stream.write_all(bytes)?)
}

fn read_frame(stream: &mut impl Read) -> Result<Vec<u8>> {
    let mut len = [0; 4];
    stream.read_exact(&mut len).context("the copy was cut short")?;
    let len = u32::from_le_bytes(len).try_into()?;
    ensure!(len <= CHUNK_BYTES, "the copy is damaged");
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).context("the copy was cut short")?;
    Ok(bytes)
}

/// A file is replaced only once it has arrived whole, and keeps its owner. A folder that exists
/// stays as it is, and gains the stream's files. `target` may be a link, which is followed.
pub fn receive(stream: impl Read, target: &Path) -> Result<()> {
    let mut stream = BufReader::new(stream);
    let (mut path, mut depth) = (target.canonicalize().unwrap_or(target.into()), 0usize);
    loop {
        let item =
            postcard::from_bytes(&read_frame(&mut stream)?).context("the copy is damaged")?;
        let is_folder = matches!(item, Item::Folder { .. });
        write_item(&item, &path, &mut stream)
            .with_context(|| format!("cannot write {}", path.to_string_lossy().escape_debug()))?;
        depth += usize::from(is_folder);
        if !is_folder {
            path.pop();
        }
        while depth > 0 {
            let name = read_frame(&mut stream)?;
            if !name.is_empty() {
                ensure!(
                    !name.contains(&b'/') && name != b"." && name != b"..",
                    "the copy is damaged"
                );
                path.push(OsStr::from_bytes(&name));
                break;
            }
            path.pop();
            depth -= 1;
        }
        if depth == 0 {
            return Ok(());
        }
    }
}

fn write_item(item: &Item, path: &Path, stream: &mut impl Read) -> Result<()> {
    let old = path.symlink_metadata().ok();
    let draft = path.with_file_name(format!(".trestle-cp-{}", std::process::id()));
    let made = match (item, &old) {
        (Item::Folder { .. }, Some(old)) if old.is_dir() => return Ok(()),
        (Item::Folder { .. }, Some(_)) => bail!("it is a file or a link, and not a folder"),
        (Item::Folder { mode }, None) => {
            // Its files have yet to be written.
            return Ok(DirBuilder::new().mode(mode & PERMISSIONS | 0o700).create(path)?);
        }
        (_, Some(old)) if !old.is_file() && !old.is_symlink() => bail!("it is not a plain file"),
        (Item::Link { target }, _) => {
            symlink(OsStr::from_bytes(target), &draft).map_err(Into::into)
        }
        (Item::File { mode }, _) => write_file(&draft, *mode, old.as_ref(), stream),
    };
    let outcome = made.and_then(|()| Ok(fs::rename(&draft, path)?));
    outcome.inspect_err(|_| _ = fs::remove_file(&draft))
}

fn write_file(
    path: &Path,
    mode: u32,
    old: Option<&fs::Metadata>,
    stream: &mut impl Read,
) -> Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    while let chunk = read_frame(stream)?
        && !chunk.is_empty()
    {
        file.write_all(&chunk)?;
    }
    match old.map(|old| fchown(&file, Some(old.uid()), Some(old.gid()))) {
        // Only root can give a file away.
        Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => {
            return Err(error.into());
        }
        _ => file.set_permissions(Permissions::from_mode(mode & PERMISSIONS))?,
    }
    Ok(file.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream_of(source: &Path) -> Vec<u8> {
        let mut stream = Vec::new();
        send(source, &mut stream).map(|()| stream).unwrap()
    }

    #[test]
    fn a_folder_that_exists_keeps_its_mode_and_its_other_files() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::create_dir_all(from.path().join("a/empty")).unwrap();
        fs::write(from.path().join("a/new"), "new").unwrap();
        DirBuilder::new().mode(0o700).create(to.path().join("a")).unwrap();
        ["a/new", "a/other"]
            .iter()
            .for_each(|name| fs::write(to.path().join(name), "old").unwrap());
        receive(&stream_of(from.path())[..], to.path()).unwrap();
        let read = |name| fs::read_to_string(to.path().join(name)).unwrap();
        assert_eq!([read("a/new"), read("a/other")], ["new", "old"]);
        assert_eq!(to.path().join("a").metadata().unwrap().mode() & PERMISSIONS, 0o700);
        assert!(to.path().join("a/empty").is_dir());
    }

    #[test]
    fn a_file_is_replaced_whole_or_not_at_all_and_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
        fs::write(&file, "old").and_then(|()| symlink("file", &link)).unwrap();
        let stream = stream_of("/proc/sys/kernel/ostype".as_ref());
        (0..stream.len()).for_each(|len| assert!(receive(&stream[..len], &link).is_err()));
        assert_eq!(
            (fs::read(&file).unwrap(), folder.path().read_dir().unwrap().count()),
            (b"old".into(), 2)
        );
        receive(&stream[..], &link).unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"Linux\n");
        assert!(
            format!("{:#}", receive(&stream[..], "/dev/null".as_ref()).unwrap_err())
                .contains("not a plain file")
        );
    }

    #[test]
    fn a_stream_cannot_write_outside_its_target() {
        let [outside, target] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let item = |item| postcard::to_allocvec(&item).unwrap();
        let (folder, file) = (item(Item::Folder { mode: 0o755 }), item(Item::File { mode: 0o644 }));
        let away = outside.path().as_os_str().as_bytes();
        let (link, far_file) = (item(Item::Link { target: away.into() }), [away, b"/a"].concat());
        let streams: [&[&[u8]]; 3] = [
            &[&folder, &far_file, &file, b"", b""],
            &[&folder, b"..", &folder, b"", b""],
            &[&folder, b"l", &link, b"l", &folder, b"a", &file, b"", b"", b""],
        ];
        for frames in streams {
            let mut stream = Vec::new();
            frames.iter().for_each(|frame| write_frame(&mut stream, frame).unwrap());
            assert!(receive(&stream[..], target.path()).is_err());
        }
        assert_eq!(outside.path().read_dir().unwrap().count(), 0);
    }
}
