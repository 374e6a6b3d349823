//! Turning the file that `kernel` names into the one format that a VMM loads: an arm64 `Image`.

use std::io;

use flate2::read::MultiGzDecoder;
use ruzstd::decoding::StreamingDecoder;
use vm_config::PAGE;

use super::read_bounded;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
const ZBOOT_MAGIC: &[u8] = b"MZ\0\0zimg";
const IMAGE_MAGIC: &[u8] = b"ARM\x64";
const IMAGE_MAGIC_AT: std::ops::Range<usize> = 56..60;
/// AArch64's `b`, less its distance in words.
const BRANCH: u64 = 0x1400_0000;

pub struct Kernel {
    pub image: Vec<u8>,
    pub is_u_boot: bool,
}

impl Kernel {
    pub fn from_file(file: Vec<u8>) -> Result<Self, String> {
        let image = match file.starts_with(ZBOOT_MAGIC) {
            true => unpack_zboot(&file),
            false => unpack(&file).unwrap_or(Ok(file)),
        };
        let image = image.map_err(|error| format!("cannot unpack it: {error}"))?;
        if image.get(IMAGE_MAGIC_AT) == Some(IMAGE_MAGIC) {
            return Ok(Self { image, is_u_boot: false });
        }
        if !contains(&image, "U-Boot 20") {
            return Err(
                "the kernel is not an arm64 Linux Image (plain, gzip, zstd or EFI zboot), \
                        nor U-Boot"
                    .into(),
            );
        }
        // The two names are in its default environment.
        let is_for_qemu = contains(&image, "board=qemu-arm\0") && contains(&image, "cpu=armv8\0");
        if !is_for_qemu || image.starts_with(b"\x7fELF") {
            return Err("only the u-boot.bin of U-Boot's qemu_arm64 board can be a kernel".into());
        }
        Ok(Self { image: behind_image_header(&image), is_u_boot: true })
    }

    /// None if it can use a window, or if there is no telling.
    pub fn why_no_window(&self) -> Option<&'static str> {
        if self.is_u_boot {
            return Some("U-Boot cannot use a window");
        }
        let is_linux = contains(&self.image, "Linux version ");
        (is_linux && !contains(&self.image, "restricted-dma-pool"))
            .then_some("this kernel lacks CONFIG_DMA_RESTRICTED_POOL, which a window needs")
    }
}

fn contains(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// None if it is not compressed in a way that we know.
fn unpack(bytes: &[u8]) -> Option<io::Result<Vec<u8>>> {
    if bytes.starts_with(GZIP_MAGIC) {
        return Some(read_bounded(MultiGzDecoder::new(bytes)));
    }
    let zstd = || read_bounded(StreamingDecoder::new(bytes).map_err(io::Error::other)?);
    bytes.starts_with(ZSTD_MAGIC).then(zstd)
}

/// The header is in Linux's `drivers/firmware/efi/libstub/zboot-header.S`.
fn unpack_zboot(file: &[u8]) -> io::Result<Vec<u8>> {
    let word = |index: usize| Some(u32::from_le_bytes(*file.as_chunks().0.get(index)?) as usize);
    let payload = word(2).zip(word(3)).and_then(|(start, len)| file.get(start..)?.get(..len));
    unpack(payload.ok_or_else(|| io::Error::other("it is cut short"))?)
        .ok_or_else(|| io::Error::other("an EFI zboot image must use gzip or zstd"))?
}

/// U-Boot runs at any page boundary, so a page that jumps to it can go in front.
fn behind_image_header(program: &[u8]) -> Vec<u8> {
    let (jump, text_offset, image_size) = (BRANCH | (PAGE / 4), 0, PAGE + program.len() as u64);
    let mut image = [jump, text_offset, image_size].map(u64::to_le_bytes).concat();
    image.resize(usize::try_from(PAGE).expect("a page is small"), 0);
    image[IMAGE_MAGIC_AT].copy_from_slice(IMAGE_MAGIC);
    image.extend(program);
    image
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    fn linux() -> Vec<u8> {
        behind_image_header(b"Linux version 6.12")
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        let mut encoder = flate2::read::GzEncoder::new(bytes, flate2::Compression::fast());
        encoder.read_to_end(&mut packed).unwrap();
        packed
    }

    fn zboot(payload: &[u8]) -> Vec<u8> {
        let place = [16, payload.len().try_into().unwrap()].map(u32::to_le_bytes);
        [ZBOOT_MAGIC, place.as_flattened(), payload, b"the rest of the program"].concat()
    }

    fn refusal(file: &[u8]) -> String {
        Kernel::from_file(file.into()).err().unwrap()
    }

    #[test]
    fn every_packing_gives_the_same_image() {
        let zstd = compress_to_vec(linux().as_slice(), CompressionLevel::Fastest);
        for file in [linux(), gzip(&linux()), zboot(&gzip(&linux())), zboot(&zstd), zstd] {
            assert_eq!(Kernel::from_file(file).unwrap().image, linux());
        }
    }

    #[test]
    fn zstd_may_ask_for_128_mib_of_history_as_linuxs_build_does() {
        let frame = b"\x28\xb5\x2f\xfd\x04\x88\x09\0\0x\x23\x11\x04\x83";
        assert_eq!(unpack(frame).unwrap().unwrap(), b"x");
    }

    #[test]
    fn what_cannot_boot_is_refused_with_the_reason() {
        assert!(refusal(b"").contains("not an arm64 Linux Image"));
        assert!(refusal(&gzip(b"text")).contains("not an arm64 Linux Image"));
        assert!(refusal(&gzip(&linux())[..20]).contains("cannot unpack"));
        assert!(refusal(&zboot(&gzip(&linux()))[..20]).contains("cut short"));
        assert!(refusal(&zboot(b"\xfd7zXZ")).contains("gzip or zstd"));
        assert!(refusal(b"U-Boot 2025.01 board=rpi\0cpu=armv8\0").contains("qemu_arm64"));
    }

    #[test]
    fn only_a_kernel_that_surely_cannot_use_a_window_is_said_not_to() {
        let lacks = |text: &[u8]| {
            Kernel::from_file(behind_image_header(text)).unwrap().why_no_window().is_some()
        };
        assert!(lacks(b"Linux version 6"));
        assert!(!lacks(b"Linux version 6 restricted-dma-pool"));
        assert!(!lacks(b"another system"));
    }
}
