//! The folder backend, through FUSE requests. Each test mounts an ext4 of its own.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};

use backends::{DeviceModel, Folder, MAX_OPEN_FILES};
use fake_driver::folder_rig::*;
use fake_driver::rigs::pattern;
use fuse_abi::linux::fuse_opcode::*;
use fuse_abi::linux::*;
use libc::{S_IFCHR, S_IFIFO, S_IFREG, S_IFSOCK};
use rustix::fs::{OFlags, RenameFlags, makedev, minor};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use zerocopy::{FromBytes, IntoBytes};

const AT_START: fuse_write_in = zerocopy::transmute!([0u64; 5]);

fn served() -> (Volume, FolderRig) {
    let volume = Volume::new("folder");
    let rig = FolderRig::new(&volume, false);
    (volume, rig)
}

fn permissions(rig: &mut FolderRig, node: u64) -> u32 {
    rig.attributes(node).unwrap().mode & 0o7777
}

/// An ACL that gives these rights to the owner, to user 7, to the group and to others.
fn acl([owner, named, group, others]: [u32; 4]) -> Vec<u8> {
    let entries = [(1, owner, !0), (2, named, 7), (4, group, !0), (16, 7, !0), (32, others, !0)];
    let entries = entries.map(|(tag, rights, id): (u32, u32, u32)| [rights << 16 | tag, id]);
    [2u32.as_bytes(), entries.as_bytes()].concat()
}

/// The names, nodes and next positions in one reply.
fn list(rig: &mut FolderRig, opcode: fuse_opcode, offset: u64) -> Vec<(String, u64, u64)> {
    let how = fuse_read_in { offset, size: 4096, ..Default::default() };
    let reply = rig.call(opcode, ROOT, &[how.as_bytes()]).unwrap();
    assert!(reply.len() <= 4096);
    let (mut rest, mut entries) = (&reply[..], Vec::new());
    while !rest.is_empty() {
        let (found, after) = match opcode {
            FUSE_READDIRPLUS => fuse_entry_out::read_from_prefix(rest).unwrap(),
            _ => (fuse_entry_out::default(), rest),
        };
        let (header, name) = fuse_dirent::read_from_prefix(after).unwrap();
        let len = header.namelen as usize;
        entries.push((String::from_utf8(name[..len].into()).unwrap(), found.nodeid, header.off));
        rest = &name[len.next_multiple_of(8)..];
    }
    entries
}

fn list_all(rig: &mut FolderRig, opcode: fuse_opcode) -> Vec<(String, u64, u64)> {
    let mut all = list(rig, opcode, 0);
    loop {
        match list(rig, opcode, all.last().unwrap().2) {
            more if more.is_empty() => return all,
            more => all.extend(more),
        }
    }
}

#[test]
#[ignore = "needs root and a loop device"]
fn only_the_root_of_an_ext4_is_served() {
    let volume = Volume::new("folder");
    fs::create_dir(volume.path("part")).unwrap();
    for path in [volume.path("part"), "/proc".into()] {
        let refusal = Folder::open(&path, "tag", false).err().unwrap();
        assert_eq!(refusal.to_string(), "it is not the root of an ext4 file system");
    }
    let config = Folder::open(&volume.path(""), "tag", false).unwrap().config();
    assert_eq!(config, [&b"tag"[..], &[0; 33], &[1, 0, 0, 0]].concat());
}

#[test]
#[ignore = "needs root and a loop device"]
fn data_is_written_read_appended_and_truncated() {
    let (volume, mut rig) = served();
    let (file, data) = (rig.create(ROOT, "file", 0o666).unwrap().nodeid, pattern(200_000));
    assert_eq!(rig.write(file, fuse_write_in { offset: 5, ..AT_START }, &data), Ok(200_000));
    let appending = fuse_write_in { flags: OFlags::APPEND.bits(), ..AT_START };
    rig.write(file, appending, b"end").unwrap();
    rig.write(file, fuse_write_in { write_flags: FUSE_WRITE_CACHE, ..appending }, b"start")
        .unwrap();
    let whole = [b"start", &data[..], b"end"].concat();
    assert!(fs::read(volume.path("file")).unwrap() == whole);
    assert!(rig.read(file, 3, 250_000).unwrap() == whole[3..]);
    assert_eq!(rig.call(FUSE_FSYNC, file, &[&[0; 16]]), Ok(vec![]));
    rig.open(file, OFlags::WRONLY | OFlags::TRUNC).unwrap();
    assert_eq!(rig.read(file, 0, 10), Ok(vec![]));
}

