//! Packing and exporting, checked by e2fsck, GNU tar and Linux.

mod exporting;
mod packing;
mod with_root;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use tempfile::TempDir;

use super::pack::pack_as_of;
use super::{export_archive, export_image, export_tree};
use crate::host::process::{CommandOutcome, command};
use crate::status::{Step, quietly};
use crate::storage::ext4::{FileSystem, Inode, View};

const IMAGE_LEN: u64 = 256 << 20;

/// Holds `source`, its `image`, and what is exported.
struct Place(TempDir);

impl Place {
    fn new() -> Self {
        // e2fsprogs would take this for the start of options.
        let place = Self(TempDir::with_prefix("what?").unwrap());
        fs::create_dir(place.path("source")).unwrap();
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn shell(&self, script: &str) -> String {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
        command("sh").current_dir(&self.0).args(["-ec", &script]).read().unwrap()
    }

    fn try_pack(&self, len: u64) -> Result<()> {
        pack_as_of(
            None,
            &self.path("source"),
            &self.path("image"),
            len,
            crate::storage::folder::Owners::Kept,
            &mut step(),
        )
    }

    fn pack(&self) {
        self.try_pack(IMAGE_LEN).unwrap();
        self.check("image");
    }

    /// e2fsck succeeds even when it has asked about wrong totals.
    fn check(&self, image: &str) {
        let report = self.shell(&format!("e2fsck -fn {image} 2>&1 || echo 'failed?'"));
        assert!(!report.contains('?'), "{report}");
    }

    fn view(&self, name: &str) -> View {
        View::of_file(File::open(self.path(name)).unwrap(), 0).unwrap()
    }

    fn files(&self) -> FileSystem {
        FileSystem::open(self.view("image")).unwrap()
    }

    fn inode(&self, path: &str) -> Inode {
        self.files().find(path.as_ref()).unwrap().unwrap()
    }

    fn export(&self, target: &str) -> Result<()> {
        export_image(&self.view("image"), &self.path(target), &mut step())
    }

    fn untar(&self, archive: &str, folder: &str) {
        let options = "--xattrs --xattrs-include='*' --numeric-owner -p";
        self.shell(&format!("mkdir {folder}; tar -C {folder} {options} -xf {archive}"));
    }

    fn names(&self) -> String {
        self.shell("ls -A | xargs").trim().into()
    }

    fn assert_same_as_source(&self, copy: &str) {
        let (source, copy) = (describe(&self.path("source")), describe(&self.path(copy)));
        assert!(source.keys().eq(copy.keys()), "{:?}", copy.keys());
        source.iter().for_each(|(path, it)| assert_eq!(&copy[path], it, "{path:?}"));
    }

    /// One of all that an ordinary user can make.
    fn with_sample() -> Self {
        let place = Self::new();
        let at = |name: &str| place.path("source").join(name);
        let deep = ["d".repeat(255), "e".repeat(255)].join("/");
        fs::create_dir_all(at(&deep)).unwrap();
        let odd = at(&deep).join(OsStr::from_bytes(b"\xff\n\"= \\*"));
        fs::write(&odd, "odd").unwrap();
        fs::hard_link(&odd, at("linked")).unwrap();
        for (name, content) in [("empty", ""), ("old", "1969"), ("late", "2106"), ("plain", "text")]
        {
            fs::write(at(name), content).unwrap();
        }
        fs::write(at("large"), b"0123456".repeat(400_000)).unwrap();
        let sparse = File::create(at(&deep).join("sparse")).unwrap();
        // Enough extents for a tree with two levels of blocks.
        (1..1500).for_each(|it| sparse.write_all_at(b"stripe", it * 8192).unwrap());
        sparse.set_len(20_000_001).unwrap();
        for len in [1, 59, 60, 4095] {
            symlink("/".repeat(len), at(&format!("link-{len}"))).unwrap();
        }
        make_node(&at("fifo"), FileType::Fifo, 0);
        set_attribute(&at("plain"), b"user.a=%3D\xfe", b"\0\n\xff");
        set_attribute(&at("plain"), b"user.empty", b"");
        set_attribute(&at("plain"), b"user.large", &[7; 1001]);
        set_attribute(&at("plain"), b"user.z", &[8; 200]);
        set_attribute(&at("large"), b"system.posix_acl_access", &acl());
        set_attribute(&at(&deep), b"system.posix_acl_default", &acl());
        set_time(&at("old"), -2, 250_000_000);
        set_time(&at("late"), 1 << 32, 999_999_999);
        for (name, mode) in [("plain", 0o400), (&deep[..], 0o3775), ("", 0o751)] {
            set_mode(&at(name), mode);
        }
        place
    }
}

fn step() -> Step {
    quietly(|| Step::begin("testing"))
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn set_attribute(path: &Path, name: &[u8], value: &[u8]) {
    rustix::fs::lsetxattr(path, name, value, XattrFlags::empty()).unwrap();
}

fn set_time(path: &Path, tv_sec: i64, tv_nsec: i64) {
    let time = Timespec { tv_sec, tv_nsec };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
}

fn make_node(path: &Path, kind: FileType, device: u64) {
    rustix::fs::mknodat(CWD, path, kind, Mode::RUSR, device).unwrap();
}

/// It lets user 1234 read.
fn acl() -> Vec<u8> {
    let entries = [(1, 7, !0), (2, 4, 1234), (4, 4, !0), (0x10, 4, !0), (0x20, 0, !0)];
    let words = entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id]);
    [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
}

/// All that a copy must keep, as Linux tells it.
fn describe(folder: &Path) -> BTreeMap<PathBuf, String> {
    let describe = |entry: walkdir::DirEntry| {
        let (path, it) = (entry.path(), entry.metadata().unwrap());
        let content = it.is_file().then(|| (it.len(), crc32c::crc32c(&fs::read(path).unwrap())));
        let target = path.read_link().ok().map(PathBuf::into_os_string);
        let is_sparse = it.is_file() && it.blocks() * 512 < it.len() / 2;
        let (mut names, mut value) = ([0; 4096], [0; 4096]);
        let len = rustix::fs::llistxattr(path, &mut names).unwrap();
        let names = names[..len].split(|byte| *byte == 0).filter(|name| !name.is_empty());
        let attributes = BTreeMap::from_iter(names.map(|name| {
            let len = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
            (name, value[..len].to_vec())
        }));
        let numbers = (it.mode(), it.uid(), it.gid(), it.nlink(), it.rdev());
        let all = (numbers, it.mtime(), it.mtime_nsec(), content, target, is_sparse, attributes);
        (path.strip_prefix(folder).unwrap().into(), format!("{all:?}"))
    };
    walkdir::WalkDir::new(folder).into_iter().map(Result::unwrap).map(describe).collect()
}

/// Root gives up its powers over files, for one thread. For anyone else, nothing changes.
fn as_ordinary_user(work: impl FnOnce() + Send) {
    const NOBODY: u32 = 65534;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            setfsgid(Gid::from_raw(NOBODY));
            setfsuid(Uid::from_raw(NOBODY));
            work();
        });
    });
}

#[track_caller]
fn assert_fails(outcome: Result<()>, wanted: &str) {
    let error = format!("{:#}", outcome.unwrap_err());
    assert!(error.contains(wanted), "{error}");
}
