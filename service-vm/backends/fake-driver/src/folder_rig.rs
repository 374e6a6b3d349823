//! The folder backend on a real ext4, with a FUSE client in front of it. It needs root.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use backends::{DeviceModel, Folder, Progress};
use fuse_abi::linux::fuse_opcode::*;
use fuse_abi::linux::*;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::OFlags;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::rigs::{image_of, ring};
use crate::{Buffer, Driver, Window};

pub const ROOT: u64 = FUSE_ROOT_ID;
pub const REQUEST_QUEUE: usize = 1;
const ROOM: u32 = 256 << 10;

/// An empty ext4, which only this thread and its children see. The thread also gets its own umask.
pub struct Volume(PathBuf);

impl Volume {
    /// Volumes of one thread need different names.
    pub fn new(name: &str) -> Self {
        Self::with_files(name, None)
    }

    /// With a copy of `seed`, whose inodes have generation 0.
    pub fn with_files(name: &str, seed: Option<&Path>) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        let image = image_of(&[]);
        image.as_file().set_len(128 << 20).unwrap();
        let mut mke2fs = Command::new("mke2fs");
        mke2fs.args(["-q", "-t", "ext4", "-b", "4096", "-i", "4096", "-I", "256", "-m", "0"]);
        mke2fs.args(["-E", "lazy_itable_init=1,lazy_journal_init=1"]);
        mke2fs.args(seed.iter().flat_map(|seed| ["-d".as_ref(), seed.as_os_str()]));
        assert!(mke2fs.arg(image.path()).status().unwrap().success());
        let root = image.path().with_file_name(format!("mounted-{name}"));
        fs::create_dir_all(&root).unwrap();
        let mut mount = Command::new("mount");
        mount.args(["-o", "loop,noinit_itable"]).arg(image.path()).arg(&root);
        assert!(mount.status().unwrap().success());
        fs::remove_dir(root.join("lost+found")).unwrap();
        Self(root)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

pub struct FolderRig {
    pub folder: Folder,
    pub driver: Driver,
    /// The user and group that make the requests.
    pub caller: (u32, u32),
    request: Buffer,
    reply: Buffer,
}

pub fn text(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0]].concat()
}

pub fn parse<T: FromBytes>(reply: Vec<u8>) -> T {
    T::read_from_prefix(&reply).unwrap().0
}

impl FolderRig {
    pub fn new(volume: &Volume, read_only: bool) -> Self {
        let window = Window::default();
        let driver = Driver::new(&window, 8);
        let mut folder = Folder::open(&volume.0, "tag", read_only).unwrap();
        folder.start(REQUEST_QUEUE, ring(&driver), 0).unwrap();
        // Beyond the pages that a fuzzer scribbles on.
        window.writable(64 << 10);
        let (request, reply) = (window.writable(ROOM), window.writable(ROOM));
        let mut rig = Self { folder, driver, caller: (0, 0), request, reply };
        rig.mount();
        rig
    }

    pub fn mount(&mut self) -> fuse_init_out {
        parse(self.call(FUSE_INIT, 0, &[[7, 41, 1 << 17, u32::MAX].as_bytes()]).unwrap())
    }

