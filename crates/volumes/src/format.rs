//! Telling an image's format from its first bytes.

use std::fmt;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::SECTOR;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Raw,
    Qcow2,
    Vmdk,
    Vhdx,
    Vhd,
    Vdi,
    Xz,
    Gzip,
    Zstd,
    Bzip2,
    Zip,
}

const VHD_COOKIE: &[u8] = b"conectix";

/// Each with its offset.
const SIGNATURES: [(Format, usize, &[u8]); 12] = [
    (Format::Qcow2, 0, &crate::qcow2::MAGIC),
    (Format::Vmdk, 0, b"KDMV"),
    (Format::Vmdk, 0, b"COWD"),
    (Format::Vmdk, 0, b"# Disk DescriptorFile"),
    (Format::Vhdx, 0, b"vhdxfile"),
    (Format::Vhd, 0, VHD_COOKIE),
    (Format::Vdi, 64, b"\x7f\x10\xda\xbe"),
    (Format::Xz, 0, b"\xfd7zXZ\0"),
    (Format::Gzip, 0, b"\x1f\x8b\x08"),
    (Format::Zstd, 0, b"\x28\xb5\x2f\xfd"),
    (Format::Bzip2, 4, b"1AY&SY"),
    (Format::Zip, 0, b"PK\x03\x04"),
];

const ENDINGS: [(Format, &str); 12] = [
    (Format::Raw, "raw"),
    (Format::Qcow2, "qcow2"),
    (Format::Vmdk, "vmdk"),
    (Format::Vhdx, "vhdx"),
    (Format::Vhd, "vhd"),
    (Format::Vdi, "vdi"),
    (Format::Xz, "xz"),
    (Format::Gzip, "gz"),
    (Format::Zstd, "zst"),
    (Format::Zstd, "zstd"),
    (Format::Bzip2, "bz2"),
    (Format::Zip, "zip"),
];

impl Format {
    /// For a file that a person has brought. One named `*.raw` is taken at its word, as a guest
    /// may have written any bytes at the start of a disk.
    pub fn of_file(path: &Path) -> io::Result<Self> {
        Self::of_file_named(path, &File::open(path)?)
    }

    pub fn of_file_named(name: &Path, file: &File) -> io::Result<Self> {
        let len = file.metadata()?.len();
        let mut sector = vec![0; len.min(SECTOR) as usize];
        file.read_exact_at(&mut sector, 0)?;
        let by_start = Self::of(name, &sector);
        // A fixed VHD is a raw disk and then a footer.
        file.read_exact_at(&mut sector, len.saturating_sub(SECTOR))?;
        Ok(match (Self::of_ending(name), by_start) {
            (Some(Self::Raw), _) => Self::Raw,
            (Some(Self::Vhd), _) | (_, Self::Raw) if sector.starts_with(VHD_COOKIE) => Self::Vhd,
            _ => by_start,
        })
    }

    /// This cannot tell a fixed VHD from a raw disk.
    pub fn of(name: &Path, start: &[u8]) -> Self {
        if Self::of_ending(name) == Some(Self::Raw) {
            return Self::Raw;
        }
        // A skippable frame, such as pzstd writes first.
        if let [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] = start {
            return Self::Zstd;
        }
        let is_at =
            |offset, bytes| start.get(offset..).is_some_and(|it: &[u8]| it.starts_with(bytes));
        let found = SIGNATURES.into_iter().find(|&(_, offset, bytes)| is_at(offset, bytes));
        found.map_or(Self::Raw, |(format, ..)| format)
    }

    /// What a name promises. `.img` promises nothing.
    pub fn of_ending(name: &Path) -> Option<Self> {
        let ending = name.extension()?;
        let found = ENDINGS.into_iter().find(|(_, known)| ending.eq_ignore_ascii_case(known));
        found.map(|(format, _)| format)
    }

    pub fn is_compression(self) -> bool {
        matches!(self, Self::Xz | Self::Gzip | Self::Zstd | Self::Bzip2 | Self::Zip)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
            Self::Vmdk => "VMDK",
            Self::Vhdx => "VHDX",
            Self::Vhd => "VHD",
            Self::Vdi => "VDI",
            Self::Xz => "xz",
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Bzip2 => "bzip2",
            Self::Zip => "zip",
        })
    }
}
