//! A program of its own, because the filter holds for every thread, and for good.
#![expect(unsafe_code, reason = "it makes the calls that a backend never would")]

use std::fs::{self, File};
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::os::fd::{AsRawFd, RawFd};
use std::process::{Command, Stdio};

use backends::{Confinement, DeviceModel};
use fake_driver::folder_rig::{FolderRig, ROOT, Volume};
use nix::errno::Errno;
use nix::unistd::{getresuid, setfsuid};

const USER: u32 = 1 << 16;

/// Pointers among the arguments have to be valid for the call.
unsafe fn call(number: i64, [a, b, c]: [i64; 3]) -> nix::Result<i64> {
    // SAFETY: the caller's.
    Errno::result(unsafe { libc::syscall(number, a, b, c, 0, 0) })
}

/// Opens the root of the ext4 that `descriptor` is on.
fn open_root_by_handle(descriptor: RawFd) -> nix::Result<i64> {
    let handle = [8u32, 1, 2, 0];
    let address = handle.as_ptr().expose_provenance().try_into().unwrap();
    // SAFETY: the kernel only reads the handle.
    unsafe { call(libc::SYS_open_by_handle_at, [descriptor.into(), address, 0]) }
}

#[test]
#[ignore = "needs root and a loop device"]
fn a_folders_backend_cannot_leave_its_file_system() {
    let (own, other) = (Volume::new("folder"), Volume::new("other"));
    fs::write(own.path("own"), "").unwrap();
    // Stands for the window and the console, which are on other file systems too.
    let foreign = File::create(other.path("foreign")).unwrap();
    let mut neighbour = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    // The process that is confined below can no longer wait for it.
    let _keeps_it_running = neighbour.stdin.take();
    let process = i64::from(neighbour.id());
    std::mem::forget(neighbour);
    let mut rig = FolderRig::new(&own, false);
    let device = rig.make_node("device", libc::S_IFCHR | 0o666, 0).unwrap().nodeid;
    assert!(open_root_by_handle(foreign.as_raw_fd()).is_ok());

    rig.folder.enter(USER).unwrap();
    assert_eq!(getresuid().map(|ids| [ids.real, ids.effective, ids.saved]), Ok([USER.into(); 3]));
    let Confinement::OneFileSystem { root, .. } = rig.folder.confinement() else { panic!() };
    rig.folder.confinement().apply().unwrap();
    // It still serves.
    rig.create(ROOT, "new", 0o600).unwrap();
    rig.set_xattr(device, "trusted.mark", b"1").unwrap();
    assert!(open_root_by_handle(root).is_ok());

    setfsuid(0.into());
    for descriptor in [foreign.as_raw_fd(), libc::AT_FDCWD] {
        assert_eq!(open_root_by_handle(descriptor), Err(Errno::EPERM));
    }
    let (root, foreign) = (root.into(), foreign.as_raw_fd().into());
    let refused = [
        (libc::SYS_close, [root, 0, 0]),
        (libc::SYS_close, [root | 1 << 32, 0, 0]),
        (libc::SYS_close_range, [root, root, 0]),
        (libc::SYS_dup3, [foreign, root, 0]),
        (libc::SYS_fchdir, [root, 0, 0]),
        (libc::SYS_chroot, [0; 3]),
        (libc::SYS_mount, [0; 3]),
        (libc::SYS_open_tree, [0; 3]),
        (libc::SYS_mount_setattr, [0; 3]),
        (libc::SYS_unshare, [0; 3]),
        (libc::SYS_setresuid, [0; 3]),
        (libc::SYS_execve, [0; 3]),
        (libc::SYS_ioctl, [foreign, 0, 0]),
        (libc::SYS_kill, [process, 0, 0]),
        (libc::SYS_ptrace, [libc::PTRACE_SEIZE.into(), process, 0]),
    ];
    for (number, arguments) in refused {
        // SAFETY: every pointer is null.
        assert_eq!(unsafe { call(number, arguments) }, Err(Errno::EPERM), "call {number}");
    }
    let open = |path: &str| File::open(path).map(drop).map_err(|error| error.kind());
    assert_eq!([open("/../own"), open(&format!("{root}/../../own"))], [Ok(()); 2]);
    assert_eq!([open("/proc"), open("../status"), open("../../self")], [Err(NotFound); 3]);
    assert_eq!(open("/device"), Err(PermissionDenied));
}
