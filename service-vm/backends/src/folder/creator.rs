//! Creating files as one of the guest's users. ext4 then applies set-group-ID directories, default
//! ACLs and the umask itself, and no file is ever seen with the wrong owner.

use fuse_abi::linux::fuse_in_header;
use nix::unistd::{setfsgid, setfsuid};
use rustix::fs::Mode;
use rustix::io::{Errno, Result};
use rustix::process::umask;
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};

/// What the serving thread was last set to, as one user mostly creates many files in a row.
pub struct Creator {
    owner: Option<(u32, u32)>,
    umask: Option<u32>,
}

impl Creator {
    /// From now on, this thread and those that it starts keep their capabilities as any user.
    pub fn new() -> Result<Self> {
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        Ok(Self { owner: None, umask: None })
    }

    pub fn act_for(&mut self, caller: &fuse_in_header, mask: u32) -> Result<()> {
        // Linux would ignore this ID, and the file would go to the previous caller.
        if caller.uid == u32::MAX || caller.gid == u32::MAX {
            return Err(Errno::OVERFLOW);
        }
        if self.owner.replace((caller.uid, caller.gid)) != Some((caller.uid, caller.gid)) {
            setfsuid(caller.uid.into());
            setfsgid(caller.gid.into());
        }
        if self.umask.replace(mask) != Some(mask) {
            umask(Mode::from_raw_mode(mask));
        }
        Ok(())
    }
}
