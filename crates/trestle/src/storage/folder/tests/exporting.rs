use tar::EntryType;

use super::*;
use crate::storage::folder::item::each_in_tree;
use crate::storage::folder::to_folder::FolderWriter;

/// Exports to `copy`, and returns what the user is told.
pub fn remark(place: &Place) -> Option<String> {
    let (files, mut writer) = (place.files(), FolderWriter::new(&place.path("copy")));
    each_in_tree(&files, &place.inode("/"), &mut |item| writer.add(&item)).unwrap();
    writer.finish(|| Ok(())).unwrap()
}

fn debugfs(place: &Place, requests: &str) {
    fs::write(place.path("script"), requests).unwrap();
    place.shell("debugfs -w -f script image; rm script");
}

#[test]
fn a_folder_comes_back_the_same() {
    as_ordinary_user(|| {
        let place = Place::with_sample();
        make_node(&place.path("source/socket"), FileType::Socket, 0);
        set_mode(&place.path("source"), 0o555);
        place.pack();
        assert_eq!(remark(&place), None);
        set_attribute(place.0.path(), b"system.posix_acl_default", &acl());
        place.export("exported/").unwrap();
        place.assert_same_as_source("exported");
        assert_eq!(place.names(), "copy exported image source");
        place.shell("chmod -R u+w .");
    });
}

#[test]
fn gnu_tar_restores_the_same_from_a_tar() {
    let place = Place::with_sample();
    set_mode(&place.path("source/plain"), 0o4755);
    place.pack();
    place.export("all.tar").unwrap();
    place.untar("all.tar", "copy");
    place.assert_same_as_source("copy");
}

#[test]
fn a_plain_folder_is_exported_without_its_neighbours() {
    let place = Place::with_sample();
    place.shell("mkdir outer; mv source outer/inner; mv outer source; touch source/neighbour");
    place.pack();
    export_tree(&place.files(), &place.inode("inner"), &place.path("copy"), &mut step()).unwrap();
    assert_eq!(describe(&place.path("copy")), describe(&place.path("source/inner")));
}

#[test]
fn what_gives_power_is_left_out_of_a_folder_and_that_is_said() {
    let place = Place::new();
    fs::write(place.path("source/program"), "").unwrap();
    set_mode(&place.path("source/program"), 0o6755);
    place.pack();
    debugfs(&place, "mknod memory c 1 1\nea_set program security.anything yes");
    let remark = remark(&place).unwrap();
    for part in ["device nodes", "setuid", "extended attributes", ".tar"] {
        assert!(remark.contains(part), "{remark}");
    }
    assert_eq!(place.shell("cd copy; stat -c '%n %a' *"), "program 755\n");
    assert_eq!(rustix::fs::llistxattr(place.path("copy/program"), &mut [0; 99]), Ok(0));
}

#[test]
fn an_ordinary_user_is_told_that_owners_are_lost() {
    as_ordinary_user(|| {
        let place = Place::new();
        place.pack();
        debugfs(&place, "set_inode_field / uid 0");
        assert!(remark(&place).unwrap().contains("owners"));
    });
}

#[test]
fn nothing_is_replaced() {
    let place = Place::new();
    place.pack();
    place.shell("mkdir folder; ln -s nowhere link.tar");
    assert_fails(place.export("folder"), "exists already");
    assert_fails(place.export("link.tar"), "exists already");
    assert_eq!(place.names(), "folder image link.tar source");
}

#[test]
fn a_folder_inside_itself_is_an_error_that_leaves_nothing() {
    let place = Place::with_sample();
    place.pack();
    debugfs(&place, "link / loop");
    assert_fails(place.export("copy"), "./loop: this folder is in two places");
    assert_fails(place.export("copy.tar"), "two places");
    assert_eq!(place.names(), "image source");
}

#[test]
fn a_name_cannot_lead_out_of_the_target() {
    for (forged, wanted) in [(b"../../x", "names is damaged"), (b"a-link-", "a name twice")] {
        let place = Place::new();
        place.shell("ln -s ../.. source/a-link-; mkdir source/renamed; touch source/renamed/x");
        place.shell("mke2fs -q -t ext4 -I 256 -O ^metadata_csum -d source image 4M");
        let mut image = fs::read(place.path("image")).unwrap();
        let start = image.windows(7).position(|bytes| bytes == b"renamed").unwrap();
        image[start..start + 7].copy_from_slice(forged);
        fs::write(place.path("image"), image).unwrap();
        assert_fails(place.export("copy"), wanted);
        assert_eq!(place.names(), "image source");
    }
}

#[test]
fn a_journal_is_replayed_on_a_copy() {
    let place = Place::new();
    place.shell("printf old >source/file; printf new >block; truncate -s 4096 block");
    place.pack();
    let block = place.files().data_blocks(&place.inode("file")).unwrap()[0].start / 4096;
    debugfs(&place, &format!("journal_open\njournal_write -b {block} block\njournal_close"));
    place.export("copy").unwrap();
    assert_eq!(place.shell("ls copy; cat copy/file"), "file\nnew");
    assert!(place.files().needs_recovery());
}

#[test]
fn an_old_archive_is_unpacked() {
    let place = Place::new();
    let long = "n".repeat(200);
    place
        .shell(&format!("cd source; mkdir {long}; echo text >{long}/file; ln -s {long}/file link"));
    place.shell("cd source; find . -exec touch -h -d @0 {} +; chmod 755 .; tar -cf ../seed *");
    export_archive(&place.view("seed"), &place.path("copy"), &mut step()).unwrap();
    place.shell("chown --reference source copy");
    place.assert_same_as_source("copy");
}

#[test]
fn an_archive_cannot_lead_out_of_the_target() {
    for (path, kind, len, wanted) in [
        ("../x", EntryType::Regular, 0, "out of place"),
        ("/x", EntryType::Regular, 0, "out of place"),
        ("link/x", EntryType::Regular, 0, "out of place"),
        ("link", EntryType::Directory, 0, "out of place"),
        ("x", EntryType::Link, 0, "never wrote"),
        ("x", EntryType::Regular, 1 << 30, "cut short"),
        ("x", EntryType::GNULongName, 1 << 30, "too long"),
    ] {
        let place = Place::new();
        place.shell("ln -s ../.. source/link; tar -C source -cf - link | head -c 512 >seed");
        let mut header = tar::Header::new_gnu();
        // An absolute path that is inside this test's own folder.
        let path = path.strip_prefix('/').map_or(path.into(), |name| place.path(name));
        let path = path.as_os_str().as_bytes();
        header.as_old_mut().name[..path.len()].copy_from_slice(path);
        header.set_entry_type(kind);
        header.set_size(len);
        header.set_cksum();
        let seed = File::options().write(true).open(place.path("seed")).unwrap();
        seed.write_all_at(header.as_bytes(), 512).unwrap();
        assert_fails(export_archive(&place.view("seed"), &place.path("copy"), &mut step()), wanted);
        assert_eq!(place.names(), "seed source");
    }
}