#[test]
#[ignore = "needs root and a loop device"]
fn holes_are_made_found_and_copied_over() {
    let (_volume, mut rig) = served();
    let [source, target] = ["a", "b"].map(|name| rig.create(ROOT, name, 0o600).unwrap().nodeid);
    rig.write(source, AT_START, &pattern(12_288)).unwrap();
    let mode = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE).cast_unsigned();
    let hole = fuse_fallocate_in { offset: 4096, length: 4096, mode, ..Default::default() };
    rig.call(FUSE_FALLOCATE, source, &[hole.as_bytes()]).unwrap();
    for (whence, offset, found) in [(libc::SEEK_HOLE, 0, 4096), (libc::SEEK_DATA, 4096, 8192u64)] {
        let goal = fuse_lseek_in { offset, whence: whence.cast_unsigned(), ..Default::default() };
        assert_eq!(rig.call(FUSE_LSEEK, source, &[goal.as_bytes()]).map(parse), Ok(found));
    }
    let copy =
        fuse_copy_file_range_in { off_in: 8192, nodeid_out: target, len: !0, ..Default::default() };
    assert_eq!(rig.call(FUSE_COPY_FILE_RANGE, source, &[copy.as_bytes()]).map(parse), Ok(4096u32));
    assert!(rig.read(target, 0, 9000).unwrap() == pattern(12_288)[8192..]);
}

#[test]
#[ignore = "needs root and a loop device"]
fn a_listing_gives_each_name_once_and_holds_no_file() {
    let (volume, mut rig) = served();
    let names: BTreeSet<_> = (0..3000).map(|number| format!("file-{number}")).collect();
    names.iter().for_each(|name| drop(File::create(volume.path(name)).unwrap()));
    let before = descriptors_on(&volume);
    rig.call(FUSE_OPENDIR, ROOT, &[&[0; 8]]).unwrap();
    for opcode in [FUSE_READDIR, FUSE_READDIRPLUS] {
        let all = list_all(&mut rig, opcode);
        let files = all.iter().filter(|(name, ..)| !name.starts_with('.'));
        assert_eq!(all.len(), names.len() + 2);
        assert!(files.clone().map(|it| it.0.clone()).collect::<BTreeSet<_>>() == names);
        assert_eq!(list(&mut rig, opcode, all[1234].2)[0], all[1235]);
        for (name, node, _) in files.filter(|_| opcode == FUSE_READDIRPLUS) {
            let inode = volume.path(name).metadata().unwrap().ino();
            assert_eq!((rig.node(name), rig.attributes(*node).unwrap().ino), (*node, inode));
        }
    }
    rig.call(FUSE_RELEASEDIR, ROOT, &[&[0; 24]]).unwrap();
    assert_eq!(descriptors_on(&volume), before);
}

#[test]
#[ignore = "needs root and a loop device"]
fn an_open_file_outlives_its_name_until_its_last_release() {
    let (volume, mut rig) = served();
    let mut other_guest = FolderRig::new(&volume, false);
    fs::write(volume.path("file"), "old").unwrap();
    let file = rig.node("file");
    rig.open(file, OFlags::RDONLY).unwrap();
    assert_eq!(rig.write(file, AT_START, b"x"), Err(Errno::BADF));
    other_guest.call(FUSE_UNLINK, ROOT, &[&text("file")]).unwrap();
    // As through /proc/self/fd.
    rig.open(file, OFlags::RDWR).unwrap();
    rig.write(file, AT_START, b"c").unwrap();
    rig.release(file);
    assert_eq!(rig.read(file, 0, 9).unwrap(), b"cld");
    assert_eq!(rig.attributes(file).unwrap().nlink, 0);
    rig.release(file);
    assert_eq!(rig.attributes(file), Err(Errno::STALE));
}

#[test]
#[ignore = "needs root and a loop device"]
fn a_removed_fifo_can_still_be_asked_about() {
    let (_volume, mut rig) = served();
    let fifo = rig.make_node("fifo", S_IFIFO | 0o600, 0).unwrap().nodeid;
    rig.call(FUSE_UNLINK, ROOT, &[&text("fifo")]).unwrap();
    assert_eq!(rig.attributes(fifo).map(|it| (it.mode, it.nlink)), Ok((S_IFIFO | 0o600, 0)));
}

