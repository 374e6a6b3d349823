//! Mounts an SD card's data partition, grown to fill the card. Each step can be cut short by a
//! loss of power, and the next boot finishes it.
#![expect(unsafe_code, reason = "two ioctls")]

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::mount::{MsFlags, mount};

const SECTOR: u64 = 512;
const BLOCK: u64 = 4096;
/// Offsets in the master boot record. The data partition is the second.
const DATA_ENTRY: usize = 446 + 16;
const LATER_ENTRIES: std::ops::Range<usize> = DATA_ENTRY + 16..510;
const CARD_LIMIT: Duration = Duration::from_secs(30);

nix::ioctl_none!(reread_partitions, 0x12, 95);
nix::ioctl_write_ptr!(resize_ext4, b'f', 16, u64);

fn main() -> Result<()> {
    let [_, card, target] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: trestle-card CARD FOLDER")
    };
    let (partition, begun) = (format!("{card}p2"), Instant::now());
    while !Path::new(&partition).exists() {
        ensure!(begun.elapsed() < CARD_LIMIT, "{partition} did not appear");
        std::thread::sleep(Duration::from_millis(10));
    }
    grow_partition(card).context("cannot grow the data partition")?;
    let blocks = File::open(&partition)?.seek(SeekFrom::End(0))? / BLOCK;
    std::fs::create_dir_all(target)?;
    mount(
        Some(partition.as_str()),
        target.as_str(),
        Some("ext4"),
        MsFlags::MS_NOATIME | MsFlags::MS_LAZYTIME,
        None::<&str>,
    )
    .with_context(|| format!("cannot mount {partition}"))?;
    // SAFETY: the descriptor is open, and the kernel reads one u64.
    unsafe { resize_ext4(File::open(target)?.as_raw_fd(), &blocks) }
        .context("cannot grow its file system")?;
    Ok(())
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
    // SAFETY: the descriptor is open, and there is no argument.
    unsafe { reread_partitions(card.as_raw_fd()) }?;
    Ok(())
}
