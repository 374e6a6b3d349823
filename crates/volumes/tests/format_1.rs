//! Who gets what Trestle 0.1 stored.

use std::path::Path;

use volumes::format_1::{self, Content, Entry};
use volumes::{Catalog, Declared, Error, Form, Kind, Notice};

fn declared(name: &str, kind: Kind, user: &str) -> Declared {
    Declared {
        name: name.parse().unwrap(),
        kind,
        size: None,
        sector_bytes: 512,
        renamed_from: None,
        is_writable: true,
        users: vec![user.into()],
        link: String::new(),
    }
}

/// As `ls -F` shows them, with `NAME -> TARGET` for a link.
fn catalog(listing: &[&str], system: &[Declared]) -> Catalog {
    let entries =
        listing.iter().map(|line| match (line.split_once(" -> "), line.strip_suffix('/')) {
            (Some((name, target)), _) => {
                Entry { name: name.into(), content: Content::Link(target.into()) }
            }
            (_, Some(name)) => Entry { name: name.into(), content: Content::Folder },
            _ => Entry { name: (*line).into(), content: Content::File },
        });
    let mut catalog = format_1::catalog(entries.collect(), system);
    catalog.follow(system);
    catalog
}

fn served<'a>(catalog: &'a Catalog, declared: &Declared) -> Option<(&'a str, Form)> {
    let volume = catalog.served(catalog.find(declared).unwrap()?);
    Some((volume.file.to_str().unwrap(), volume.form))
}

#[test]
fn each_entry_goes_to_the_path_that_ends_in_its_name() {
    let system = [
        declared("images/a.img", Kind::Disk, "g.0"),
        declared("b.QCOW2", Kind::Disk, "g.1"),
        declared("../f", Kind::Folder, "g.2"),
        declared("seeded", Kind::Folder, "g.3"),
        declared(".hidden.partial", Kind::Disk, "g.4"),
    ];
    let listing =
        ["a.img", "b.QCOW2", "f/", "seeded/", ".seeded.seed", ".g.0.partial", ".hidden.partial"];
    let catalog = catalog(&listing, &system);
    let expected = [
        ("disks/a.img", Form::RawDisk),
        ("disks/b.QCOW2", Form::Qcow2),
        ("disks/f", Form::PlainFolder),
        ("disks/.seeded.seed", Form::Archive),
        ("disks/.hidden.partial", Form::RawDisk),
    ];
    assert_eq!(system.each_ref().map(|it| served(&catalog, it).unwrap()), expected);
    assert_eq!(catalog.discarded, ["disks/.g.0.partial", "disks/seeded"].map(Path::new));
}

#[test]
fn an_entry_that_no_device_named_goes_to_no_later_path_that_ends_alike() {
    let mut catalog = catalog(&["data/"], &[]);
    let newcomer = [declared("bob/data", Kind::Folder, "bob.0")];
    let notices = catalog.follow(&newcomer);
    assert_eq!(served(&catalog, &newcomer[0]), None);
    let (new, unused) = (newcomer[0].name.clone(), vec!["data".parse().unwrap()]);
    assert_eq!(notices, [Notice::NewBesideUnused { new, unused }]);
}

#[test]
fn a_folder_that_was_two_waits_for_the_system_file_to_choose() {
    let mut system = ["alice/data", "bob/data"].map(|name| declared(name, Kind::Folder, "g.0"));
    let mut catalog = catalog(&["data/"], &system);
    assert!(system.iter().all(|it| matches!(catalog.find(it), Err(Error::Contested(..)))));
    system[1].renamed_from = Some("data".parse().unwrap());
    catalog.follow(&system);
    let expected = [None, Some(("disks/data", Form::PlainFolder))];
    assert_eq!(system.each_ref().map(|it| served(&catalog, it)), expected);
}

#[test]
fn an_attachment_is_kept_unless_its_device_had_stopped_seeing_it() {
    let system = [declared("a.b.img", Kind::Disk, "g.0"), declared("c.img", Kind::Disk, "g.1")];
    let listing = [
        "a.b.img",
        "c.img",
        ".a.b.img.g.0.attached -> /data/images/new.qcow2",
        ".c.img.old.1.attached -> /data/images/stale.img",
    ];
    let catalog = catalog(&listing, &system);
    let expected = [("images/new.qcow2", Form::Qcow2), ("disks/c.img", Form::RawDisk)];
    assert_eq!(system.each_ref().map(|it| served(&catalog, it).unwrap()), expected);
}

#[test]
fn a_later_format_is_refused_by_number() {
    assert!(matches!(Catalog::parse(br#"{ "format": 3, "other": 1 }"#), Err(Error::TooNew(3))));
}
