//! Lets ext4 zero a whole unwritten extent at once, which `trestle-block` asks for before a first
//! write. It takes effect only with the mount option `dioread_lock`.

use std::fs;

/// ext4's longest extent.
const LIMIT_KIB: u32 = 128 << 10;

/// A disk without a command for zeroing would be sent every byte. A failure only costs speed.
pub fn allow_if_fast(device: &str) {
    let name = device.trim_start_matches("/dev/");
    let longest = fs::read_to_string(format!("/sys/block/{name}/queue/write_zeroes_max_bytes"));
    if longest.is_ok_and(|bytes| bytes.trim() != "0") {
        let setting = format!("/sys/fs/ext4/{name}/extent_max_zeroout_kb");
        _ = fs::write(&setting, LIMIT_KIB.to_string())
            .inspect_err(|error| eprintln!("cannot write {setting}: {error}"));
    }
}
