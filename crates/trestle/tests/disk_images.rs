//! Importing and exporting disk images, against files that the real tools make.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use tempfile::TempDir;
use trestle::status::Step;
use trestle::storage::image::{export, export_unchanged, to_raw};
use volumes::{Form, Format};

/// An odd number of sectors, which no format's blocks or cylinders divide.
const DISK_BYTES: usize = (9 << 20) + 512;
const AWKWARD: &str = "-a, b:'c\" d=é";
/// What follows `qemu-img convert -O`.
const FORMATS: [&str; 10] = [
    "qcow2",
    "qcow2 -c",
    "qcow2 -o compat=0.10",
    "vmdk",
    "vmdk -o subformat=streamOptimized",
    "vhdx",
    "vpc -o force_size",
    "vpc -o force_size,subformat=fixed",
    "vdi",
    "vdi -o static",
];

/// Has the file `disk`, and a folder `out` for results.
struct Bench(TempDir);

fn disk() -> Vec<u8> {
    let mut disk = vec![0; DISK_BYTES];
    for start in [4096, 5 << 20, DISK_BYTES - (128 << 10)] {
        let mut state = start;
        disk[start..][..128 << 10].fill_with(|| {
            state = state.wrapping_mul(1_103_515_245).wrapping_add(12345);
            state.to_le_bytes()[2]
        });
    }
    disk
}

