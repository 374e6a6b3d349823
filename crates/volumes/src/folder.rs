//! A folder's volume is an ext4 file system of its own, so its bytes and its files are counted
//! apart from every other's. It has an inode for each block, so it runs out of bytes first.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::{BLOCK, SECTOR};

/// The room in a folder that has no `size`, beside what was imported: 500,000 small files.
pub const DEFAULT_SIZE: u64 = 2 << 30;

/// The file system grows by whole block groups.
const GROUP: u64 = 128 << 20;
/// Of a group, without its inode table, its bitmaps and a margin for ext4's own reserve.
const USABLE_IN_GROUP: u64 = 119 << 20;
pub const JOURNAL_MIB: u64 = 32;
pub const LEAST_JOURNAL_MIB: u64 = 4;
/// For the blocks that map a full folder's files.
const MARGIN: u64 = 16 << 20;

/// The length of a volume that holds `size` bytes of files.
pub fn image_len(size: u64) -> u64 {
    (size + (JOURNAL_MIB << 20) + MARGIN).div_ceil(USABLE_IN_GROUP) * GROUP
}

/// The bytes of a volume that a copy of this folder takes.
pub fn measure(folder: &Path) -> io::Result<u64> {
    let mut linked = std::collections::HashSet::new();
    let mut total = 0;
    for entry in walkdir::WalkDir::new(folder) {
        let entry = entry?;
        let file = entry.metadata()?;
        let len = if file.is_dir() {
            names_len(entry.path())
        } else if file.nlink() > 1 && !linked.insert((file.dev(), file.ino())) {
            continue;
        } else if file.is_file() && file.blocks() * SECTOR < file.len() {
            data_len(entry.path())
        } else {
            Ok(file.len())
        };
        let named = |error| io::Error::other(format!("{}: {error}", entry.path().display()));
        total += len.map_err(named)?.next_multiple_of(BLOCK).max(BLOCK);
    }
    Ok(total)
}

/// A folder's own length depends on its history. Linux leaves its blocks half full at worst.
fn names_len(folder: &Path) -> io::Result<u64> {
    const ENTRY: u64 = 12;
    folder.read_dir()?.map(|entry| Ok(2 * (ENTRY + entry?.file_name().len() as u64))).sum()
}

/// Without its holes. Its count of blocks is too low on a file system that compresses.
fn data_len(file: &Path) -> io::Result<u64> {
    let (file, mut len, mut end) = (File::open(file)?, 0, 0);
    loop {
        let start = match seek(&file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(len),
            start => start?,
        };
        end = seek(&file, SeekFrom::Hole(start))?;
        len += end - start;
    }
}

/// For `mke2fs`, on a file that reads as zeroes. Every choice is made here, so that no machine's
/// `mke2fs.conf` matters. With `meta_bg`, growing moves nothing.
pub fn mke2fs_options(journal_mib: u64) -> Vec<String> {
    options_with(journal_mib, "")
}

/// As [`mke2fs_options`], with `uuid` in place of all that is random.
pub fn repeatable_mke2fs_options(uuid: &str) -> Vec<String> {
    options_with(JOURNAL_MIB, &format!(",hash_seed={uuid} -U {uuid}"))
}

/// `more` goes on from the list after `-E`, of which mke2fs heeds only one.
fn options_with(journal_mib: u64, more: &str) -> Vec<String> {
    let features = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,meta_bg,64bit,\
                    sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum,large_dir";
    let options = format!(
        "-q -F -b {BLOCK} -i {BLOCK} -I 256 -G 16 -m 0 -O {features} -J size={journal_mib} \
         -E nodiscard,assume_storage_prezeroed=1,root_owner=0:0{more}"
    );
    options.split(' ').map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn holes_and_second_names_take_no_blocks() {
        let folder = tempfile::tempdir().unwrap();
        let sparse = File::create(folder.path().join("sparse")).unwrap();
        sparse.write_all_at(&vec![1; 1 << 16], 1 << 30).unwrap();
        fs::hard_link(folder.path().join("sparse"), folder.path().join("linked")).unwrap();
        fs::write(folder.path().join("empty"), "").unwrap();
        assert_eq!(measure(folder.path()).unwrap(), (1 << 16) + 2 * BLOCK);
    }
}
