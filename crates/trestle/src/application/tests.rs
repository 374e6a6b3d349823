use std::fs;
use std::io::Write;

use serde_json::json;
use service_manifest::{Process, Readiness, Service};
use sha2::{Digest, Sha256};
use system_plan::Spanned;
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use super::*;
use crate::host::process::{CommandOutcome, command};
use crate::storage::folder::{Body, each_in_tree};

/// Each line is `PATH/` for a folder, `PATH=TEXT`, `PATH->TARGET` or `PATH=>TARGET` for a hard link.
fn layer(lines: &[&str]) -> Vec<u8> {
    let mut archive = Builder::new(Vec::new());
    for line in lines {
        let kinds =
            [("->", EntryType::Symlink), ("=>", EntryType::Link), ("=", EntryType::Regular)];
        let split = |(mark, kind)| line.split_once(mark).map(|(path, rest)| (path, rest, kind));
        let (path, rest, kind) =
            kinds.into_iter().find_map(split).unwrap_or((line, "", EntryType::Directory));
        let (data, target) = if kind.is_file() { (rest, "") } else { ("", rest) };
        archive.append(&header(path, kind, target, data.len()), data.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn header(path: &str, kind: EntryType, target: &str, len: usize) -> Header {
    let mut header = Header::new_ustar();
    // The crate's own setters refuse a hostile path.
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_size(len as u64);
    header.set_mode(0o4750);
    header.set_uid(12);
    header.set_gid(34);
    header.set_mtime(5);
    header.set_cksum();
    header
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

/// An OCI archive with an image for each architecture.
fn oci(architectures: &[&str], config: &serde_json::Value, layers: &[Vec<u8>]) -> Vec<u8> {
    let mut archive = Builder::new(Vec::new());
    let mut add = |name: Option<&str>, bytes: &[u8]| {
        let blob = format!("blobs/{}", digest(bytes).replace(':', "/"));
        archive
            .append(&header(name.unwrap_or(&blob), EntryType::Regular, "", bytes.len()), bytes)
            .unwrap();
        json!({ "digest": digest(bytes) })
    };
    let rootfs = json!({ "diff_ids": Vec::from_iter(layers.iter().map(|it| digest(it))) });
    let layers = Vec::from_iter(layers.iter().map(|it| add(None, &gzip(it))));
    let manifests = Vec::from_iter(architectures.iter().enumerate().map(|(number, architecture)| {
        let image = json!({
            "os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs, "author": number,
        });
        let manifest = json!({ "config": add(None, image.to_string().as_bytes()), "layers": layers });
        add(None, manifest.to_string().as_bytes())
    }));
    add(Some("index.json"), json!({ "manifests": manifests }).to_string().as_bytes());
    archive.into_inner().unwrap()
}

fn container(layers: &[Vec<u8>]) -> Vec<u8> {
    oci(&["amd64", "arm64"], &json!({ "Cmd": ["app"] }), layers)
}

fn import(archive: &[u8], is_container: bool) -> Result<(FileSystem, TempDir), String> {
    let folder = tempfile::tempdir().unwrap();
    let [source, image] = ["source", "image"].map(|name| folder.path().join(name));
    fs::write(&source, archive).unwrap();
    let application = Application {
        source: Spanned::new(0..0, source),
        container: is_container.then(Service::default),
        disk: volumes::Name::of_root("app"),
    };
    let outcome = write_image(&application, &image, &mut Step::begin("importing"));
    outcome.map_err(|error| format!("{error:#}"))?;
    // On a copy, as it adds a `lost+found`. It says so with the status 1.
    command("cp")
        .arg("--sparse=always")
        .arg(&image)
        .arg(folder.path().join("copy"))
        .read()
        .unwrap();
    let checked = command("e2fsck").args(["-fp", "copy"]).current_dir(&folder).output().unwrap();
    let report = String::from_utf8(checked.stdout).unwrap();
    let is_expected =
        |line: &str| line.is_empty() || line.contains("lost+found") || line.contains(" files (");
    assert!(report.lines().all(is_expected), "{report}");
    Ok((FileSystem::open(View::of_file(File::open(image).unwrap(), 0).unwrap()).unwrap(), folder))
}

/// In the notation of [`layer`].
fn contents(archive: &[u8]) -> Vec<String> {
    let ((files, _folder), mut lines) = (import(archive, true).unwrap(), Vec::new());
    each_in_tree(&files, &files.root().unwrap(), &mut |item| {
        let rest = match item.body {
            Body::File(data) => format!("={}", String::from_utf8(data.read_all()?)?),
            Body::Link(target) => format!("->{}", target.display()),
            Body::HardLink(first) => format!("=>{}", first.display()),
            Body::Folder | Body::Special => "/".into(),
        };
        lines.push(format!("{}{rest}", item.path.display()));
        Ok(())
    })
    .unwrap();
    lines.retain(|line| !["/", ".trestle"].iter().any(|it| line.starts_with(it)));
    lines
}

fn refusal(archive: &[u8], is_container: bool) -> String {
    import(archive, is_container).err().unwrap()
}

#[test]
fn a_whiteout_hides_only_what_earlier_layers_have() {
    let lower = layer(&["a/old=1", "a/deep/old=1", "b/old=1", "c=1", "d/old=1", "kept=1"]);
    let upper = layer(&[
        "a/new=2",
        "a/deep/new=2",
        "a/.wh..wh..opq=",
        ".wh.b=",
        "c=2",
        ".wh.c=",
        ".wh.d=",
        "d/",
    ]);
    let expected = ["a/", "a/deep/", "a/deep/new=2", "a/new=2", "c=2", "d/", "kept=1"];
    assert_eq!(contents(&container(&[lower, upper])), expected);
}

#[test]
fn an_entry_replaces_anything_but_a_folder_keeps_its_files() {
    let lower = layer(&["dir/file=1", "link->dir", "one=1", "two=>one", "x/file=1"]);
    let upper = layer(&["dir/", "link/", "one=2", "three=>two", "x=2"]);
    let expected = ["dir/", "dir/file=1", "link/", "one=2", "three=1", "two=>three", "x=2"];
    assert_eq!(contents(&container(&[lower, upper])), expected);
}

#[test]
fn no_entry_reaches_outside_the_image() {
    let outside = tempfile::tempdir().unwrap();
    let away = format!("away->{}", outside.path().display());
    let found =
        contents(&container(&[layer(&[&away, "away/a=1", "up->../../..", "up/b=2", "/c=3"])]));
    let inside = format!("{}/a=1", outside.path().strip_prefix("/").unwrap().display());
    assert!(
        [&inside[..], "b=2", "c=3"].iter().all(|it| found.contains(&it.to_string())),
        "{found:?}"
    );
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
    for (lines, cause) in [
        (&["a/../../b=1"][..], "leads outside the image"),
        (&["a=>../etc/passwd"], "leads outside the image"),
        (&["a=>/etc/passwd"], "no file in the image"),
        (&["a->a", "a/b=1"], "is not a folder"),
    ] {
        let error = refusal(&container(&[layer(lines)]), true);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn owners_modes_times_and_binary_attributes_are_kept() {
    let mut archive = Builder::new(Vec::new());
    let capability = b"\x01\0\0\x02\n\n\0\0";
    let records: [(_, &[u8]); 4] = [
        ("SCHILY.xattr.security.capability", capability),
        ("SCHILY.xattr.trusted.overlay.redirect", b"/"),
        ("mtime", b"7.25"),
        ("uid", b"3000000"),
    ];
    archive.append_pax_extensions(records).unwrap();
    archive.append(&header("ping", EntryType::Regular, "", 0), &[][..]).unwrap();
    let (files, _folder) = import(&container(&[archive.into_inner().unwrap()]), true).unwrap();
    let file = files.find("ping".as_ref()).unwrap().unwrap();
    let found = file.properties().unwrap();
    assert_eq!((found.user, found.group, found.permissions), (3_000_000, 34, 0o4750));
    assert_eq!((found.modified.seconds, found.modified.nanoseconds), (7, 250_000_000));
    let attributes =
        Vec::from_iter(files.attributes(&file).unwrap().into_iter().map(|it| (it.name, it.value)));
    assert_eq!(attributes, [(b"security.capability".into(), capability.into())]);
}

#[test]
fn the_images_configuration_becomes_its_process() {
    let config = json!({
        "Entrypoint": ["run"], "Cmd": ["--fast"], "Env": ["A=b=c"], "User": "app", "WorkingDir": "",
        "Healthcheck": { "Test": ["CMD", "probe"] }, "StopSignal": "SIGQUIT", "Labels": null,
    });
    let (files, _folder) = import(&gzip(&oci(&["arm64"], &config, &[])), true).unwrap();
    let stored = files.content(&files.find(CONTAINER_PROCESS.as_ref()).unwrap().unwrap()).unwrap();
    let expected = Process {
        command: vec!["run".into(), "--fast".into()],
        user: Some("app".into()),
        environment: [("A".into(), "b=c".into())].into(),
        folder: None,
        ready: Some(Readiness::Command(vec!["probe".into()])),
        stop_signal: Some("SIGQUIT".into()),
    };
    assert_eq!(serde_json::from_slice::<Process>(&stored.read_all().unwrap()).unwrap(), expected);
}

#[test]
fn a_wrong_or_damaged_archive_is_refused_with_the_cause() {
    let (config, whole) = (json!({ "Cmd": ["app"] }), container(&[layer(&["a=1"])]));
    let changed = |from: &[u8], to: &[u8]| {
        let start = whole.windows(from.len()).rposition(|it| it == from).unwrap();
        [&whole[..start], to, &whole[start + to.len()..]].concat()
    };
    let [packed, other] = ["a=1", "a=2"].map(|line| gzip(&layer(&[line])));
    for (archive, cause) in [
        (oci(&["amd64"], &config, &[]), "it is for linux/amd64, and the board is arm64"),
        (oci(&["arm64", "arm64"], &config, &[]), "it has 2 images"),
        (oci(&["arm64"], &json!({}), &[]), "no entry point"),
        (whole[..600].into(), "cut short"),
        (changed(b"[\"app\"]", b"[\"bad\"]"), "a checksum is wrong"),
        (changed(&packed, &other), "layer 1: it is damaged"),
        (layer(&["sbin/init=#!"]), "goes in `root`"),
        (b"FROM scratch\n".repeat(99), "is no tar archive"),
    ] {
        let error = refusal(&archive, true);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_root_needs_a_whole_archive_and_an_init_for_the_board() {
    let root = |init: &str| layer(&["sbin->usr/sbin", "usr/sbin/init->/lib/../init", "lib/", init]);
    let elf = |machine: char| format!("init=\x7fELF{}{machine}\0", "\0".repeat(14));
    assert!(import(&gzip(&root("init=#!/bin/sh")), false).is_ok());
    for (archive, cause) in [
        (root(&elf('>')), "is for x86"),
        (root("other=1"), "it has no /sbin/init"),
        (root("init=#!/bin/sh")[..2560].into(), "cut short"),
        (container(&[]), "it is for `container`"),
        (vec![0; 4096], "is no tar archive"),
    ] {
        let error = refusal(&archive, false);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn gnu_tars_formats_give_the_same_root() {
    use std::os::unix::fs::FileExt;
    let (tree, long) = (tempfile::tempdir().unwrap(), "n".repeat(200));
    fs::create_dir(tree.path().join("sbin")).unwrap();
    fs::write(tree.path().join("sbin/init"), "#!/bin/sh").unwrap();
    let sparse = File::create(tree.path().join(&long)).unwrap();
    (0..30).for_each(|piece| sparse.write_all_at(b"data", (piece << 16) + 99).unwrap());
    sparse.set_len(3 << 20).unwrap();
    for options in
        [["--format=gnu", "--xz"], ["--format=pax", "--zstd"], ["--format=pax", "--bzip2"]]
    {
        let archive = tempfile::NamedTempFile::new().unwrap();
        let mut tar = command("tar");
        tar.current_dir(&tree)
            .args(options)
            .args(["--sparse", "-cf"])
            .arg(archive.path())
            .arg(".")
            .read()
            .unwrap();
        let (files, _folder) = import(&fs::read(archive).unwrap(), false).unwrap();
        let copy = files.content(&files.find(long.as_ref()).unwrap().unwrap()).unwrap();
        assert!(
            copy.read_all().unwrap() == fs::read(tree.path().join(&long)).unwrap(),
            "{options:?}"
        );
    }
}
