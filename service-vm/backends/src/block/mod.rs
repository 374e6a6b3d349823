//! A raw image as a virtio-blk or virtio-scsi disk, with direct I/O straight into the window.
//!
//! Each device type supplies a protocol, which checks what the guest asks. The engine does the rest.

mod engine;
mod erasure;
mod extents;
mod image;
mod protocol;
mod queue;
mod scsi;
mod serial;
mod unpinned;
mod uring;
mod virtio_blk;
mod zeroing;

pub use self::engine::Counters;
pub use self::image::{Image, SectorSize};
pub use self::scsi::Scsi;
pub use self::serial::Serial;
pub use self::virtio_blk::Block;
pub(crate) use self::virtio_blk::answer_if_get_id;

/// The unit of virtio's own fields, whatever the size of the disk's sectors.
const SECTOR: u32 = 512;

/// Erasing and zeroing run alone, and so need no io_uring.
const CONFINEMENT: crate::Confinement = crate::Confinement::CommonCallsAnd(&[
    libc::SYS_fadvise64,
    libc::SYS_fallocate,
    libc::SYS_fdatasync,
    libc::SYS_fstatfs,
    libc::SYS_lseek,
    libc::SYS_pwrite64,
]);
