//! Finding out whether an image names other files, which could be any file of the user's.
//!
//! qemu-img cannot be asked: it opens data files and extents before it answers, and it reads a
//! VHD that has a parent as if it had none.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use volumes::{Format, SECTOR, qcow2};

const VMDK_CAPACITY: u64 = 12;
const VMDK_DESCRIPTOR_SECTOR: u64 = 28;
const VMDK_DESCRIPTOR_BYTES: u64 = 20 * SECTOR;
const VHD_TYPE: u64 = 60;
const VHD_DIFFERENCING: u32 = 4;
const VDI_TYPE: u64 = 76;
const VDI_UNDO_OR_DIFFERENCING: [u32; 2] = [3, 4];
const VHDX_REGION_TABLE: u64 = 192 << 10;
const VHDX_TABLE_BYTES: u64 = 64 << 10;
const VHDX_METADATA_REGION: &[u8] =
    b"\x06\xa2\x7c\x8b\x90\x47\x9a\x4b\xb8\xfe\x57\x5f\x05\x0f\x88\x6e";
const VHDX_PARENT_LOCATOR: &[u8] =
    b"\x2d\x5f\xd3\xa8\x0b\xb3\x4d\x45\xab\xf7\xd3\xd8\x48\x34\xab\x0c";

pub fn names_other_files(image: &File, format: Format) -> io::Result<bool> {
    Ok(match format {
        Format::Qcow2 => qcow2::names_other_files(&read(image, 0, SECTOR)?),
        Format::Vmdk => !is_whole_vmdk(image)?,
        Format::Vhdx => vhdx_has_parent(image)?,
        Format::Vhd => {
            field(image, 0)? == *b"conectix"
                && field(image, VHD_TYPE)? == VHD_DIFFERENCING.to_be_bytes()
        }
        Format::Vdi => {
            VDI_UNDO_OR_DIFFERENCING.contains(&u32::from_le_bytes(field(image, VDI_TYPE)?))
        }
        _ => false,
    })
}

fn is_whole_vmdk(image: &File) -> io::Result<bool> {
    // With no capacity of its own, it is read as a list of extents.
    if field(image, 0)? != *b"KDMV" || u64::from_le_bytes(field(image, VMDK_CAPACITY)?) == 0 {
        return Ok(false);
    }
    let text_at = |sector: u64| {
        let bytes = read(image, sector.saturating_mul(SECTOR), VMDK_DESCRIPTOR_BYTES)?;
        let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        io::Result::Ok(String::from_utf8_lossy(text).into_owned())
    };
    let descriptor = text_at(u64::from_le_bytes(field(image, VMDK_DESCRIPTOR_SECTOR)?))?;
    let first_words = descriptor.lines().filter_map(|line| line.split_whitespace().next());
    let extents = first_words.filter(|word| ["RW", "RDONLY", "NOACCESS"].contains(word)).count();
    // qemu-img looks for a parent in sector 1, wherever the descriptor is.
    let has_parent = [descriptor, text_at(1)?].iter().any(|it| it.contains("parentFileNameHint"));
    Ok(extents == 1 && !has_parent)
}

/// Each entry of either table starts with a 16-byte identifier, at a multiple of 16.
fn vhdx_has_parent(image: &File) -> io::Result<bool> {
    let entry_end = |table: u64, id: &[u8]| {
        let index = read(image, table, VHDX_TABLE_BYTES)?.chunks(16).position(|it| it == id);
        io::Result::Ok(index.map(|index| table + 16 * (index as u64 + 1)))
    };
    let Some(offset) = entry_end(VHDX_REGION_TABLE, VHDX_METADATA_REGION)? else {
        return Ok(false);
    };
    Ok(entry_end(u64::from_le_bytes(field(image, offset)?), VHDX_PARENT_LOCATOR)?.is_some())
}

fn field<const LEN: usize>(image: &File, offset: u64) -> io::Result<[u8; LEN]> {
    read(image, offset, LEN as u64)?.try_into().map_err(|_| io::ErrorKind::UnexpectedEof.into())
}

/// Stops at the end of the file.
fn read(mut image: &File, offset: u64, len: u64) -> io::Result<Vec<u8>> {
    if offset >= image.metadata()?.len() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut bytes = Vec::new();
    image.seek(SeekFrom::Start(offset))?;
    image.take(len).read_to_end(&mut bytes)?;
    Ok(bytes)
}
