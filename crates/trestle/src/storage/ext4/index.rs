//! Laying out a new folder, with the hash tree that lets Linux find a name without reading them all.

use std::os::unix::ffi::OsStrExt;

use anyhow::Result;

use super::BLOCK_LEN;
use super::checksum::Checksum;
use super::directory::{self, Name, ROOM};
use super::superblock::Superblock;

const HALF_MD4: u8 = 1;
/// Of a hash and a block's number, and also of a node's checksum and of the root's description.
const SLOT_LEN: usize = 8;
/// After `.`, `..` and the description.
const IN_ROOT: usize = capacity(2 * 12 + SLOT_LEN);
/// After an unused entry.
const IN_NODE: usize = capacity(8);

const fn capacity(head_len: usize) -> usize {
    (BLOCK_LEN - head_len) / SLOT_LEN - 1
}

/// The least hash under a block, and that block's number in the folder.
type Slot = (u32, u32);

/// A folder's blocks. It has an index if it has more than one. `dots` are `.` and `..`.
pub fn lay_out(
    dots: [&Name; 2],
    names: &[Name],
    hasher: &Hasher,
    seed: Checksum,
) -> Result<Vec<u8>> {
    let all = || dots.into_iter().chain(names);
    if all().map(Name::stored_len).sum::<usize>() <= ROOM {
        return directory::leaf(&all().collect::<Vec<_>>(), seed);
    }
    let mut blocks = vec![0; BLOCK_LEN];
    let mut add = |hash: u32, block: Vec<u8>| -> Result<Slot> {
        blocks.extend_from_slice(&block);
        Ok((hash, (blocks.len() / BLOCK_LEN - 1).try_into()?))
    };
    let mut level = Vec::new();
    for (hash, names) in leaves(names, hasher) {
        level.push(add(hash, directory::leaf(&names, seed)?)?);
    }
    let mut depth = 0;
    while level.len() > IN_ROOT {
        let parents = level.chunks(IN_NODE).map(|slots| {
            add(slots[0].0, node(directory::unused_entry(BLOCK_LEN, 0)?, slots, seed)?)
        });
        (level, depth) = (parents.collect::<Result<_>>()?, depth + 1);
    }
    let mut head = directory::entries(&dots, BLOCK_LEN)?;
    head.extend([0, 0, 0, 0, HALF_MD4, SLOT_LEN.try_into()?, depth, 0]);
    blocks[..BLOCK_LEN].copy_from_slice(&node(head, &level, seed)?);
    Ok(blocks)
}

/// The names for each block, and the least of their hashes.
fn leaves<'a>(names: &'a [Name], hasher: &Hasher) -> Vec<(u32, Vec<&'a Name>)> {
    let mut hashed: Vec<_> = names.iter().map(|it| (hasher.hash(it.name.as_bytes()), it)).collect();
    hashed.sort_by_key(|(hash, _)| *hash);
    let mut leaves: Vec<(u32, Vec<&Name>)> = Vec::new();
    let (mut room, mut previous) = (0, None);
    for (hash, name) in hashed {
        if name.stored_len() > room {
            // The lowest bit says that the block before has names with this hash too.
            leaves.push((hash | u32::from(previous == Some(hash)), Vec::new()));
            room = ROOM;
        }
        leaves.last_mut().expect("there is room only in a leaf").1.push(name);
        (room, previous) = (room - name.stored_len(), Some(hash));
    }
    leaves
}

fn node(mut block: Vec<u8>, slots: &[Slot], seed: Checksum) -> Result<Vec<u8>> {
    // These take the place of the first hash.
    let counts = u32::try_from(capacity(block.len()) | slots.len() << 16)?;
    for (hash, child) in [(counts, slots[0].1)].iter().chain(&slots[1..]) {
        block.extend([hash.to_le_bytes(), child.to_le_bytes()].as_flattened());
    }
    let checksum = seed.and(&block).and(&[0; SLOT_LEN]).0;
    block.resize(BLOCK_LEN - size_of_val(&checksum), 0);
    block.extend(checksum.to_le_bytes());
    Ok(block)
}

/// ext4's "half MD4".
pub struct Hasher {
    seed: [u32; 4],
    /// As C's `char` is on the machine that ran mke2fs.
    is_signed: bool,
}

impl Hasher {
    pub fn of(superblock: &Superblock) -> Self {
        const UNSIGNED: u32 = 2;
        let is_signed = superblock.flags.get() & UNSIGNED == 0;
        Self { seed: superblock.hash_seed.map(Into::into), is_signed }
    }

    fn hash(&self, name: &[u8]) -> u32 {
        /// It would mean the end of the folder.
        const RESERVED: u32 = !1;
        let mut state = self.seed;
        for start in (0..name.len()).step_by(32) {
            let rest = &name[start..];
            let mut words = [u32::from_le_bytes([rest.len().to_le_bytes()[0]; 4]); 8];
            for (word, bytes) in words.iter_mut().zip(rest.chunks(4)) {
                *word = bytes.iter().fold(*word, |word, byte| match self.is_signed {
                    true => (word << 8).wrapping_add_signed(byte.cast_signed().into()),
                    false => word << 8 | u32::from(*byte),
                });
            }
            state = mix(state, &words);
        }
        (state[1] & !1).min(RESERVED - 2)
    }
}

fn mix(state: [u32; 4], words: &[u32; 8]) -> [u32; 4] {
    const ORDER: [[usize; 8]; 3] =
        [[0, 1, 2, 3, 4, 5, 6, 7], [1, 3, 5, 7, 0, 2, 4, 6], [3, 7, 2, 6, 1, 5, 0, 4]];
    const SHIFTS: [[u32; 4]; 3] = [[3, 7, 11, 19], [3, 5, 9, 13], [3, 9, 11, 15]];
    let [mut a, mut b, mut c, mut d] = state;
    for round in 0..3 {
        for step in 0..8 {
            let mixed = match round {
                0 => b & c | !b & d,
                1 => (b & c | b & d | c & d).wrapping_add(0x5a82_7999),
                _ => (b ^ c ^ d).wrapping_add(0x6ed9_eba1),
            };
            let sum = a.wrapping_add(mixed).wrapping_add(words[ORDER[round][step]]);
            (a, b, c, d) = (d, sum.rotate_left(SHIFTS[round][step % 4]), b, c);
        }
    }
    std::array::from_fn(|index| state[index].wrapping_add([a, b, c, d][index]))
}
