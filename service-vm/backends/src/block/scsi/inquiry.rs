//! How the disk describes itself: standard INQUIRY data, and pages of vital product data.

use super::MAX_SECTORS;
use super::sense::Sense;
use crate::block::erasure::MAX_ERASE_BYTES;
use crate::block::{Image, SECTOR};

const DIRECT_ACCESS_DEVICE: u8 = 0;
const VENDOR: &[u8; 8] = b"Trestle ";
const PRODUCT: &[u8; 16] = b"Disk            ";
const REVISION: &[u8; 4] = b"1   ";

const SUPPORTED_PAGES: u8 = 0x00;
const SERIAL_NUMBER: u8 = 0x80;
const IDENTIFICATION: u8 = 0x83;
const BLOCK_LIMITS: u8 = 0xb0;
const CHARACTERISTICS: u8 = 0xb1;
const PROVISIONING: u8 = 0xb2;
/// Of the limits and the characteristics, without the header. A field that is left zero reports nothing.
const BLOCK_PAGE_LEN: usize = 60;

pub fn standard() -> Vec<u8> {
    // From this version on, Linux tries READ CAPACITY (16) first, which has the physical block.
    const SPC_3: u8 = 5;
    const DATA_FORMAT: u8 = 2;
    const ADDITIONAL_LEN: u8 = 31;
    const COMMAND_QUEUING: u8 = 2;
    let header =
        [DIRECT_ACCESS_DEVICE, 0, SPC_3, DATA_FORMAT, ADDITIONAL_LEN, 0, 0, COMMAND_QUEUING];
    [&header[..], VENDOR, PRODUCT, REVISION].concat()
}

pub fn page(code: u8, image: &Image) -> Result<Vec<u8>, Sense> {
    const ASCII: u8 = 2;
    const T10_VENDOR_ID: u8 = 1;
    const NON_ROTATING: u16 = 1;
    const UNMAPS_TO_ZEROES: u8 = 0x84;
    const RESOURCE_PROVISIONED: u8 = 1;
    let body = match code {
        SUPPORTED_PAGES => {
            vec![
                SUPPORTED_PAGES,
                SERIAL_NUMBER,
                IDENTIFICATION,
                BLOCK_LIMITS,
                CHARACTERISTICS,
                PROVISIONING,
            ]
        }
        SERIAL_NUMBER => image.serial.unpadded().into(),
        IDENTIFICATION => {
            with_header([ASCII, T10_VENDOR_ID], &[&VENDOR[..], image.serial.unpadded()].concat())
        }
        BLOCK_LIMITS => {
            let granularity = 1u16 << image.physical_block_exponent();
            let longest = MAX_SECTORS * SECTOR / image.sector_size;
            let (optimal, prefetch) = (0, 0);
            let unmap_descriptors = u32::from(can_unmap(image));
            let longest_unmap = unmap_descriptors * MAX_ERASE_BYTES / image.sector_size;
            let lengths = [longest, optimal, prefetch, longest_unmap, unmap_descriptors];
            let lengths = lengths.map(u32::to_be_bytes);
            block_page(&[&[0, 0], &granularity.to_be_bytes(), lengths.as_flattened()])
        }
        CHARACTERISTICS => block_page(&[&NON_ROTATING.to_be_bytes()]),
        PROVISIONING if can_unmap(image) => vec![0, UNMAPS_TO_ZEROES, RESOURCE_PROVISIONED, 0],
        PROVISIONING => vec![0; 4],
        _ => return Err(Sense::INVALID_FIELD),
    };
    Ok(with_header([DIRECT_ACCESS_DEVICE, code], &body))
}

pub fn can_unmap(image: &Image) -> bool {
    !image.read_only && image.can_erase_any_sector()
}

/// Pages and designators both start with two bytes and a length.
fn with_header(kind: [u8; 2], body: &[u8]) -> Vec<u8> {
    let len = u16::try_from(body.len()).expect("no page is long");
    [&kind, &len.to_be_bytes(), body].concat()
}

fn block_page(fields: &[&[u8]]) -> Vec<u8> {
    let mut body = fields.concat();
    body.resize(BLOCK_PAGE_LEN, 0);
    body
}