    /// The request and the reply are each split at an odd place, as a driver may do.
    pub fn call(
        &mut self,
        opcode: fuse_opcode,
        node: u64,
        arguments: &[&[u8]],
    ) -> Result<Vec<u8>, Errno> {
        let (arguments, (uid, gid)) = (arguments.concat(), self.caller);
        let len = (size_of::<fuse_in_header>() + arguments.len()).try_into().unwrap();
        let (opcode, unique) = (opcode.into(), u64::from(self.driver.used_index()) + 1);
        let header =
            fuse_in_header { len, opcode, unique, nodeid: node, uid, gid, ..Default::default() };
        self.driver.window.write(self.request.address, &[header.as_bytes(), &arguments].concat());
        let request = Buffer { len, flags: 0, ..self.request };
        self.driver.add(&[request.split_at(len - 3), self.reply.split_at(21)].concat());
        while self.folder.work().unwrap() == Progress::More {}
        let len = self.driver.take().unwrap().len;
        let reply = self.driver.window.read(Buffer { len, ..self.reply });
        let (header, body) = fuse_out_header::read_from_prefix(&reply).unwrap();
        assert_eq!((header.len, header.unique), (len, unique));
        assert!(header.error == 0 || body.is_empty());
        match header.error {
            0 => Ok(body.into()),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    pub fn look_up(&mut self, parent: u64, name: &str) -> Result<fuse_entry_out, Errno> {
        self.call(FUSE_LOOKUP, parent, &[&text(name)]).map(parse)
    }

    /// Of a name in the root.
    pub fn node(&mut self, name: &str) -> u64 {
        self.look_up(ROOT, name).unwrap().nodeid
    }

    pub fn attributes(&mut self, node: u64) -> Result<fuse_attr, Errno> {
        let reply = self.call(FUSE_GETATTR, node, &[fuse_getattr_in::default().as_bytes()]);
        reply.map(|reply| parse::<fuse_attr_out>(reply).attr)
    }

    pub fn change(&mut self, node: u64, new: fuse_setattr_in) -> Result<fuse_attr, Errno> {
        let reply = self.call(FUSE_SETATTR, node, &[new.as_bytes()]);
        reply.map(|reply| parse::<fuse_attr_out>(reply).attr)
    }

    /// The file is left open. The umask is 022.
    pub fn create(&mut self, parent: u64, name: &str, mode: u32) -> Result<fuse_entry_out, Errno> {
        let how = fuse_create_in { flags: OFlags::RDWR.bits(), mode, umask: 0o22, open_flags: 0 };
        self.call(FUSE_CREATE, parent, &[how.as_bytes(), &text(name)]).map(parse)
    }

    pub fn make_node(&mut self, name: &str, mode: u32, rdev: u32) -> Result<fuse_entry_out, Errno> {
        let how = fuse_mknod_in { mode, rdev, ..Default::default() };
        self.call(FUSE_MKNOD, ROOT, &[how.as_bytes(), &text(name)]).map(parse)
    }

    pub fn open(&mut self, node: u64, flags: OFlags) -> Result<(), Errno> {
        let how = fuse_open_in { flags: flags.bits(), open_flags: 0 };
        self.call(FUSE_OPEN, node, &[how.as_bytes()]).map(drop)
    }

    pub fn release(&mut self, node: u64) {
        self.call(FUSE_RELEASE, node, &[fuse_release_in::default().as_bytes()]).unwrap();
    }

    pub fn read(&mut self, node: u64, offset: u64, size: u32) -> Result<Vec<u8>, Errno> {
        self.call(
            FUSE_READ,
            node,
            &[fuse_read_in { offset, size, ..Default::default() }.as_bytes()],
        )
    }

    pub fn write(&mut self, node: u64, how: fuse_write_in, data: &[u8]) -> Result<u32, Errno> {
        let how = fuse_write_in { size: data.len().try_into().unwrap(), ..how };
        self.call(FUSE_WRITE, node, &[how.as_bytes(), data]).map(parse)
    }

    pub fn set_xattr(&mut self, node: u64, name: &str, value: &[u8]) -> Result<(), Errno> {
        let how = fuse_setxattr_in { size: value.len().try_into().unwrap(), ..Default::default() };
        self.call(FUSE_SETXATTR, node, &[how.as_bytes(), &text(name), value]).map(drop)
    }

    pub fn xattr(&mut self, node: u64, name: &str, size: u32) -> Result<Vec<u8>, Errno> {
        self.call(FUSE_GETXATTR, node, &[[size, 0].as_bytes(), &text(name)])
    }
}

/// How many of this process's descriptors are for files on `volume`.
pub fn descriptors_on(volume: &Volume) -> usize {
    let device = volume.0.metadata().unwrap().dev();
    let all = fs::read_dir("/proc/self/fd").unwrap().flatten();
    all.filter(|entry| entry.path().metadata().is_ok_and(|file| file.dev() == device)).count()
}
