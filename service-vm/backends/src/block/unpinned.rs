//! Direct I/O that does not pin the window's pages, which the `sel4-virt` module offers.

#![expect(unsafe_code, reason = "an ioctl that returns a descriptor")]

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use anyhow::Context;
use nix::request_code_none;
use sel4_virt_sys::module::{IOCTL_TYPE, IOCTL_WRAP_IMAGE, UNPINNED_DEVICE};

use super::Image;

nix::ioctl_write_int_bad!(wrap_image, request_code_none!(IOCTL_TYPE, IOCTL_WRAP_IMAGE));

impl Image {
    /// The guest's memory must then be one of that module's windows.
    pub fn without_pinning(mut self) -> anyhow::Result<Self> {
        let device = File::open(UNPINNED_DEVICE).context(UNPINNED_DEVICE)?;
        // SAFETY: the ioctl takes a descriptor, and returns a new one that nothing else owns.
        let wrapper =
            unsafe { File::from_raw_fd(wrap_image(device.as_raw_fd(), self.direct.as_raw_fd())?) };
        self.unpinned = Some(wrapper);
        Ok(self)
    }
}
