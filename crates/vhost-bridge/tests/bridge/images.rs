//! What becomes of an image that already exists.

use std::fs;
use std::path::Path;
use std::process::Command;

use service_manifest::ImageFormat::{self, Qcow2, Raw};
use virtio_mmio_front::register as reg;

use crate::support::{MIB, Rig, disk, scratch};

/// The size that the guest sees, unless the device fails.
fn serve(image: &Path, format: ImageFormat, size: u64) -> Option<u64> {
    let mut rig = Rig::serving(disk(image, format, size));
    rig.reset();
    rig.fault.is_none().then(|| u64::from(rig.page.get(reg::CONFIG)) * 512)
}

fn create_qcow2(image: &Path, options: &[&str]) {
    let mut command = Command::new("qemu-img");
    command.args(["create", "-q", "-f", "qcow2"]).args(options).arg(image).arg("2M");
    assert!(command.status().unwrap().success());
}

#[test]
fn a_larger_image_is_never_shrunk() {
    let directory = scratch();
    let [raw, qcow2] = ["raw", "qcow2"].map(|name| directory.path().join(name));
    fs::write(&raw, vec![7; 2 << 20]).unwrap();
    create_qcow2(&qcow2, &[]);
    assert_eq!([serve(&raw, Raw, MIB), serve(&qcow2, Qcow2, MIB)], [Some(2 * MIB); 2]);
    assert!(fs::read(raw).unwrap() == vec![7; 2 << 20]);
}

#[test]
fn a_smaller_image_is_grown_and_keeps_its_data() {
    let directory = scratch();
    let [raw, qcow2] = ["raw", "qcow2"].map(|name| directory.path().join(name));
    fs::write(&raw, "kept").unwrap();
    create_qcow2(&qcow2, &[]);
    assert_eq!([serve(&raw, Raw, 4 * MIB), serve(&qcow2, Qcow2, 4 * MIB)], [Some(4 * MIB); 2]);
    assert!(fs::read(raw).unwrap().starts_with(b"kept"));
}

#[test]
fn a_raw_image_that_looks_like_qcow2_stays_raw() {
    let directory = scratch();
    let image = directory.path().join("disk");
    create_qcow2(&image, &[]);
    assert_eq!(serve(&image, Raw, MIB), Some(MIB));
}

#[test]
fn an_image_in_the_wrong_format_is_refused_untouched() {
    let directory = scratch();
    let image = directory.path().join("disk");
    fs::write(&image, [7; 512]).unwrap();
    assert_eq!(serve(&image, Qcow2, MIB), None);
    assert_eq!(fs::read(image).unwrap(), [7; 512]);
}

#[test]
fn an_image_that_names_another_file_is_refused() {
    let directory = scratch();
    let [other, backed, split] = ["other", "backed", "split"].map(|it| directory.path().join(it));
    create_qcow2(&split, &["-o", &format!("data_file={}", other.display())]);
    create_qcow2(&backed, &["-F", "raw", "-b", "other"]);
    assert_eq!([serve(&backed, Qcow2, MIB), serve(&split, Qcow2, MIB)], [None; 2]);
}
