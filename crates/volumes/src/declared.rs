//! What a system file says of a volume.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Id, Name, folder};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Disk,
    Folder,
}

/// Put together from all the devices that name the volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declared {
    pub name: Name,
    pub kind: Kind,
    /// A disk is created at this size, or grown to it. A folder holds no more than this.
    pub size: Option<u64>,
    /// A disk's size is a multiple of this.
    pub sector_bytes: u64,
    pub renamed_from: Option<Name>,
    pub is_writable: bool,
    /// The labels of those devices, such as `guest.0`.
    pub users: Vec<String>,
    /// Its entry in [`crate::LINK_FOLDER`].
    pub link: String,
}

impl Declared {
    /// The size that the guest gets of a disk that has `len` bytes now.
    pub fn disk_len(&self, len: u64) -> u64 {
        let wanted = self.size.filter(|_| self.is_writable || len == 0).unwrap_or(0);
        wanted.max(len).next_multiple_of(self.sector_bytes)
    }

    /// The length that the volume served for it is to have, given what it has now.
    pub fn volume_len(&self, served: &Id, len: u64) -> u64 {
        match (served, self.kind) {
            // `size` is for the disk's own image.
            (Id::Upload(_), _) => len.next_multiple_of(self.sector_bytes),
            (_, Kind::Disk) => self.disk_len(len),
            (_, Kind::Folder) => {
                folder::image_len(self.size.unwrap_or(folder::DEFAULT_SIZE)).max(len)
            }
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Disk => "disk",
            Self::Folder => "folder",
        })
    }
}