#[test]
#[ignore = "needs root and a loop device"]
fn a_node_does_not_pass_to_the_next_file_with_its_inode() {
    let seed = tempfile::tempdir().unwrap();
    fs::write(seed.path().join("0"), "imported").unwrap();
    let volume = Volume::with_files("folder", Some(seed.path()));
    let mut rig = FolderRig::new(&volume, false);
    // It takes the inode that lost+found had.
    fs::write(volume.path("filler"), "").unwrap();
    for _ in ["imported", "created"] {
        let old = rig.look_up(ROOT, "0").unwrap();
        assert_eq!(rig.attributes(old.nodeid), Ok(old.attr));
        fs::remove_file(volume.path("0")).unwrap();
        fs::write(volume.path("0"), "new").unwrap();
        assert_eq!(rig.look_up(ROOT, "0").unwrap().attr.ino, old.attr.ino);
        assert_eq!(rig.open(old.nodeid, OFlags::RDONLY), Err(Errno::STALE));
    }
}

#[test]
#[ignore = "needs root and a loop device"]
fn open_files_are_limited_and_a_new_mount_closes_them() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let (volume, mut rig) = served();
    for number in 0..MAX_OPEN_FILES {
        rig.create(ROOT, &number.to_string(), 0o600).unwrap();
    }
    assert_eq!(rig.create(ROOT, "more", 0o600), Err(Errno::NFILE));
    assert!(!volume.path("more").exists());
    let first = rig.node("0");
    assert_eq!(rig.open(first, OFlags::RDONLY), Ok(()));
    rig.mount();
    assert_eq!(descriptors_on(&volume), 1);
    rig.create(ROOT, "more", 0o600).unwrap();
}

#[test]
#[ignore = "needs root and a loop device"]
fn no_name_or_link_leads_out_of_the_folder() {
    let (volume, mut rig) = served();
    let outside = tempfile::tempdir().unwrap();
    let secret = outside.path().join("secret");
    fs::write(&secret, "secret").unwrap();
    symlink(outside.path(), volume.path("to-folder")).unwrap();
    symlink(&secret, volume.path("to-file")).unwrap();
    let (to_folder, to_file, before) =
        (rig.node("to-folder"), rig.node("to-file"), secret.metadata().unwrap());

    assert_eq!((rig.node(".."), rig.node(".")), (ROOT, ROOT));
    for name in ["to-folder/secret", secret.to_str().unwrap(), "../x", ""] {
        assert_eq!(rig.look_up(ROOT, name), Err(Errno::INVAL));
        assert_eq!(rig.create(ROOT, name, 0o600), Err(Errno::INVAL));
    }
    assert_eq!(rig.call(FUSE_RMDIR, ROOT, &[&text("..")]), Err(Errno::INVAL));
    assert_eq!(rig.look_up(to_folder, "secret"), Err(Errno::NOTDIR));
    assert_eq!(rig.create(to_folder, "new", 0o600), Err(Errno::NOTDIR));
    assert_eq!(rig.call(FUSE_READDIR, to_folder, &[&[0; 40]]), Err(Errno::NOTDIR));
    assert_eq!(rig.create(ROOT, "to-file", 0o600), Err(Errno::STALE));
    assert_eq!(rig.open(to_file, OFlags::RDWR | OFlags::TRUNC), Err(Errno::INVAL));
    for valid in [FATTR_MODE, FATTR_UID, FATTR_SIZE, FATTR_MTIME] {
        _ = rig.change(to_file, fuse_setattr_in { valid, uid: 9, ..Default::default() });
    }
    rig.set_xattr(to_file, "trusted.mark", b"1").unwrap();
    rig.call(FUSE_LINK, ROOT, &[to_file.as_bytes(), &text("again")]).unwrap();
    assert!(volume.path("again").is_symlink());
    let changed = |file: &fs::Metadata| (file.ctime(), file.ctime_nsec(), file.mode(), file.len());
    assert_eq!(changed(&secret.metadata().unwrap()), changed(&before));
    assert_eq!(rig.call(FUSE_READLINK, to_file, &[]).unwrap(), secret.to_str().unwrap().as_bytes());
}

