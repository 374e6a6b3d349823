//! The reader, against what e2fsprogs writes and reports.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::*;
use crate::host::process::{CommandOutcome, command};

const MIB: u64 = 1 << 20;

/// A file system that e2fsprogs has made of [`Disk::sample`].
struct Disk(TempDir);

impl Disk {
    fn new(options: &str) -> Self {
        let disk = Self(tempfile::tempdir().unwrap());
        disk.sample();
        disk.run(&format!("mke2fs -q -t ext4 -I 256 {options} -d source disk 16M"));
        disk.debugfs("ea_set plain user.small 1");
        disk.debugfs(&format!("ea_set plain user.large {}", "x".repeat(300)));
        disk
    }

    fn sample(&self) {
        fs::create_dir_all(self.path("source/many")).unwrap();
        (0..120).for_each(|it| fs::write(self.path(&format!("source/many/{it:040}")), "").unwrap());
        fs::write(self.path("source/plain"), "plain").unwrap();
        symlink("many", self.path("source/short")).unwrap();
        symlink("x".repeat(60), self.path("source/long")).unwrap();
        let striped = File::create(self.path("source/striped")).unwrap();
        (1..20).for_each(|it| striped.write_all_at(&[it; 5000], u64::from(it) << 16).unwrap());
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, line: &str) -> String {
        let (program, arguments) = line.split_once(' ').unwrap();
        command(program).current_dir(&self.0).args(arguments.split_whitespace()).read().unwrap()
    }

    fn debugfs(&self, request: &str) -> String {
        command("debugfs").current_dir(&self.0).args(["-w", "-R", request, "disk"]).read().unwrap()
    }

    fn open(&self) -> Result<FileSystem> {
        FileSystem::open(View::of_file(File::open(self.path("disk"))?, 0)?)
    }

    fn writable(&self) -> File {
        File::options().read(true).write(true).open(self.path("disk")).unwrap()
    }
}

fn inode(files: &FileSystem, path: &str) -> Inode {
    files.find(path.as_ref()).unwrap().unwrap()
}

fn read_everything(files: &FileSystem) -> Result<()> {
    for (_, inode) in files.entries(&files.root()?)? {
        _ = (inode.properties()?, files.attributes(&inode)?, files.free_bytes());
        match inode.kind {
            FileKind::Folder => drop(files.entries(&inode)?),
            FileKind::Link => drop(files.link_target(&inode)?),
            _ => files.content(&inode)?.for_each_run(|_, _| Ok(()))?,
        }
    }
    Ok(())
}

#[test]
fn each_layout_reads_the_same_after_growing() {
    for options in [
        "-b 4096 -g 1024",
        "-b 4096 -g 1024 -O meta_bg,^resize_inode,metadata_csum_seed,orphan_file,large_dir",
        "-b 1024 -g 1024 -O meta_bg,^resize_inode,^flex_bg",
        "-b 1024 -O ^64bit,^metadata_csum",
    ] {
        let disk = Disk::new(options);
        disk.run("resize2fs disk 600M");
        disk.run("e2fsck -fyD disk");
        let files = disk.open().unwrap();
        assert_eq!((files.len(), files.needs_recovery()), (600 * MIB, false), "{options}");
        let report = disk.run("dumpe2fs -h disk");
        let free = report.lines().find_map(|line| line.strip_prefix("Free blocks:")).unwrap();
        let free: u64 = free.trim().parse().unwrap();
        assert_eq!(files.free_bytes(), free * files.superblock.block_len(), "{options}");
        assert_eq!(files.entries(&inode(&files, "/many")).unwrap().len(), 120);
        let striped = files.content(&inode(&files, "striped")).unwrap().read_all().unwrap();
        assert!(striped == fs::read(disk.path("source/striped")).unwrap(), "{options}");
        assert_eq!(files.link_target(&inode(&files, "short")).unwrap(), Path::new("many"));
        assert_eq!(files.link_target(&inode(&files, "long")).unwrap(), Path::new(&"x".repeat(60)));
        let attributes = files.attributes(&inode(&files, "plain")).unwrap();
        let lens: Vec<_> = attributes.iter().map(|it| (&it.name[..], it.value.len())).collect();
        assert_eq!(lens, [(&b"user.large"[..], 300), (b"user.small", 1)]);
    }
}

#[test]
fn finding_follows_no_link() {
    let files = Disk::new("").open().unwrap();
    let find = |path: String| files.find(path.as_ref()).unwrap().map(|inode| inode.kind);
    assert_eq!(find(format!("many/{:040}", 7)), Some(FileKind::File));
    assert_eq!(find(format!("short/{:040}", 7)), None);
    assert_eq!(find("short".into()), Some(FileKind::Link));
    assert_eq!(find("missing".into()), None);
}

