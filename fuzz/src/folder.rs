//! The folder backend, with a hostile driver. It needs root and a loop device.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use backends::DeviceModel;
use fake_driver::folder_rig::{FolderRig, REQUEST_QUEUE, ROOT, Volume, descriptors_on, text};
use fake_driver::{Buffer, WRITE};
use fuse_abi::linux::fuse_in_header;
use fuse_abi::linux::fuse_opcode::{self, *};
use zerocopy::IntoBytes;

use crate::input::Input;
use crate::ring::{add_chain, damage, new_driver, past_the_rings, resume, work_until_idle};

const NAMES: [&str; 6] = ["file", "directory", "link", "directory-link", "new", "other"];
const OTHER_TEXTS: [&str; 6] = [".", "..", "directory-link/secret", "", "user.a", "trusted.b"];
const NUMBERS: [u32; 12] = [0, 0, 0, 1, 2, 4, 8, 0o1002, 4096, 0o10_644, 0o100_644, u32::MAX];

/// Every change to a file moves its ctime.
fn fingerprint(folder: &Path) -> Vec<(i64, i64)> {
    let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap().metadata().unwrap());
    files.chain(folder.metadata()).map(|file| (file.ctime(), file.ctime_nsec())).collect()
}

pub fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let (volume, outside) = (Volume::new("folder"), tempfile::tempdir().unwrap());
    fs::write(outside.path().join("secret"), "secret").unwrap();
    fs::write(volume.path("file"), "data").unwrap();
    fs::create_dir(volume.path("directory")).unwrap();
    symlink(outside.path().join("secret"), volume.path("link")).unwrap();
    symlink(outside.path(), volume.path("directory-link")).unwrap();
    let is_read_only = input.one_in(4);
    let guarded = [outside.path().into()].into_iter().chain(is_read_only.then(|| volume.path("")));
    let before: Vec<_> = guarded.map(|folder| (fingerprint(&folder), folder)).collect();

    let mut rig = FolderRig::new(&volume, is_read_only);
    while !input.is_empty() {
        if input.one_in(16) {
            misuse_ring(input, &mut rig);
        } else {
            request(input, &mut rig);
        }
    }
    rig.mount();
    assert_eq!(descriptors_on(&volume), 1, "a descriptor has outlived its mount");
    assert!(rig.attributes(ROOT).is_ok());
    for (was, folder) in before {
        assert_eq!(fingerprint(&folder), was, "{} has changed", folder.display());
    }
}

fn node(input: &mut Input, rig: &mut FolderRig) -> u64 {
    let named = rig.look_up(ROOT, input.pick(&NAMES)).map_or(ROOT, |found| found.nodeid);
    input.mostly(&[ROOT, named, named])
}

/// Arguments of the right shape: nodes, then 32-bit numbers, then texts.
fn request(input: &mut Input, rig: &mut FolderRig) {
    let Ok(opcode) = fuse_opcode::try_from(input.below::<u32>(53)) else { return };
    let (nodes, numbers) = match opcode {
        FUSE_LOOKUP | FUSE_UNLINK | FUSE_RMDIR | FUSE_SYMLINK | FUSE_REMOVEXATTR => (0, 0),
        FUSE_LINK | FUSE_RENAME => (1, 0),
        FUSE_RENAME2 => (1, 2),
        FUSE_MKDIR | FUSE_GETXATTR => (0, 2),
        FUSE_MKNOD | FUSE_CREATE | FUSE_SETXATTR => (0, 4),
        _ => (0, 22),
    };
    let mut arguments = Vec::new();
    (0..nodes).for_each(|_| arguments.extend(node(input, rig).to_le_bytes()));
    (0..numbers).for_each(|_| arguments.extend(input.mostly(&NUMBERS).to_le_bytes()));
    for _ in 0..input.pick(&[2, 2, 2, 0]) {
        let texts = input.pick(&[NAMES, NAMES, OTHER_TEXTS]);
        arguments.extend(text(input.pick(&texts)));
    }
    rig.caller = (input.mostly(&[0, 5]), input.mostly(&[0, 5]));
    let target = node(input, rig);
    _ = rig.call(opcode, target, &[&arguments]);
}

/// Ends with a reset of the queue.
fn misuse_ring(input: &mut Input, rig: &mut FolderRig) {
    for _ in 0..input.below::<u8>(8) {
        let (address, opcode) = (past_the_rings(input), input.below(53));
        let header = fuse_in_header { opcode, nodeid: ROOT, ..Default::default() };
        rig.driver.window.write(address, &[header.as_bytes(), input.bytes(16)].concat());
        let head = Buffer { address, len: input.pick(&[39, 40, 56, 128]), flags: 0 };
        let flags = input.pick(&[0, WRITE, WRITE]);
        add_chain(input, &mut rig.driver, &[head], flags, &[]);
        if input.one_in(2) {
            damage(input, &mut rig.driver);
        }
        work_until_idle(&mut rig.folder);
    }
    rig.folder.stop(REQUEST_QUEUE).unwrap();
    rig.driver = new_driver(&rig.driver.window);
    resume(&mut rig.folder, REQUEST_QUEUE, &rig.driver, 0, input.one_in(2));
}
