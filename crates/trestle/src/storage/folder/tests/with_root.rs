use std::os::unix::fs::lchown;

use rustix::fs::makedev;

use super::*;

/// `image`, at `mounted`.
struct Mount<'a>(&'a Place);

impl<'a> Mount<'a> {
    fn new(place: &'a Place) -> Self {
        place.shell("mkdir mounted; mount -o loop,nodev,nosuid image mounted");
        Self(place)
    }
}

impl Drop for Mount<'_> {
    fn drop(&mut self) {
        _ = command("umount").arg(self.0.path("mounted")).status();
    }
}

/// With what only root can make, and a folder that has an index.
fn sample() -> Place {
    let place = Place::with_sample();
    make_node(&place.path("source/null"), FileType::CharacterDevice, makedev(1, 3));
    make_node(&place.path("source/wide"), FileType::BlockDevice, makedev(4000, 70_000));
    lchown(place.path("source"), Some(1000), Some(100)).unwrap();
    lchown(place.path("source/link-1"), Some(4_000_000_000), Some(70_000)).unwrap();
    set_attribute(&place.path("source/link-60"), b"trusted.note", b"of a link");
    fs::create_dir(place.path("source/many")).unwrap();
    for number in 0..3000 {
        let name = format!("source/many/ü{number:0width$}", width = number % 250);
        fs::hard_link(place.path("source/empty"), place.path(&name)).unwrap();
    }
    place.pack();
    place
}

#[test]
#[ignore = "needs root"]
fn a_tar_keeps_owners_and_devices_and_a_folder_keeps_owners() {
    let place = sample();
    place.export("all.tar").unwrap();
    place.untar("all.tar", "restored");
    place.assert_same_as_source("restored");
    assert!(exporting::remark(&place).unwrap().starts_with("not kept: device nodes;"));
    place.shell("rm source/null source/wide; touch -r restored source");
    place.assert_same_as_source("copy");
}

#[test]
#[ignore = "needs root and a loop device"]
fn linux_reads_what_was_packed_and_can_change_it() {
    let place = sample();
    let mount = Mount::new(&place);
    place.assert_same_as_source("mounted");
    place.shell("cd mounted; cp -a many more; cd many; seq 3000 | xargs touch; rm ü*7");
    drop(mount);
    place.check("image");
}

#[test]
#[ignore = "needs root and a loop device"]
fn what_linux_had_synced_is_exported_after_a_power_cut() {
    let place = Place::new();
    place.pack();
    place.shell("truncate -s 9G image; resize2fs image");
    let source = Place::with_sample();
    fs::rename(source.path("source"), place.path("source")).unwrap();
    let mount = Mount::new(&place);
    place.shell("exec 3>mounted/orphan; rm mounted/orphan; cp -a source/. mounted; sync -f mounted; cp image cut");
    drop(mount);
    place.shell("mv cut image");
    assert!(place.files().needs_recovery());
    place.export("copy").unwrap();
    place.assert_same_as_source("copy");
}
