//! The hash tree of Linux's dm-verity: format 1, with SHA-256, 4 KiB blocks and no salt.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use service_manifest::Verity;
use sha2::{Digest, Sha256};

const BLOCK: usize = 4096;
const BLOCK_BYTES: u64 = BLOCK as u64;
const HASHES_IN_BLOCK: usize = BLOCK / 32;

/// How many blocks each level has, from the one that hashes the data. The file has that one last.
fn levels(data_bytes: u64) -> Vec<u64> {
    let above = |&blocks: &u64| (blocks > 1).then(|| blocks.div_ceil(HASHES_IN_BLOCK as u64));
    std::iter::successors(Some(data_bytes / BLOCK_BYTES), above).skip(1).collect()
}

/// Of the data and the tree together.
pub fn sealed_len(data_bytes: u64) -> u64 {
    data_bytes + levels(data_bytes).iter().sum::<u64>() * BLOCK_BYTES
}

/// Writes the tree after the first `data_bytes` of `file`, which are whole blocks.
pub fn seal(file: &File, data_bytes: u64) -> io::Result<Verity> {
    let (mut below, mut end) = (0..data_bytes, sealed_len(data_bytes));
    let mut buffer = vec![0; HASHES_IN_BLOCK * BLOCK];
    // Most of a small root is zeroes.
    let (zeroes, hash_of_zeroes) = ([0; BLOCK], Sha256::digest([0; BLOCK]));
    let hash = |block: &[u8]| if block == zeroes { hash_of_zeroes } else { Sha256::digest(block) };
    for blocks in levels(data_bytes) {
        let level = end - blocks * BLOCK_BYTES..end;
        let places = level.clone().step_by(BLOCK);
        for (start, place) in below.clone().step_by(buffer.len()).zip(places) {
            let len = buffer.len().min((below.end - start).try_into().unwrap_or(usize::MAX));
            file.read_exact_at(&mut buffer[..len], start)?;
            let mut hashes: Vec<u8> = buffer[..len].chunks(BLOCK).flat_map(hash).collect();
            hashes.resize(BLOCK, 0);
            file.write_all_at(&hashes, place)?;
        }
        (end, below) = (level.start, level);
    }
    file.read_exact_at(&mut buffer[..BLOCK], below.start)?;
    Ok(Verity { data_bytes, hash: crate::sha256(&buffer[..BLOCK]) })
}