#[test]
#[ignore = "needs root and a loop device"]
fn special_files_are_made_but_never_opened() {
    let (volume, mut rig) = served();
    let device = makedev(300, 70_000);
    for (name, kind, rdev) in [("p", S_IFIFO, 0), ("s", S_IFSOCK, 0), ("c", S_IFCHR, device)] {
        let made = rig.make_node(name, kind | 0o640, rdev.try_into().unwrap()).unwrap();
        assert_eq!((made.attr.mode, made.attr.rdev.into()), (kind | 0o640, rdev));
        assert_eq!(volume.path(name).metadata().unwrap().rdev(), rdev);
        rig.call(FUSE_OPENDIR, made.nodeid, &[&[0; 8]]).unwrap();
        assert_eq!(rig.open(made.nodeid, OFlags::RDONLY), Err(Errno::INVAL));
        assert_eq!(rig.read(made.nodeid, 0, 1), Err(Errno::BADF));
        assert_eq!(rig.call(FUSE_FSYNCDIR, made.nodeid, &[&[0; 16]]), Err(Errno::NOTDIR));
    }
}

#[test]
#[ignore = "needs root and a loop device"]
fn renames_replace_exchange_and_leave_whiteouts() {
    let (_volume, mut rig) = served();
    let [a, b] = ["a", "b"].map(|name| rig.create(ROOT, name, 0o600).unwrap().nodeid);
    let rename = |rig: &mut FolderRig, flags: RenameFlags| {
        let how = fuse_rename2_in { newdir: ROOT, flags: flags.bits(), padding: 0 };
        rig.call(FUSE_RENAME2, ROOT, &[how.as_bytes(), b"a\0b\0"]).map(drop)
    };
    assert_eq!(rename(&mut rig, RenameFlags::NOREPLACE), Err(Errno::EXIST));
    rename(&mut rig, RenameFlags::EXCHANGE).unwrap();
    assert_eq!((rig.node("a"), rig.node("b")), (b, a));
    rename(&mut rig, RenameFlags::WHITEOUT).unwrap();
    assert_eq!((rig.look_up(ROOT, "a").unwrap().attr.mode, rig.node("b")), (S_IFCHR, b));
    assert_eq!(rig.write(a, AT_START, b"replaced, and still open"), Ok(24));
}

#[test]
#[ignore = "needs root and a loop device"]
fn a_file_without_a_name_can_be_given_one() {
    let (volume, mut rig) = served();
    let how = fuse_create_in { mode: S_IFREG | 0o666, umask: 0o27, ..Default::default() };
    let made: fuse_entry_out =
        parse(rig.call(FUSE_TMPFILE, ROOT, &[how.as_bytes(), b"/\0"]).unwrap());
    rig.write(made.nodeid, AT_START, b"kept").unwrap();
    rig.call(FUSE_LINK, ROOT, &[made.nodeid.as_bytes(), &text("named")]).unwrap();
    assert_eq!(fs::read(volume.path("named")).unwrap(), b"kept");
    assert_eq!(permissions(&mut rig, made.nodeid), 0o640);
}

#[test]
#[ignore = "needs root and a loop device"]
fn a_new_file_takes_its_owner_and_mode_from_its_creator_and_its_directory() {
    let (volume, mut rig) = served();
    fs::create_dir(volume.path("team")).unwrap();
    chown(volume.path("team"), None, Some(55)).unwrap();
    fs::set_permissions(volume.path("team"), PermissionsExt::from_mode(0o2700)).unwrap();
    let team = rig.node("team");
    rig.caller = (100_000, 34);
    let summary = |made: fuse_entry_out| (made.attr.uid, made.attr.gid, made.attr.mode & 0o7777);
    assert_eq!(rig.create(ROOT, "a", 0o666).map(summary), Ok((100_000, 34, 0o644)));
    assert_eq!(rig.create(team, "a", 0o666).map(summary), Ok((100_000, 55, 0o644)));
    let directory = rig.call(FUSE_MKDIR, team, &[[0o777u32, 0o77].as_bytes(), b"d\0"]);
    assert_eq!(directory.map(parse).map(summary), Ok((100_000, 55, 0o2700)));
    // A default ACL takes the place of the umask.
    rig.set_xattr(team, "system.posix_acl_default", &acl([7, 6, 4, 2])).unwrap();
    let inheritor = rig.create(team, "b", 0o777).unwrap();
    assert_eq!(summary(inheritor), (100_000, 55, 0o772));
    assert_eq!(rig.xattr(inheritor.nodeid, "system.posix_acl_access", 99), Ok(acl([7, 6, 4, 2])));
    rig.caller = (u32::MAX, 0);
    assert_eq!(rig.create(ROOT, "c", 0o666), Err(Errno::OVERFLOW));
}

