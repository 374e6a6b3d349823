//! An SD card's image: a FAT boot partition, then the data partition. Neither root nor a loop
//! device is needed.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};
use mbrman::{BOOT_ACTIVE, BOOT_INACTIVE, CHS, MBR, MBRPartitionEntry};
use rsa::RsaPrivateKey;
use slots::keys;

use super::boot_files::BootFiles;
use crate::host::cache::remove_folder;
use crate::host::files::{mirror, write};

const SECTOR: u32 = 512;
/// On erase-block boundaries. The boot partition holds the largest image that can be loaded.
const BOOT: Range<u64> = 4 << 20..260 << 20;
/// For the firmware and U-Boot, which take half of it.
const SIGNED_IMAGE_BYTES: u64 = 6 << 20;
const FAT32: u8 = 0x0c;
const LINUX: u8 = 0x83;

/// Where the data partition begins.
pub const DATA_START: u64 = BOOT.end;

/// Writes all but the data partition, which is the rest of the file. `pad` gives the file's length
/// from the least that it needs. Any system slots stay as they are.
pub fn write_boot(target: &Path, boot: &BootFiles, pad: fn(u64) -> u64) -> Result<()> {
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
    let files = file_system(boot)
        .with_context(|| format!("cannot write in {}", std::env::temp_dir().display()))?;
    mirror(&files, 0..files.metadata()?.len(), &card, BOOT.start)?;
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

/// All of the boot partition of a card with system slots.
pub fn boot_partition(boot: &BootFiles, target: &File) -> Result<()> {
    let first_system = boot.first_system.as_ref().context("the system has no slots")?;
    let card = slots::Medium(tempfile::tempfile()?);
    card.0.set_len(BOOT.end)?;
    card.start_with(first_system)?;
    mirror(&file_system(boot)?, 0..slots::FIRST_BYTE - BOOT.start, &card.0, BOOT.start)?;
    target.set_len(BOOT.end - BOOT.start)?;
    Ok(mirror(&card.0, BOOT, target, 0)?)
}

/// Replaces the boot files with what a Pi's boot ROM can verify: one image of them all, and its
/// signature in the format of `rpi-eeprom-digest`.
pub fn sign_for_rom(boot: &BootFiles, key: &RsaPrivateKey) -> Result<()> {
    let mut image = Vec::new();
    let mut packed = fat(&boot.folder, SIGNED_IMAGE_BYTES, FormatVolumeOptions::new())?;
    packed.rewind().and_then(|()| packed.read_to_end(&mut image))?;
    let signature =
        String::from_iter(keys::sign(key, &image)?.iter().map(|byte| format!("{byte:02x}")));
    let digest = format!("{}\nts: 0\nrsa2048: {signature}\n", slots::sha256(&image));
    remove_folder(&boot.folder)?;
    fs::create_dir(&boot.folder)?;
    // With signed boot off, `config.txt` leads to the same image, unchecked.
    let files = [
        ("boot.img", image),
        ("boot.sig", digest.into()),
        ("config.txt", "boot_ramdisk=1\n".into()),
    ];
    files.iter().try_for_each(|(name, bytes)| write(boot.folder.join(name), bytes))
}

/// With system slots, it ends where they begin.
fn file_system(boot: &BootFiles) -> Result<File> {
    // Larger clusters would be too few for FAT32.
    let (end, cluster_bytes) =
        if boot.first_system.is_some() { (slots::FIRST_BYTE, 512) } else { (BOOT.end, 2048) };
    let options =
        FormatVolumeOptions::new().fat_type(FatType::Fat32).bytes_per_cluster(cluster_bytes);
    fat(&boot.folder, end - BOOT.start, options)
}

fn fat(folder: &Path, len: u64, options: FormatVolumeOptions) -> Result<File> {
    let mut partition = tempfile::tempfile()?;
    partition.set_len(len)?;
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
