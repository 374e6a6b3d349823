//! Disks and uploads. Folders need mounts, and so are left to the system tests.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use store::Store;
use tempfile::TempDir;
use volumes::{Declared, Kind};

const MIB: u64 = 1 << 20;

struct Board {
    disk: TempDir,
    run: TempDir,
}

impl Board {
    fn new() -> Self {
        // Not in /tmp, which may refuse direct I/O.
        let [disk, run] = [(); 2].map(|()| TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        Self { disk, run }
    }

    fn boot(&self, system: &[&Declared]) -> Store {
        let run = self.run.path().join("store");
        _ = fs::remove_dir_all(&run);
        let store = Store::new(self.disk.path(), &run);
        store.begin(&system.iter().map(|&it| it.clone()).collect::<Vec<_>>()).unwrap();
        store
    }

    /// A path on the disk, whose folder exists.
    fn path(&self, file: &str) -> PathBuf {
        let path = self.disk.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}

fn disk(name: &str, size: u64) -> Declared {
    Declared {
        name: name.parse().unwrap(),
        kind: Kind::Disk,
        size: Some(size),
        sector_bytes: 512,
        renamed_from: None,
        is_writable: true,
        users: vec!["guest.0".into()],
        link: name.into(),
    }
}

fn write(store: &Store, disk: &Declared, text: &str) {
    let mut file = File::options().write(true).open(store.prepare(disk).unwrap()).unwrap();
    io::copy(&mut text.as_bytes(), &mut file).unwrap();
}

/// Its text and its size.
fn read(store: &Store, disk: &Declared) -> (String, u64) {
    let bytes = fs::read(store.prepare(disk).unwrap()).unwrap();
    (String::from_utf8_lossy(&bytes).replace('\0', ""), bytes.len() as u64)
}

fn put(store: &Store, name: &str, bytes: &[u8]) -> PathBuf {
    store.receive(name, bytes).unwrap().keep().unwrap();
    store.path("images").join(name)
}

fn sector(text: &str) -> Vec<u8> {
    text.bytes().chain([0; 512]).take(512).collect()
}

fn qcow2(path: &Path, options: &[&str], writes: &[&str]) {
    let mut create = Command::new("qemu-img");
    create.args(["create", "-q", "-f", "qcow2"]).args(options).arg(path).arg("4M");
    let mut write = Command::new("qemu-io");
    write.args(["-c", "flush"]).args(writes.iter().flat_map(|it| ["-c", it])).arg(path);
    assert!([create, write].iter_mut().all(|tool| tool.output().unwrap().status.success()));
}

#[track_caller]
fn assert_refused<T>(outcome: anyhow::Result<T>, cause: &str) {
    let error = format!("{:#}", outcome.map(drop).unwrap_err());
    assert!(error.contains(cause), "{error}");
}

#[test]
fn a_disk_grows_with_its_data_and_its_room_and_is_never_shrunk() {
    let (board, [small, large]) = (Board::new(), [MIB, 4 * MIB].map(|size| disk("d", size)));
    write(&board.boot(&[&small]), &small, "kept");
    for declared in [&large, &small] {
        let store = board.boot(&[declared]);
        assert_eq!(read(&store, declared), ("kept".into(), 4 * MIB));
        assert!(board.path("disks/d").metadata().unwrap().blocks() * 512 >= 4 * MIB);
    }
}

#[test]
fn a_disk_that_does_not_fit_is_refused_and_leaves_nothing() {
    let (board, huge, small) = (Board::new(), disk("huge", 1 << 50), disk("small", MIB));
    let store = board.boot(&[&huge, &small]);
    assert_refused(store.prepare(&huge), "more of the board's disk");
    assert_eq!(fs::read_dir(store.path("volumes")).unwrap().count(), 0);
    assert_refused(store.grow(&small, 1 << 50), "more of the board's disk");
    assert_eq!(read(&store, &small).1, MIB);
}

#[test]
fn data_and_its_attachment_follow_a_rename_and_nothing_else() {
    let (board, old) = (Board::new(), disk("old", MIB));
    let store = board.boot(&[&old]);
    write(&store, &old, "own");
    store.attach(&old, Some(&put(&store, "up.img", &sector("upload")))).unwrap();

    let stranger = disk("stranger", MIB);
    let store = board.boot(&[&stranger]);
    assert_eq!(read(&store, &stranger).0, "");
    assert_refused(store.attach(&stranger, Some(&store.path("images/up.img"))), "the disk old");
    assert_refused(store.remove_upload("up.img"), "belongs to the disk old");

    let (renamed_from, users) = (Some(old.name.clone()), vec!["other.3".into()]);
    let new = Declared { renamed_from, users, ..disk("new", MIB) };
    let store = board.boot(&[&new]);
    assert_eq!(read(&store, &new), ("upload".into(), 512));
    store.attach(&new, None).unwrap();
    assert_eq!(read(&store, &new), ("own".into(), MIB));
    assert_refused(store.remove_volume(&new.name, std::slice::from_ref(&new)), "other.3");
    store.remove_volume(&stranger.name, &[new]).unwrap();
    store.remove_upload("up.img").unwrap();
    assert_eq!(store.catalog().unwrap().volumes.len(), 1);
    assert_eq!(fs::read_dir(store.path("volumes")).unwrap().count(), 1);
}

#[test]
fn an_upload_that_fails_or_is_not_kept_leaves_nothing() {
    let board = Board::new();
    let store = board.boot(&[]);
    let unreadable = File::open(board.disk.path()).unwrap();
    assert!(store.receive("a", io::repeat(1).take(3 * MIB).chain(unreadable)).is_err());
    drop(store.receive("a", &b"whole"[..]).unwrap());
    assert_eq!(fs::read_dir(store.path("images")).unwrap().count(), 0);
    let late = store.receive("a", &b"second"[..]).unwrap();
    let file = put(&store, "a", b"first");
    assert_refused(late.keep(), "exists already");
    assert_eq!(fs::read(file).unwrap(), b"first");
}

#[test]
fn an_attached_images_format_is_never_taken_from_what_a_guest_wrote() {
    let (board, declared) = (Board::new(), disk("d", MIB));
    let store = board.boot(&[&declared]);
    write(&store, &declared, "own");
    let disguised = put(&store, "cloud.img", &sector("KDMV"));
    assert_refused(store.attach(&declared, Some(&disguised)), "VMDK");
    assert_eq!(read(&store, &declared).0, "own");

    let image = put(&store, "plain.img", &sector(""));
    store.attach(&declared, Some(&image)).unwrap();
    write(&store, &declared, "KDMV");
    store.attach(&declared, None).unwrap();
    store.attach(&declared, Some(&image)).unwrap();
    assert_eq!(read(&store, &declared), ("KDMV".into(), 512));
}

#[test]
fn every_kind_of_qcow2_is_converted_whole() {
    let writes =
        ["write -P 97 512 1k", "write -c -P 98 1M 64k", "write -P 99 3M 4k", "write -z 3M 1k"];
    for options in ["compat=0.10", "compression_type=zstd", "extended_l2=on"] {
        let (board, declared) = (Board::new(), disk("d.qcow2", MIB));
        qcow2(&board.path("disks/d.qcow2"), &["-o", options], &writes);
        let store = board.boot(&[&declared]);
        let mut expected = vec![0; 4 << 20];
        expected[512..1536].fill(b'a');
        expected[1 << 20..][..64 << 10].fill(b'b');
        expected[3 << 20..][1024..4096].fill(b'c');
        assert!(fs::read(store.prepare(&declared).unwrap()).unwrap() == expected, "{options}");
        assert_eq!(fs::read_dir(store.path("volumes")).unwrap().count(), 1);
    }
}

#[test]
fn a_qcow2_that_names_another_file_is_refused() {
    let (board, declared) = (Board::new(), disk("d", MIB));
    let store = board.boot(&[&declared]);
    let secret = store.prepare(&declared).unwrap();
    let data_file = format!("data_file={}", board.path("data").display());
    for options in [&["-F", "raw", "-b", secret.to_str().unwrap()][..], &["-o", &data_file]] {
        let image = board.path("images/up.qcow2");
        qcow2(&image, options, &[]);
        assert_refused(store.attach(&declared, Some(&image)), "backing file or a data file");
    }
}

#[test]
fn a_disk_that_has_lost_its_catalog_keeps_its_volumes() {
    let (board, declared) = (Board::new(), disk("d", MIB));
    let store = board.boot(&[&declared]);
    let file = store.prepare(&declared).unwrap();
    fs::remove_file(store.path("catalog.json")).unwrap();
    assert_refused(store.begin(&[]), "has lost its catalog.json");
    assert_refused(store.prepare(&declared), "catalog");
    assert!(file.exists());
}