#[test]
#[ignore = "needs root and a loop device"]
fn an_unprivileged_change_clears_a_files_privileges() {
    let (_volume, mut rig) = served();
    let capability = [0x0200_0001u32, 1 << 13, 0, 0, 0];
    let write = fuse_write_in { write_flags: FUSE_WRITE_KILL_SUIDGID, ..AT_START };
    let open = fuse_open_in { flags: OFlags::TRUNC.bits(), open_flags: FUSE_OPEN_KILL_SUIDGID };
    let size = fuse_setattr_in { valid: FATTR_SIZE | FATTR_KILL_SUIDGID, ..Default::default() };
    let owner = fuse_setattr_in { valid: FATTR_UID, uid: 3, ..Default::default() };
    let room = fuse_fallocate_in { length: 1, ..Default::default() };
    let write = [fuse_write_in { size: 1, ..write }.as_bytes(), b"x"].concat();
    let changes = [
        (FUSE_WRITE, &write[..]),
        (FUSE_OPEN, open.as_bytes()),
        (FUSE_SETATTR, size.as_bytes()),
        (FUSE_SETATTR, owner.as_bytes()),
        (FUSE_FALLOCATE, room.as_bytes()),
    ];
    rig.caller = (5, 5);
    for (number, (opcode, arguments)) in changes.into_iter().enumerate() {
        let file = rig.create(ROOT, &number.to_string(), 0o6755).unwrap().nodeid;
        rig.write(file, AT_START, b"from a caller with CAP_FSETID").unwrap();
        rig.set_xattr(file, "security.capability", capability.as_bytes()).unwrap();
        assert_eq!(permissions(&mut rig, file), 0o6755);
        rig.call(opcode, file, &[arguments]).unwrap();
        assert_eq!(permissions(&mut rig, file), 0o755, "{opcode:?}");
        assert_eq!(rig.xattr(file, "security.capability", 99), Err(Errno::NODATA), "{opcode:?}");
    }
    let (file, acl) = (rig.create(ROOT, "acl", 0o2755).unwrap().nodeid, acl([7, 7, 5, 5]));
    let how = [acl.len().try_into().unwrap(), 0, FUSE_SETXATTR_ACL_KILL_SGID, 0];
    rig.call(FUSE_SETXATTR, file, &[how.as_bytes(), b"system.posix_acl_access\0", &acl]).unwrap();
    assert_eq!(permissions(&mut rig, file), 0o775);
}

#[test]
#[ignore = "needs root and a loop device"]
fn extended_attributes_are_kept_measured_and_hidden() {
    let (_volume, mut rig) = served();
    let file = rig.create(ROOT, "file", 0o600).unwrap().nodeid;
    for name in ["user.a", "trusted.b", "security.c"] {
        rig.set_xattr(file, name, b"value").unwrap();
        assert_eq!(rig.xattr(file, name, 5).unwrap(), b"value");
        assert_eq!(rig.xattr(file, name, 0).map(parse), Ok(5u32));
        assert_eq!(rig.xattr(file, name, 4), Err(Errno::RANGE));
    }
    rig.call(FUSE_REMOVEXATTR, file, &[&text("security.c")]).unwrap();
    let names =
        |rig: &mut FolderRig, size: u32| rig.call(FUSE_LISTXATTR, file, &[[size, 0].as_bytes()]);
    assert_eq!(names(&mut rig, 0).map(parse), Ok(17u32));
    assert_eq!(names(&mut rig, 16), Err(Errno::RANGE));
    rig.caller = (5, 5);
    assert_eq!(names(&mut rig, 99).unwrap(), b"user.a\0");
}

