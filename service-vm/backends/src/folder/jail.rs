//! What is left to the process once it serves: one file system, and the rights to manage its files.

use anyhow::{Context, Result, ensure};
use nix::unistd::dup2_stdin;
use rustix::process::{
    Gid, Uid, chroot, fchdir, getppid, parent_process_death_signal, set_parent_process_death_signal,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, set_capabilities, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};

use super::nodes::{Nodes, detached_mount};

/// To open by handle, and for `trusted.*` and `security.*` attributes. The filter leaves
/// `SYS_ADMIN` none of its other uses.
const TO_READ: CapabilitySet = CapabilitySet::DAC_READ_SEARCH.union(CapabilitySet::SYS_ADMIN);
const TO_WRITE: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::SETFCAP)
    // The filter allows only `setfsuid` and `setfsgid`, which choose a new file's owner.
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID);

pub const SYSTEM_CALLS: &[i64] = &[
    // Names
    libc::SYS_name_to_handle_at,
    libc::SYS_openat,
    libc::SYS_getdents64,
    libc::SYS_readlinkat,
    libc::SYS_symlinkat,
    libc::SYS_mknodat,
    libc::SYS_mkdirat,
    libc::SYS_linkat,
    libc::SYS_unlinkat,
    libc::SYS_renameat2,
    // A new file's owner and mode
    libc::SYS_setfsuid,
    libc::SYS_setfsgid,
    libc::SYS_umask,
    // Attributes
    libc::SYS_fstat,
    libc::SYS_newfstatat,
    libc::SYS_fstatfs,
    libc::SYS_fchmodat,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    libc::SYS_getxattr,
    libc::SYS_setxattr,
    libc::SYS_listxattr,
    libc::SYS_removexattr,
    // Contents
    libc::SYS_preadv,
    libc::SYS_pwritev2,
    libc::SYS_lseek,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
    libc::SYS_copy_file_range,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_syncfs,
];

pub fn enter(nodes: &mut Nodes, user: u32) -> Result<()> {
    // Or it could change the mode of `/dev/null`.
    dup2_stdin(nodes.root())?;
    // A mount of that folder alone, from which `..` does not lead to the rest of `/proc`.
    let descriptors = detached_mount(nodes.descriptor_folder.as_ref())?;
    fchdir(nodes.root()).and_then(|()| chroot(c".")).context("cannot change the root")?;
    fchdir(descriptors)?;
    nodes.descriptor_folder = "";

    let (parent, death_signal) = (getppid(), parent_process_death_signal()?);
    let (uid, gid) = (Uid::from_raw(user), Gid::from_raw(user));
    set_thread_groups(&[])
        .and_then(|()| set_thread_res_gid(gid, gid, gid))
        .and_then(|()| set_thread_res_uid(uid, uid, uid))
        .with_context(|| format!("cannot become user {user}"))?;
    let kept = if nodes.is_read_only { TO_READ } else { TO_READ | TO_WRITE };
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
    // A change of user has cleared it.
    set_parent_process_death_signal(death_signal)?;
    ensure!(getppid() == parent, "the bridge has gone");
    Ok(())
}
