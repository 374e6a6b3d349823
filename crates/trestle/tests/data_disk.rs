use std::fs;
use std::path::Path;

use system_plan::{Board, Hypervisor, Layout, System};
use trestle::run::data_disk;

/// Awkward for every tool on the way.
const NAME: &str = "-a \"b\", <c> #'d'.img";

fn prepare(folder: &Path, size: &str, reimport: bool) {
    let text = format!(
        "[service.io]\nmemory='64M'\npassthrough=['storage']\n[vm.g]\nmemory='64M'\n\
         [[vm.g.device]]\ntype='block'\nimage='''{NAME}'''\nsize='{size}'"
    );
    let system = System::parse("s.toml", &text, Some(folder)).unwrap();
    let layout =
        Layout::new(system, Board::real("qemu-virt", None).unwrap(), Hypervisor::Sel4).unwrap();
    data_disk::prepare(&folder.join("disk"), &layout.disks().collect::<Vec<_>>(), reimport)
        .unwrap();
}

fn stored(folder: &Path) -> Vec<u8> {
    let target = tempfile::tempdir().unwrap();
    data_disk::export(&folder.join("disk"), NAME, &target.path().join("out")).unwrap();
    fs::read(target.path().join("out")).unwrap()
}

#[test]
fn an_image_is_imported_once_and_replaced_only_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let first = [vec![1; 4096], vec![0; 1 << 20]].concat();
    fs::write(folder.join(NAME), &first).unwrap();
    prepare(folder, "1M", false);
    fs::write(folder.join(NAME), [2; 512]).unwrap();
    prepare(folder, "1M", false);
    assert!(stored(folder) == first);
    fs::remove_file(folder.join("disk.json")).unwrap();
    prepare(folder, "1M", false);
    assert!(stored(folder) == first);
    prepare(folder, "1M", true);
    assert_eq!(stored(folder), [2; 512]);
}

#[test]
fn the_disk_grows_with_its_contents_kept_and_never_shrinks() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join(NAME), [3; 512]).unwrap();
    let sizes = ["1M", "100G", "1M"].map(|size| {
        prepare(folder, size, false);
        folder.join("disk").metadata().unwrap().len()
    });
    assert!(sizes[0] < 1 << 30 && sizes[1] > 100 << 30 && sizes[2] == sizes[1]);
    assert_eq!(stored(folder), [3; 512]);
}
