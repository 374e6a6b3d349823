//! Where a kernel, its initrd and its device tree go in RAM (Linux's arm64 `booting.rst`).

use crate::{GuestAddress, GuestRange};

const ALIGNMENT: u64 = 2 << 20;
/// By bits 1 and 2 of the header's flags.
const PAGE_BYTES: [u64; 4] = [0, 4 << 10, 16 << 10, 64 << 10];

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BootError {
    #[error("the kernel is not an arm64 Linux Image")]
    NotAnImage,
    #[error("the kernel and initrd need {} MiB of memory just to load", .0.div_ceil(1 << 20))]
    TooLarge(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BootLayout {
    pub device_tree: GuestAddress,
    pub kernel: GuestAddress,
    pub initrd: GuestRange,
    /// The size of the kernel's pages, or zero if its header does not say.
    pub page_bytes: u64,
}

impl BootLayout {
    pub const HEADER_BYTES: usize = 64;

    /// `header` is the start of a kernel of `kernel_len` bytes.
    pub fn new(
        ram: GuestRange,
        header: &[u8],
        kernel_len: u64,
        initrd_len: u64,
    ) -> Result<Self, BootError> {
        let header: &[u8; Self::HEADER_BYTES] =
            header.first_chunk().ok_or(BootError::NotAnImage)?;
        let field = |index: usize| u64::from_le_bytes(header.as_chunks().0[index]);
        let (text_offset, image_size, flags) = (field(1), field(2), field(3));
        if &header[56..60] != b"ARM\x64" || text_offset >= ALIGNMENT || image_size >= 1 << 32 {
            return Err(BootError::NotAnImage);
        }
        let kernel = ALIGNMENT + text_offset;
        let initrd = (kernel + image_size.max(kernel_len)).next_multiple_of(ALIGNMENT);
        if initrd + initrd_len > ram.size {
            return Err(BootError::TooLarge(initrd + initrd_len));
        }
        Ok(Self {
            device_tree: ram.base,
            kernel: ram.base + kernel,
            initrd: GuestRange { base: ram.base + initrd, size: initrd_len },
            page_bytes: PAGE_BYTES[(flags >> 1 & 3) as usize],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RAM: GuestRange = GuestRange { base: GuestAddress(0x4000_0000), size: 64 << 20 };

    fn header(image_size: u64) -> [u8; 64] {
        let mut header = [0; 64];
        header[16..24].copy_from_slice(&image_size.to_le_bytes());
        header[56..60].copy_from_slice(b"ARM\x64");
        header
    }

    #[test]
    fn the_initrd_lies_beyond_the_kernels_bss() {
        let layout = BootLayout::new(RAM, &header(9 << 20), 1 << 20, 5).unwrap();
        assert_eq!(
            (layout.kernel, layout.initrd.base),
            (GuestAddress(0x4020_0000), GuestAddress(0x40c0_0000))
        );
    }

    #[test]
    fn the_page_size_comes_from_the_flags() {
        for (flags, page_bytes) in [(0b1001, 0), (0b1010, 4096), (0b0100, 16384), (0b1111, 65536)] {
            let mut header = header(0);
            header[24] = flags;
            assert_eq!(BootLayout::new(RAM, &header, 64, 0).unwrap().page_bytes, page_bytes);
        }
    }

    #[test]
    fn what_is_no_kernel_or_does_not_fit_is_refused() {
        assert_eq!(BootLayout::new(RAM, b"\x7fELF", 4, 0), Err(BootError::NotAnImage));
        assert_eq!(BootLayout::new(RAM, &header(!0), 64, 0), Err(BootError::NotAnImage));
        let refusal = BootLayout::new(RAM, &header(2 << 20), 64, 61 << 20);
        assert_eq!(refusal, Err(BootError::TooLarge(65 << 20)));
    }
}
