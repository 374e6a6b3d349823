//! Mounts the data disk, grown to fill its medium, and readies its catalog. Each step can be cut
//! short by a loss of power, and the next boot finishes it.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::mount::{MountFlags, mount};
use service_manifest::{DATA_DIRECTORY, VOLUME_MANIFEST};
use store::{Store, sys, zeroing};
use volumes::{BLOCK, Declared, SECTOR};

/// Offsets in the master boot record. The data partition is the second.
const DATA_ENTRY: usize = 446 + 16;
const LATER_ENTRIES: std::ops::Range<usize> = DATA_ENTRY + 16..510;
const CARD_LIMIT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    // An SD card can take seconds over an erasure, and every guest's I/O would wait.
    let (device, options) = match &arguments[..] {
        [kind, disk] if kind == "disk" => (disk.clone(), c"discard,dioread_lock"),
        [kind, card] if kind == "card" => (data_partition(card)?, c""),
        _ => bail!("usage: trestle-disk disk|card DEVICE"),
    };
    let blocks = File::open(&device)?.seek(SeekFrom::End(0))? / BLOCK;
    fs::create_dir_all(DATA_DIRECTORY)?;
    mount(&device, DATA_DIRECTORY, "ext4", MountFlags::NOATIME | MountFlags::LAZYTIME, options)
        .with_context(|| format!("cannot mount {device}"))?;
    zeroing::allow_if_fast(&device);
    sys::resize_ext4(DATA_DIRECTORY.as_ref(), blocks).context("cannot grow its file system")?;

    let system: Vec<Declared> = serde_json::from_slice(&fs::read(VOLUME_MANIFEST)?)?;
    match Store::default().begin(&system) {
        Ok(notices) => notices.iter().for_each(store::say),
        // The service VM still starts, so that a person can reach it. Its disks and folders fail.
        Err(error) => store::say(format_args!("trestle-disk: {error:#}")),
    }
    Ok(())
}

fn data_partition(card: &str) -> Result<String> {
    let (partition, begun) = (format!("{card}p2"), Instant::now());
    while !Path::new(&partition).exists() {
        ensure!(begun.elapsed() < CARD_LIMIT, "{partition} did not appear");
        std::thread::sleep(Duration::from_millis(10));
    }
    grow_partition(card).context("cannot grow the data partition")?;
    Ok(partition)
}

fn grow_partition(card: &str) -> Result<()> {
    let mut card = File::options().read(true).write(true).open(card)?;
    let mut record = [0; 512];
    card.read_exact_at(&mut record, 0)?;
    let [start, len] =
        [2, 3].map(|word| u32::from_le_bytes(record[DATA_ENTRY..].as_chunks().0[word]));
    let end = u32::try_from(card.seek(SeekFrom::End(0))? / SECTOR).unwrap_or(u32::MAX);
    let room = end.saturating_sub(start);
    // A user who has added a partition has other plans for the space.
    if room <= len || record[LATER_ENTRIES].iter().any(|&byte| byte != 0) {
        return Ok(());
    }
    card.write_all_at(&room.to_le_bytes(), DATA_ENTRY as u64 + 12)?;
    card.sync_all()?;
    Ok(sys::reread_partitions(&card)?)
}