#[test]
fn unwritten_blocks_are_the_files_but_read_as_zeroes() {
    let disk = Disk::new("-b 4096");
    disk.debugfs("fallocate plain 1 99");
    disk.debugfs("set_inode_field plain size 409600");
    let files = disk.open().unwrap();
    let plain = inode(&files, "plain");
    let ranges = files.data_blocks(&plain).unwrap();
    let blocks = ranges.iter().flat_map(|range| range.clone().step_by(4096));
    let blocks: Vec<_> = blocks.map(|start| (start / 4096).to_string()).collect();
    assert_eq!(blocks.join(" "), disk.debugfs("blocks plain").trim());
    assert_eq!((blocks.len(), plain.allocated), (100, 101 * 4096));
    disk.writable().write_all_at(b"stale", ranges.last().unwrap().end - 5).unwrap();
    let content = files.content(&plain).unwrap().read_all().unwrap();
    assert!(content.starts_with(b"plain") && content[5..].iter().all(|byte| *byte == 0));
}

#[test]
fn a_file_system_in_a_file_in_a_partition_reads() {
    let (inner, outer) = (Disk::new(""), Disk::new("-b 4096"));
    outer.debugfs(&format!("write {} inner", inner.path("disk").display()));
    let card = tempfile::tempfile().unwrap();
    card.write_all_at(&fs::read(outer.path("disk")).unwrap(), 1536).unwrap();
    let files = FileSystem::open(View::of_file(card, 1536).unwrap()).unwrap();
    let files = FileSystem::open(files.content(&inode(&files, "inner")).unwrap()).unwrap();
    let mut striped = Vec::new();
    files.content(&inode(&files, "striped")).unwrap().reader().read_to_end(&mut striped).unwrap();
    assert!(striped == fs::read(inner.path("source/striped")).unwrap());
}

#[test]
fn a_copy_takes_room_only_for_data() {
    let (source, copy) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
    source.set_len(1 << 40).unwrap();
    source.write_all_at(&vec![0; 8 << 20], 0).unwrap();
    source.write_all_at(b"data", 1 << 39).unwrap();
    let view = View::of_file(source, 100).unwrap();
    view.copy_to(&copy).unwrap();
    let (mut data, found) = ([0; 4], copy.metadata().unwrap());
    copy.read_exact_at(&mut data, (1 << 39) - 100).unwrap();
    assert_eq!((&data, found.len()), (b"data", (1 << 40) - 100));
    assert!(found.blocks() * 512 < MIB);
    assert!(view.read_all().is_err());
}

#[test]
fn a_journal_or_an_orphan_needs_recovery() {
    for request in ["feature needs_recovery", "ssv last_orphan 12", "feature orphan_present"] {
        let disk = Disk::new("");
        disk.debugfs(request);
        assert!(disk.open().unwrap().needs_recovery(), "{request}");
    }
}

#[test]
fn what_is_cut_short_or_unknown_is_refused() {
    let refusal = |disk: &Disk| disk.open().err().unwrap().to_string();
    assert!(refusal(&Disk::new("-O inline_data")).contains("features"));
    let disk = Disk::new("");
    disk.writable().set_len(8 * MIB).unwrap();
    assert!(refusal(&disk).contains("cut short"));
    disk.writable().write_all_at(&[0; 2048], 0).unwrap();
    assert!(refusal(&disk).contains("not an ext4"));
}

/// The first bytes of one record of each kind.
fn records(files: &FileSystem) -> [std::ops::Range<u64>; 8] {
    let (striped, block_len) = (inode(files, "striped"), files.superblock.block_len());
    let node = *extents::Tree::read(files, &striped).unwrap().nodes.iter().next().unwrap();
    let inode_start = |path| files.inode_start(inode(files, path).number).unwrap();
    [
        (superblock::SUPERBLOCK_START, 360),
        (files.superblock.descriptor_start(0), 64),
        (inode_start("striped"), 160),
        (inode_start("plain"), 256),
        (inode_start("long"), 160),
        (node * block_len, 64),
        (inode(files, "plain").raw.attribute_block() * block_len, 64),
        (files.data_blocks(&files.root().unwrap()).unwrap()[0].start, 128),
    ]
    .map(|(start, len)| start..start + len)
}

/// For each kind of record: how many of the changes to one of its bytes were refused, of how many.
fn refusals(options: &str, changes: &[u8]) -> [(usize, usize); 8] {
    let disk = Disk::new(options);
    let (file, files) = (disk.writable(), disk.open().unwrap());
    read_everything(&files).unwrap();
    let is_refused = |(offset, change): &(u64, u8)| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, *offset).unwrap();
        file.write_all_at(&[byte[0] ^ change], *offset).unwrap();
        let outcome = disk.open().and_then(|files| read_everything(&files));
        file.write_all_at(&byte, *offset).unwrap();
        outcome.is_err()
    };
    records(&files).map(|record| {
        let all: Vec<_> = record.flat_map(|at| changes.iter().map(move |it| (at, *it))).collect();
        (all.iter().filter(|it| is_refused(it)).count(), all.len())
    })
}

#[test]
fn checksums_catch_damage_to_each_kind_of_record() {
    let refusals = refusals("-b 4096", &[1]);
    assert!(refusals.iter().all(|(refused, all)| refused == all), "{refusals:?}");
}

#[test]
fn damage_without_checksums_is_an_error_or_harmless() {
    let refusals = refusals("-b 4096 -O ^metadata_csum", &[0x01, 0x0c, 0xff]);
    assert!(refusals.iter().all(|(refused, _)| *refused > 0), "{refusals:?}");
}
