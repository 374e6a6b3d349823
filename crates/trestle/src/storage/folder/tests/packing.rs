use super::*;
use crate::storage::ext4::Time;

#[test]
fn an_empty_folder_stays_empty_and_takes_little_room() {
    let place = Place::new();
    place.try_pack(volumes::folder::image_len(20 << 30)).unwrap();
    place.check("image");
    assert!(place.files().entries(&place.inode("/")).unwrap().is_empty());
    assert!(place.path("image").metadata().unwrap().blocks() * 512 < 4 << 20);
}

#[test]
fn the_same_folder_gives_the_same_bytes_by_any_path() {
    let place = Place::with_sample();
    place.pack();
    place.shell("mv image first; cp -a source copy; mv source old; ln -s copy source");
    place.pack();
    assert_eq!(place.shell("cmp first image || true"), "");
}

#[test]
fn only_times_after_the_epoch_are_clamped() {
    let (place, epoch) = (Place::with_sample(), Time { seconds: 1000, nanoseconds: 0 });
    let (source, image) = (place.path("source"), place.path("image"));
    pack_as_of(
        Some(epoch),
        &source,
        &image,
        IMAGE_LEN,
        crate::storage::folder::Owners::Kept,
        &mut step(),
    )
    .unwrap();
    let modified = |path| place.inode(path).properties().unwrap().modified;
    assert_eq!([modified("/"), modified("late")], [epoch; 2]);
    assert_eq!(modified("old"), Time { seconds: -2, nanoseconds: 250_000_000 });
}

/// e2fsck checks each name's hash against the index.
#[test]
fn a_large_folder_has_an_index() {
    let place = Place::new();
    fs::write(place.path("source/first"), "").unwrap();
    for number in 0..12_000 {
        let name = format!("source/é{number:0width$}", width = 120 + number % 130);
        fs::hard_link(place.path("source/first"), place.path(&name)).unwrap();
    }
    place.pack();
    assert!(place.shell("debugfs -R 'htree /' image | head").contains("Indirect levels: 1"));
    assert_eq!(place.files().names(&place.inode("/")).unwrap().len(), 12_001);
}

#[test]
fn a_volume_holds_its_size_and_refuses_far_more() {
    let place = Place::new();
    place.shell("yes | head -c 190M >source/large");
    let size = volumes::folder::measure(&place.path("source")).unwrap() - 4096 * 2;
    assert_eq!(volumes::folder::image_len(size), IMAGE_LEN);
    place.pack();
    place.export("copy").unwrap();
    assert_eq!(place.shell("cmp source/large copy/large || true"), "");
    assert_fails(place.try_pack(IMAGE_LEN / 2), "source/large: the folder's volume is full");
}

#[test]
fn what_cannot_be_read_is_named() {
    as_ordinary_user(|| {
        let place = Place::new();
        fs::create_dir(place.path("source/folder")).unwrap();
        fs::write(place.path("source/folder/file"), "").unwrap();
        for name in ["source/folder/file", "source/folder"] {
            set_mode(&place.path(name), 0);
            assert_fails(place.try_pack(IMAGE_LEN), &format!("{name}: Permission denied"));
        }
        set_mode(&place.path("source/folder"), 0o700);
    });
}

#[test]
fn an_image_is_not_packed_into_itself() {
    let place = Place::new();
    let outcome = pack_as_of(
        None,
        place.0.path(),
        &place.path("image"),
        IMAGE_LEN,
        crate::storage::folder::Owners::Kept,
        &mut step(),
    );
    assert_fails(outcome, "inside the folder");
}
