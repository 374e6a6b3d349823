//! A block device's `mount`: an ext4 that is made on a blank disk, and checked after a power cut.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::mount::MsFlags;

use crate::children::Children;
use crate::identity::Identity;
use crate::root::mount_new;
use crate::{say, sys};

const BLOCK: u64 = 4096;
/// Is in the disk's last block while its file system is made, so a power cut then does no harm.
const UNFINISHED: [u8; 32] = *b"Trestle is formatting this disk\n";
/// e2fsck's statuses below this mean that the file system is now sound.
const ERRORS_REMAIN: u8 = 4;

/// The device's path.
pub fn find(serial: &str) -> Result<String> {
    let mut disks = fs::read_dir("/sys/block")?.flatten();
    let has_serial = |disk: &fs::DirEntry| {
        fs::read(disk.path().join("serial")).is_ok_and(|found| found == serial.as_bytes())
    };
    let disk =
        disks.find(has_serial).context("the VM has no such disk; see its service VM's log")?;
    Ok(format!("/dev/{}", disk.file_name().display()))
}

/// What is needed of ext4's superblock.
struct Superblock {
    was_cut_off: bool,
    block_bytes: u64,
    blocks: u64,
}

impl Superblock {
    const START: u64 = 1024;
    const MAGIC: u32 = 0xef53;
    const IS_CLEAN: u32 = 1;
    const NEEDS_RECOVERY: u32 = 4;

    fn read(disk: &File) -> Result<Option<Self>> {
        let mut bytes = [0; 1024];
        disk.read_exact_at(&mut bytes, Self::START)?;
        let word = |offset: usize| u32::from_le_bytes(bytes.as_chunks().0[offset / 4]);
        let (magic, state, features) = (word(0x38) & 0xffff, word(0x38) >> 16, word(0x60));
        Ok((magic == Self::MAGIC).then(|| Self {
            was_cut_off: state != Self::IS_CLEAN || features & Self::NEEDS_RECOVERY != 0,
            block_bytes: 1024 << word(0x18).min(6),
            blocks: u64::from(word(0x4)) | u64::from(word(0x150)) << 32,
        }))
    }
}

pub fn mount(
    serial: &str,
    target: &str,
    read_only: bool,
    owner: Option<&Identity>,
    children: &Children,
) -> Result<()> {
    let device = find(serial)?;
    let mut disk = File::options().read(true).write(!read_only).open(&device)?;
    let len = disk.seek(SeekFrom::End(0))?;
    let last_block = (len / BLOCK).checked_sub(1).context("it is too small")?;
    let mut mark = [0; UNFINISHED.len()];
    disk.read_exact_at(&mut mark, last_block * BLOCK)?;
    // In an ext4 that was made elsewhere, the last block may be a file's.
    let is_finished =
        |it: &Superblock| mark != UNFINISHED || it.blocks > last_block * BLOCK / it.block_bytes;
    let superblock = match Superblock::read(&disk)? {
        Some(superblock) if is_finished(&superblock) => superblock,
        _ if read_only => bail!("it has no ext4, and is `read_only`"),
        _ => {
            let mut boot_sectors = [0; 1024];
            disk.read_exact_at(&mut boot_sectors, 0)?;
            let is_ours = mark == UNFINISHED && boot_sectors == [0; _] || is_blank(&device)?;
            ensure!(is_ours, "it is not blank, and has no ext4 at its start; it is left as it is");
            say(format_args!("init: making an ext4 on the blank disk {serial}"));
            format(&disk, (&device, last_block), target, owner, children)?;
            Superblock::read(&disk)?.context("mke2fs has made no file system")?
        }
    };
    drop(disk);
    if read_only {
        return mount_new(&device, target, "ext4", MsFlags::MS_RDONLY, "");
    } else if superblock.was_cut_off {
        say(format_args!("init: checking the disk {serial}, which was not unmounted"));
        let status = children.run(&mut children.built_in_command(&["e2fsck", "-fp", &device]))?;
        ensure!(status < ERRORS_REMAIN, "it has damage that needs `e2fsck {device}` by hand");
    }
    mount_new(&device, target, "ext4", MsFlags::MS_NOATIME, "errors=remount-ro")?;
    // The last block stays outside, so no file's data can look like the mark.
    let room = last_block * BLOCK / superblock.block_bytes;
    if room > superblock.blocks
        && let Err(error) = sys::grow_ext4(target, room)
    {
        say(format_args!("init: the ext4 on {serial} cannot grow to fill the disk: {error}"));
    }
    Ok(())
}

/// Reads all of it, as a disk without a file system can have data anywhere.
fn is_blank(device: &str) -> Result<bool> {
    const CHUNK: usize = 1 << 20;
    let mut reader = BufReader::with_capacity(CHUNK, File::open(device)?);
    loop {
        let chunk = reader.fill_buf()?;
        let (words, len) = (chunk.as_chunks().0.iter(), chunk.len());
        if words.fold(0, |bits, word| bits | u128::from_ne_bytes(*word)) != 0 {
            return Ok(false);
        } else if len == 0 {
            return Ok(true);
        }
        reader.consume(len);
    }
}

/// As with a container engine's volume, it starts as a copy of the folder that it will hide.
fn format(
    disk: &File,
    (device, last_block): (&str, u64),
    target: &str,
    owner: Option<&Identity>,
    children: &Children,
) -> Result<()> {
    let set_mark = |mark: &[u8]| disk.write_all_at(mark, last_block * BLOCK).and(disk.sync_all());
    set_mark(&UNFINISHED)?;
    if !Path::new(target).exists() {
        fs::create_dir_all(target)?;
        nix::unistd::chown(target, owner.map(|it| it.user), owner.map(|it| it.group))?;
    }
    let (folder, blocks) = (fs::metadata(target)?, last_block.to_string());
    let options = format!(
        "nodiscard,assume_storage_prezeroed=1,root_owner={}:{},root_perms={:o}",
        folder.uid(),
        folder.gid(),
        folder.permissions().mode() & 0o7777
    );
    let arguments =
        ["-qF", "-text4", "-b4096", "-m0", "-E", &options, "-d", target, device, &blocks];
    let mut mke2fs = children.borrowed_command("/usr/sbin/mke2fs", &arguments);
    mke2fs.env("MKE2FS_CONFIG", children.built_in_path("/etc/mke2fs.conf"));
    children.succeed(mke2fs, &["mke2fs"])?;
    Ok(set_mark(&[0; UNFINISHED.len()])?)
}