#[test]
#[ignore = "needs root and a loop device"]
fn times_keep_their_nanoseconds_before_1970_and_after_2038() {
    let (_volume, mut rig) = served();
    let file = rig.create(ROOT, "file", 0o600).unwrap().nodeid;
    let (atime, mtime) = ((-9i64).cast_unsigned(), 1 << 32);
    let new = fuse_setattr_in {
        atime,
        atimensec: 1,
        mtime,
        mtimensec: 999_999_999,
        ..Default::default()
    };
    rig.change(file, fuse_setattr_in { valid: FATTR_ATIME, ..new }).unwrap();
    let now = rig.change(file, fuse_setattr_in { valid: FATTR_MTIME, atime: 5, ..new }).unwrap();
    assert_eq!(
        (now.atime, now.atimensec, now.mtime, now.mtimensec),
        (atime, 1, mtime, 999_999_999)
    );
}

#[test]
#[ignore = "needs root and a loop device"]
fn a_folder_is_as_large_as_what_is_not_withheld() {
    let (volume, mut rig) = served();
    let usage =
        |rig: &mut FolderRig| parse::<fuse_kstatfs>(rig.call(FUSE_STATFS, ROOT, &[]).unwrap());
    let all = rustix::fs::statvfs(volume.path("")).unwrap().f_blocks;
    let device = minor(volume.path("").metadata().unwrap().dev());
    let setting = format!("/sys/fs/ext4/loop{device}/reserved_clusters");
    fs::write(setting, (all - 1000).to_string()).unwrap();
    let file = rig.create(ROOT, "file", 0o600).unwrap().nodeid;
    let (before, append) =
        (usage(&mut rig), fuse_write_in { flags: OFlags::APPEND.bits(), ..AT_START });
    let refusal = (0..1000).find_map(|_| rig.write(file, append, &[1; 8192]).err());
    let after = usage(&mut rig);
    assert_eq!((before.blocks, after.blocks, before.bfree), (1000, 1000, before.bavail));
    assert_eq!((refusal, after.bfree), (Some(Errno::NOSPC), 0));
}

#[test]
#[ignore = "needs root and a loop device"]
fn a_read_only_folder_refuses_every_change() {
    let volume = Volume::new("folder");
    fs::write(volume.path("file"), "kept").unwrap();
    let mut rig = FolderRig::new(&volume, true);
    let file = rig.node("file");
    rig.open(file, OFlags::RDONLY).unwrap();
    for flags in [OFlags::WRONLY, OFlags::RDWR, OFlags::TRUNC] {
        assert_eq!(rig.open(file, flags), Err(Errno::ROFS));
    }
    assert_eq!(rig.create(ROOT, "new", 0o600), Err(Errno::ROFS));
    assert_eq!(rig.call(FUSE_UNLINK, ROOT, &[&text("file")]), Err(Errno::ROFS));
    assert_eq!(rig.set_xattr(file, "user.a", b""), Err(Errno::ROFS));
    assert_eq!(rig.write(file, AT_START, b"x"), Err(Errno::ROFS));
    assert_eq!(rig.read(file, 0, 9).unwrap(), b"kept");
}

#[test]
#[ignore = "needs root and a loop device"]
fn lengths_that_a_request_does_not_have_are_refused() {
    let (_volume, mut rig) = served();
    let file = rig.create(ROOT, "file", 0o600).unwrap().nodeid;
    let write = fuse_write_in { size: 2, ..AT_START };
    assert_eq!(rig.call(FUSE_WRITE, file, &[write.as_bytes(), b"x"]), Err(Errno::INVAL));
    assert_eq!(rig.read(file, 0, u32::MAX), Err(Errno::INVAL));
    assert_eq!(rig.read(file, u64::MAX, 1), Err(Errno::INVAL));
    assert_eq!(rig.call(FUSE_SETATTR, file, &[&[0; 8]]), Err(Errno::INVAL));
    assert_eq!(rig.call(FUSE_LOOKUP, ROOT, &[b"unended"]), Err(Errno::INVAL));
    assert_eq!(rig.look_up(ROOT, &"n".repeat(256)), Err(Errno::NAMETOOLONG));
    assert_eq!(rig.set_xattr(file, "user.a", &[0; 70_000]), Err(Errno::TOOBIG));
    // The journal's inode, one that is unused, and one beyond the last.
    for node in [8, 30_000, u64::MAX] {
        assert_eq!(rig.attributes(node), Err(Errno::STALE));
    }
}