impl Bench {
    fn new() -> Self {
        let bench = Self(tempfile::Builder::new().prefix(AWKWARD).tempdir().unwrap());
        fs::write(bench.path("disk"), disk()).unwrap();
        fs::create_dir(bench.path("out")).unwrap();
        bench
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    fn sh(&self, script: &str) {
        let output =
            Command::new("sh").args(["-ec", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    fn patch(&self, name: &str, offset: u64, bytes: &[u8]) {
        let file = File::options().write(true).open(self.path(name)).unwrap();
        file.write_all_at(bytes, offset).unwrap();
    }

    fn results(&self) -> usize {
        fs::read_dir(self.path("out")).unwrap().count()
    }

    fn import(&self, name: &str) -> Result<PathBuf> {
        to_raw(&self.path(name), &self.path("out/raw"), &mut Step::begin(name))
    }

    #[track_caller]
    fn assert_imports(&self, name: &str, expected: &[u8]) {
        let raw = self.import(name).unwrap();
        assert!(fs::read(&raw).unwrap() == expected, "{name} differs");
        assert!(allocated(&raw) < 1 << 20, "{name} is not sparse");
        fs::remove_file(raw).unwrap();
        assert_eq!(self.results(), 0);
    }

    #[track_caller]
    fn assert_refused(&self, name: &str, cause: &str) {
        let error = format!("{:#}", self.import(name).expect_err(name));
        assert!(error.contains(cause), "{name}: {error}");
        assert_eq!(self.results(), 0);
    }

    fn export(&self, stored: &str, form: Form, name: &str, target: &str) -> Result<()> {
        let write = |file: &File| Ok(file.write_all_at(&fs::read(self.path(stored))?, 0)?);
        export(write, form, name, &self.path(target), &mut Step::begin(target))
    }
}

fn allocated(file: &Path) -> u64 {
    file.metadata().unwrap().blocks() * 512
}

#[test]
fn a_raw_disk_is_used_where_it_is() {
    let bench = Bench::new();
    bench
        .sh("cp disk disk-flat.vmdk; qemu-img convert -O qcow2 disk inner.raw; tar -cf a.tar disk");
    for name in ["disk", "disk-flat.vmdk", "inner.raw", "a.tar"] {
        assert_eq!(bench.import(name).unwrap(), bench.path(name));
    }
}

#[test]
fn every_format_is_known_by_its_contents() {
    let (bench, name) = (Bench::new(), format!("{AWKWARD}.img"));
    for format in FORMATS {
        bench.sh(&format!("qemu-img convert -f raw -O {format} disk image; zstd -qf image"));
        fs::rename(bench.path("image"), bench.path(&name)).unwrap();
        bench.assert_imports(&name, &disk());
        bench.assert_imports("image.zst", &disk());
    }
}

#[test]
fn every_stream_of_a_compressed_file_is_unpacked() {
    let bench = Bench::new();
    for tool in ["xz -0", "gzip -1", "zstd"] {
        bench.sh(&format!("(head -c 5000 disk | {tool}; tail -c +5001 disk | {tool}) >packed"));
        bench.assert_imports("packed", &disk());
    }
    bench.sh(r"(printf '\132\052\115\030\002\0\0\0ab'; zstd --long=30 <disk) >skippable");
    bench.assert_imports("skippable", &disk());
}

#[test]
fn raw_under_a_compression_suffix_is_taken_at_its_word() {
    let bench = Bench::new();
    for start in [&b"QFI\xfb"[..], b"\x1f\x8b\x08"] {
        bench.patch("disk", 0, start);
        bench.sh("xz -0 <disk >a.raw.xz");
        bench.assert_imports("a.raw.xz", &fs::read(bench.path("disk")).unwrap());
    }
}

#[test]
fn a_vhd_keeps_the_sectors_past_its_last_cylinder() {
    let bench = Bench::new();
    bench.sh("qemu-img convert -O vpc -o force_size disk a.vhd");
    // VirtualBox's name, and a geometry that is too small.
    let mut footer = fs::read(bench.path("a.vhd")).unwrap()[..512].to_vec();
    footer[28..32].copy_from_slice(b"vbox");
    footer[56..60].copy_from_slice(&[0, 200, 4, 17]);
    footer[64..68].fill(0);
    let checksum = !footer.iter().map(|&byte| u32::from(byte)).sum::<u32>();
    footer[64..68].copy_from_slice(&checksum.to_be_bytes());
    bench.patch("a.vhd", 0, &footer);
    bench.assert_imports("a.vhd", &disk());
}

#[test]
fn a_huge_empty_disk_takes_the_room_of_its_data() {
    let bench = Bench::new();
    bench.sh("qemu-img create -f qcow2 huge 1T; qemu-io -c 'write -P 7 1000G 1M' huge");
    let raw = bench.import("huge").unwrap();
    let mut byte = [0];
    File::open(&raw).unwrap().read_exact_at(&mut byte, 1000 << 30).unwrap();
    assert_eq!((raw.metadata().unwrap().len(), byte), (1 << 40, [7]));
    assert!(allocated(&raw) < 2 << 20);
}

#[test]
fn an_image_that_names_other_files_is_refused_before_they_are_opened() {
    let bench = Bench::new();
    bench.sh("qemu-img create -f qcow2 -b disk -F raw backed
        qemu-img create -f qcow2 -o data_file=data with-data 1M
        qemu-img create -f vmdk parent 1M
        qemu-img create -f vmdk -b parent -F vmdk child
        qemu-img create -f vmdk -o subformat=monolithicFlat flat 1M
        qemu-img create -f vmdk -o subformat=twoGbMaxExtentSparse split.vmdk 1M
        cp parent no-capacity; gzip -k backed; rm disk data parent flat-flat*");
    bench.patch("no-capacity", 12, &[0; 8]);
    // Had qemu-img been asked, it would have said that those files are missing.
    for name in [
        "backed",
        "backed.gz",
        "with-data",
        "child",
        "flat",
        "split.vmdk",
        "split-s001.vmdk",
        "no-capacity",
    ] {
        bench.assert_refused(name, "flatten it with `qemu-img convert -f ");
    }
}

#[test]
fn a_differencing_image_is_refused() {
    let bench = Bench::new();
    bench.sh("for format in vpc vdi vhdx; do qemu-img create -f $format $format 8M; done");
    bench.patch("vpc", 63, &[4]);
    bench.patch("vdi", 76, &[4]);
    // A sixth entry, a parent locator, in the metadata table that qemu-img puts at 3 MiB.
    bench.patch("vhdx", (3 << 20) + 10, &[6]);
    let locator = 0x0cab_3448_d8d3_f7ab_454d_b30b_a8d3_5f2d_u128.to_le_bytes();
    bench.patch("vhdx", (3 << 20) + 6 * 32, &locator);
    ["vpc", "vdi", "vhdx"].iter().for_each(|name| bench.assert_refused(name, "flatten it"));
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    let bench = Bench::new();
    for (index, format) in FORMATS.iter().enumerate() {
        let name = format!("{index}.{}", if format.contains("vpc") { "vhd" } else { "img" });
        bench.sh(&format!("qemu-img convert -f raw -O {format} disk whole"));
        let whole = fs::read(bench.path("whole")).unwrap();
        let last_data =
            whole.chunks(512).rposition(|it| it.iter().filter(|&&byte| byte != 0).count() > 400);
        for len in [512, whole.len() / 1024 * 512, last_data.unwrap() * 512] {
            fs::write(bench.path(&name), &whole[..len]).unwrap();
            assert!(bench.import(&name).is_err(), "{format}, cut to {len}");
            assert_eq!(bench.results(), 0);
        }
    }
    for tool in ["xz -0", "gzip -1", "zstd"] {
        bench.sh(&format!("{tool} <disk >packed; cp packed corrupt; truncate -s -3 packed"));
        bench.patch("corrupt", 70_000, b"damage");
        bench.assert_refused("packed", "damaged or cut short");
        bench.assert_refused("corrupt", "damaged or cut short");
    }
}

#[test]
fn what_is_no_usable_disk_is_explained() {
    let bench = Bench::new();
    bench.sh("tar -czf a.tgz disk; gzip -1 <disk | zstd >twice; gzip </dev/null >empty.gz
        echo text | xz >text.xz; echo text >text; cp disk disk.qcow2; printf 'PK\\3\\4' >zip
        qemu-img create -f qcow2 empty 0; qemu-img create -f qcow2 huge 9T; truncate -s 9T huge.raw
        qemu-img create -f qcow2 --object secret,id=s,data=x \
            -o encrypt.format=aes,encrypt.key-secret=s secret 1M");
    for (name, cause) in [
        ("a.tgz", "tar archive"),
        ("twice", "compressed twice"),
        ("empty.gz", "is empty"),
        ("empty", "is empty"),
        ("text.xz", "5 bytes, which is not a whole number"),
        ("text", "5 bytes, which is not a whole number"),
        ("disk.qcow2", "not a whole qcow2 file"),
        ("zip", "zip file; unpack it"),
        ("huge", "larger than 8 TiB"),
        ("huge.raw", "larger than 8 TiB"),
        ("secret", "it is encrypted"),
    ] {
        bench.assert_refused(name, cause);
    }
}

#[test]
fn each_ending_chooses_a_format_that_comes_back_exactly() {
    let bench = Bench::new();
    bench.sh("qemu-img convert -O qcow2 disk old");
    for (stored, form) in [("disk", Form::RawDisk), ("old", Form::Qcow2)] {
        for (name, ending, format) in [
            ("a.qcow2", ".raw", Format::Raw),
            ("a.qcow2", ".img", Format::Raw),
            ("a.qcow2", ".backup", Format::Qcow2),
            ("a.img", "", Format::Raw),
            ("a.img", ".qcow2", Format::Qcow2),
            ("a.img", ".VMDK", Format::Vmdk),
            ("a.img", ".vhdx", Format::Vhdx),
            ("a.img", ".vhd", Format::Vhd),
            ("a.img", ".vdi", Format::Vdi),
        ] {
            let target = format!("{AWKWARD}{stored}{ending}");
            bench.export(stored, form, name, &target).unwrap();
            assert_eq!(Format::of_file(&bench.path(&target)).unwrap(), format);
            assert!(fs::read(bench.import(&target).unwrap()).unwrap() == disk(), "{target}");
        }
    }
}

#[test]
fn what_a_guest_writes_never_chooses_the_format() {
    let bench = Bench::new();
    bench.sh("qemu-img create -f qcow2 -b disk -F raw qcow2; gzip -1 <disk >gzip
        truncate -s 1M qcow2 gzip; qemu-img convert -O vpc -o force_size,subformat=fixed disk vhd");
    for stored in ["qcow2", "gzip", "vhd"] {
        let error = bench.export(stored, Form::RawDisk, "a", "out/a.img").unwrap_err();
        assert!(error.to_string().contains("ends in .raw"), "{error}");
        assert_eq!(bench.results(), 0);
        for target in ["raw", "qcow2", "vhd"].map(|ending| format!("{stored}.{ending}")) {
            bench.export(stored, Form::RawDisk, "a", &target).unwrap();
            let back = fs::read(bench.import(&target).unwrap()).unwrap();
            assert!(back == fs::read(bench.path(stored)).unwrap(), "{target}");
        }
        bench.sh("rm out/raw");
    }
    let error = bench.export("qcow2", Form::Qcow2, "a", "out/a.raw").unwrap_err();
    assert!(format!("{error:#}").contains("in other files"), "{error:#}");
}

#[test]
fn an_export_that_fails_leaves_nothing_and_replaces_nothing() {
    let bench = Bench::new();
    for target in ["out/a.img.xz", "out/a.gz", "out/a.zst", "out/a.tgz"] {
        let error = bench.export("disk", Form::RawDisk, "a", target).unwrap_err();
        assert!(error.to_string().contains("and then pack that"), "{error}");
    }
    let target = bench.path("out/a.gz");
    assert!(export_unchanged(|_| bail!("unreadable"), &target).is_err());
    assert_eq!(bench.results(), 0);
    export_unchanged(|file| Ok(file.write_all_at(b"first", 0)?), &target).unwrap();
    assert!(export_unchanged(|file| Ok(file.write_all_at(b"second", 0)?), &target).is_err());
    assert_eq!((fs::read(target).unwrap(), bench.results()), (b"first".into(), 1));
}
