//! Who may have the data disk's blocks.
//!
//! A volume that a guest may write has all of its blocks allocated, so nothing can take them. It
//! lacks some for a moment after a discard, and until its first boot after an import. Those blocks
//! are owed to it, and are given to no other volume and no upload.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use service_manifest::Size;
use volumes::{Form, Volume, qcow2};

use crate::Store;
use crate::change::Change;
use crate::reserve::Loan;

/// Stays free, so that the catalog can always be changed.
const MARGIN: u64 = 8 << 20;
/// Stays free as well, until every volume in use has been converted.
const CONVERSION_ROOM: u64 = 64 << 20;
const MIB: u64 = 1 << 20;

fn allocated(path: &Path) -> Result<u64> {
    Ok(path.metadata()?.blocks() * 512)
}

impl Store {
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.unused_bytes()?.saturating_sub(MARGIN))
    }

    /// With the margin.
    pub(crate) fn unused_bytes(&self) -> Result<u64> {
        let disk = statvfs(&self.root)?;
        Ok(disk.f_bavail * disk.f_frsize)
    }

    pub(crate) fn is_nearly_full(&self) -> Result<bool> {
        Ok(self.unused_bytes()? < CONVERSION_ROOM)
    }

    pub(crate) fn borrow_if_nearly_full(&self) -> Result<Option<Loan>> {
        Ok(self.is_nearly_full()?.then(|| Loan::take(&self.root)).flatten())
    }

    /// The bytes that are free and owed to no volume.
    pub fn spare_bytes(&self) -> Result<u64> {
        self.change()?.spare_bytes()
    }

    pub(crate) fn owed_to(&self, volume: &Volume) -> Result<u64> {
        let path = self.path(&volume.file);
        let len = match volume.form {
            Form::RawDisk | Form::FolderImage => path.metadata()?.len(),
            Form::Qcow2 => qcow2::disk_size(&File::open(&path)?)?,
            Form::PlainFolder | Form::Archive => 0,
        };
        Ok(len.saturating_sub(allocated(&path)?))
    }
}

impl Change<'_> {
    pub fn spare_bytes(&self) -> Result<u64> {
        let promised = self.catalog.volumes.iter().filter(|volume| volume.is_promised);
        // A volume that cannot be read fails its own device, and no other.
        let owed: u64 = promised.map(|volume| self.store.owed_to(volume).unwrap_or(0)).sum();
        Ok(self.reservable_bytes()?.saturating_sub(owed))
    }

    fn reservable_bytes(&self) -> Result<u64> {
        let is_waiting = |it: &Volume| it.is_promised && it.form != Form::served(it.form.kind());
        let kept = if self.catalog.volumes.iter().any(is_waiting) { CONVERSION_ROOM } else { 0 };
        Ok(self.store.free_bytes()?.saturating_sub(kept))
    }

    /// Makes a file longer, with blocks for all that is new. A failure leaves its length alone.
    pub fn lengthen(&self, file: &File, len: u64) -> Result<()> {
        let before = file.metadata()?.len();
        if len <= before {
            return Ok(());
        }
        check_room(len - before, self.spare_bytes()?)?;
        let outcome = fallocate(file, FallocateFlags::KEEP_SIZE, before, len - before);
        // This also frees what a failure has allocated.
        file.set_len(if outcome.is_ok() { len } else { before })?;
        outcome?;
        Ok(file.sync_all()?)
    }

    /// Allocates the blocks that a volume is owed.
    pub fn fill_holes(&self, path: &Path) -> Result<()> {
        let file = File::options().write(true).open(path)?;
        let len = file.metadata()?.len();
        if allocated(path)? > len + len / 64 + MIB {
            // A power cut has stopped it from being lengthened.
            file.set_len(len)?;
        }
        check_room(len.saturating_sub(allocated(path)?), self.reservable_bytes()?)?;
        Ok(fallocate(&file, FallocateFlags::empty(), 0, len)?)
    }
}

pub fn check_room(needed: u64, available: u64) -> Result<()> {
    ensure!(
        needed <= available,
        "it needs {} more of the board's disk, which has {} to spare",
        Size(needed.next_multiple_of(MIB)),
        Size(available / MIB * MIB)
    );
    Ok(())
}
