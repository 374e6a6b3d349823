//! A folder's volume is an ext4 file system of its own, so its bytes and its files are counted
//! apart from every other's. It has an inode for each block, so it runs out of bytes first.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::BLOCK;

/// The room in a folder that has no `size`, beside what was imported: 500,000 small files.
pub const DEFAULT_SIZE: u64 = 2 << 30;

/// The file system grows by whole block groups.
const GROUP: u64 = 128 << 20;
/// Of a group, without its inode table, its bitmaps and a margin for ext4's own reserve.
const USABLE_IN_GROUP: u64 = 119 << 20;
const JOURNAL_MIB: u64 = 32;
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
        let file = entry?.metadata()?;
        if file.is_dir() || file.nlink() == 1 || linked.insert((file.dev(), file.ino())) {
            total += file.len().min(file.blocks() * 512).next_multiple_of(BLOCK).max(BLOCK);
        }
    }
    Ok(total)
}

/// For `mke2fs`, on a file that reads as zeroes. Every choice is made here, so that no machine's
/// `mke2fs.conf` matters. With `meta_bg`, growing moves nothing.
pub fn mke2fs_options() -> Vec<String> {
    options_with("")
}

/// As [`mke2fs_options`], with `uuid` in place of all that is random.
pub fn repeatable_mke2fs_options(uuid: &str) -> Vec<String> {
    options_with(&format!(",hash_seed={uuid} -U {uuid}"))
}

/// `more` goes on from the list after `-E`, of which mke2fs heeds only one.
fn options_with(more: &str) -> Vec<String> {
    let features = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,meta_bg,64bit,\
                    sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum,large_dir";
    // Unless told that they are zeroes, Linux would write all inode tables: a 16th of the volume.
    let options = format!(
        "-q -F -b {BLOCK} -i {BLOCK} -I 256 -G 16 -m 0 -O {features} -J size={JOURNAL_MIB} \
         -E nodiscard,assume_storage_prezeroed=1,root_owner=0:0{more}"
    );
    options.split(' ').map(String::from).collect()
}
