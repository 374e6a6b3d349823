//! The replies to MODE SENSE, which tell a driver that it must flush and whether it may write.

use super::sense::Sense;
use crate::block::Image;

const CACHING_PAGE: u8 = 0x08;
const ALL_PAGES: u8 = 0x3f;
const ALL_SUBPAGES: u8 = 0xff;
const PAGE_LEN: u8 = 20;

// The top two bits of the page's byte choose which values to report.
const CHANGEABLE_VALUES: u8 = 1;
const SAVED_VALUES: u8 = 3;

const WRITE_CACHE_ENABLED: u8 = 0x04;
const SUPPORTS_FUA: u8 = 0x10;
const WRITE_PROTECTED: u8 = 0x80;

/// Each header starts with the length of all that follows. Neither has a block descriptor.
pub fn sense_6(page: u8, subpage: u8, image: &Image) -> Result<Vec<u8>, Sense> {
    Ok([&[3 + PAGE_LEN, 0, device_flags(image), 0][..], &pages(page, subpage)?].concat())
}

pub fn sense_10(page: u8, subpage: u8, image: &Image) -> Result<Vec<u8>, Sense> {
    let header = [0, 6 + PAGE_LEN, 0, device_flags(image), 0, 0, 0, 0];
    Ok([&header[..], &pages(page, subpage)?].concat())
}

fn device_flags(image: &Image) -> u8 {
    SUPPORTS_FUA | if image.read_only { WRITE_PROTECTED } else { 0 }
}

fn pages(page: u8, subpage: u8) -> Result<[u8; PAGE_LEN as usize], Sense> {
    if !matches!((page & ALL_PAGES, subpage), (CACHING_PAGE | ALL_PAGES, 0 | ALL_SUBPAGES)) {
        return Err(Sense::INVALID_FIELD);
    }
    let flags = match page >> 6 {
        CHANGEABLE_VALUES => 0,
        SAVED_VALUES => return Err(Sense::SAVING_UNSUPPORTED),
        _ => WRITE_CACHE_ENABLED,
    };
    let mut caching = [0; PAGE_LEN as usize];
    caching[..3].copy_from_slice(&[CACHING_PAGE, PAGE_LEN - 2, flags]);
    Ok(caching)
}
