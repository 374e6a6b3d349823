//! An SD card's image: a FAT boot partition, then the data partition. Neither root nor a loop
//! device is needed.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};
use mbrman::{BOOT_ACTIVE, BOOT_INACTIVE, CHS, MBR, MBRPartitionEntry};
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

const SECTOR: u32 = 512;
/// On erase-block boundaries. The boot partition holds the largest image that can be loaded.
const BOOT: Range<u64> = 4 << 20..260 << 20;
const FAT32: u8 = 0x0c;
const LINUX: u8 = 0x83;

/// Replaces `target` whole, or not at all. `pad` gives the image's size from the least that it needs.
pub fn write(target: &Path, boot_folder: &Path, data: &Path, pad: fn(u64) -> u64) -> Result<()> {
    let folder = target.parent().context("the image has no folder")?;
    let mut card = tempfile::NamedTempFile::new_in(folder)
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    let data = File::open(data)?;
    let data_len = data.metadata()?.len();
    card.as_file().set_len(pad(BOOT.end + data_len))?;

    let mut table = MBR::new_from(&mut card, SECTOR, *b"TRSL")?;
    let sectors =
        |bytes: u64| u32::try_from(bytes / u64::from(SECTOR)).context("a card holds at most 2 TiB");
    let partitions =
        [(BOOT_ACTIVE, FAT32, BOOT), (BOOT_INACTIVE, LINUX, BOOT.end..BOOT.end + data_len)];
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
    copy_sparse(&boot_partition(boot_folder)?, 0, card.as_file(), BOOT.start)?;
    copy_sparse(&data, 0, card.as_file(), BOOT.end)?;
    card.as_file().sync_all()?;
    card.as_file().set_permissions(data.metadata()?.permissions())?;
    Ok(card.persist(target).map(drop)?)
}

/// Copies the data partition, as far as it may have grown, to a new file.
pub fn read_data(card: &Path, data: &Path) -> Result<()> {
    let (mut card, data) = (File::open(card)?, File::create(data)?);
    let sectors = MBR::read_from(&mut card, SECTOR)?[2].sectors;
    copy_sparse(&card, BOOT.end, &data, 0)?;
    Ok(data.set_len(u64::from(sectors) * u64::from(SECTOR))?)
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

/// Copies from `start` to the end, skipping holes.
fn copy_sparse(mut from: &File, start: u64, mut to: &File, target: u64) -> Result<()> {
    let mut next = start.cast_signed();
    loop {
        let data = match lseek(from, next, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(()),
            data => data?,
        };
        next = lseek(from, data, Whence::SeekHole)?;
        from.seek(SeekFrom::Start(data.cast_unsigned()))?;
        to.seek(SeekFrom::Start(target + data.cast_unsigned() - start))?;
        io::copy(&mut from.take(next.abs_diff(data)), &mut to)?;
    }
}
