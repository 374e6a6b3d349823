//! An SD card's image: a FAT boot partition, then the data partition. Neither root nor a loop
//! device is needed.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};
use mbrman::{BOOT_ACTIVE, BOOT_INACTIVE, CHS, MBR, MBRPartitionEntry};

use crate::host::files::mirror;

const SECTOR: u32 = 512;
/// On erase-block boundaries. The boot partition holds the largest image that can be loaded.
const BOOT: Range<u64> = 4 << 20..260 << 20;
const FAT32: u8 = 0x0c;
const LINUX: u8 = 0x83;

/// Where the data partition begins.
pub const DATA_START: u64 = BOOT.end;

/// Writes all but the data partition, which is the rest of the file. `pad` gives the file's length
/// from the least that it needs.
pub fn write_boot(target: &Path, boot_folder: &Path, pad: fn(u64) -> u64) -> Result<()> {
    let mut card = File::options().read(true).write(true).open(target)?;
    let len = pad(card.metadata()?.len());
    card.set_len(len)?;

    let mut table = MBR::new_from(&mut card, SECTOR, *b"TRSL")?;
    let sectors =
        |bytes: u64| u32::try_from(bytes / u64::from(SECTOR)).context("a card holds at most 2 TiB");
    let partitions = [(BOOT_ACTIVE, FAT32, BOOT), (BOOT_INACTIVE, LINUX, DATA_START..len)];
    for (number, (boot, sys, bytes)) in (1..).zip(partitions) {
        let (starting_lba, sectors) = (sectors(bytes.start)?, sectors(bytes.end - bytes.start)?);
        table[number] = MBRPartitionEntry {
            boot,
            first_chs: CHS::empty(),
            sys,
            last_chs: CHS::empty(),
            starting_lba,
            sectors,
        };
    }
    table.write_into(&mut card)?;
    let boot = boot_partition(boot_folder)
        .with_context(|| format!("cannot write in {}", std::env::temp_dir().display()))?;
    mirror(&boot, 0..BOOT.end - BOOT.start, &card, BOOT.start)?;
    Ok(card.sync_all()?)
}

/// Whether a board has booted from this image, and so may have written to it.
pub fn has_been_used(file: &Path) -> bool {
    // `s_mnt_count` and `s_magic`, in the data partition's superblock.
    let mut superblock = [0; 0x3a];
    let is_read =
        File::open(file).and_then(|card| card.read_exact_at(&mut superblock, BOOT.end + 1024));
    is_read.is_ok() && superblock[0x38..] == [0x53, 0xef] && superblock[0x34..0x36] != [0, 0]
}

fn boot_partition(folder: &Path) -> Result<File> {
    let mut partition = tempfile::tempfile()?;
    partition.set_len(BOOT.end - BOOT.start)?;
    // Larger clusters would be too few for FAT32.
    let options = FormatVolumeOptions::new().fat_type(FatType::Fat32).bytes_per_cluster(2048);
    fatfs::format_volume(&mut partition, options.volume_label(*b"TRESTLE    "))?;
    let volume = FileSystem::new(&mut partition, FsOptions::new())?;
    let mut files = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    files.sort_by_key(fs::DirEntry::file_name);
    for file in files {
        let mut copy = volume.root_dir().create_file(&file.file_name().to_string_lossy())?;
        io::copy(&mut File::open(file.path())?, &mut copy)?;
    }
    volume.unmount()?;
    Ok(partition)
}
