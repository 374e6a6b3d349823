//! The only files that a system file is let near.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use toml::de::{DeTable, DeValue};

/// Keys of a VM, and of a device, whose paths are inside a VM and are never opened here.
const VM_KEYS: [&str; 3] = ["cmdline", "services", "startup"];
const DEVICE_KEYS: [&str; 4] = ["command", "device_files", "mount", "source"];
const PUBLIC_KEY: &str = "-----BEGIN PUBLIC KEY-----
MCowBQYDK2VwAyEAWGZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmZmY=
-----END PUBLIC KEY-----";

pub fn path() -> PathBuf {
    // A static would never be dropped, and so never removed.
    thread_local!(static FOLDER: TempDir = create());
    FOLDER.with(|folder| folder.path().into())
}

/// It holds what the seeds name.
fn create() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    ["debian", "share"].iter().for_each(|name| fs::create_dir(folder.path().join(name)).unwrap());
    let files: [(&[&str], &[u8]); 5] = [
        (&["program.elf"], &microkit_program()),
        (&["Image", "debian/vmlinuz", "debian/u-boot.bin"], &fake_guest::KERNEL),
        (&["initrd.img", "debian/initrd.img", "debian/debian.img"], &[0; 512]),
        (&["key.pub", "listen.conf"], b"ssh-ed25519 AAAA"),
        (&["key.pem", "release.key.pub"], PUBLIC_KEY.as_bytes()),
    ];
    for (names, bytes) in files {
        names.iter().for_each(|name| fs::write(folder.path().join(name), bytes).unwrap());
    }
    folder
}

/// An AArch64 ELF file with nothing but the symbols `microkit_name`, `a` and `b`.
fn microkit_program() -> Vec<u8> {
    let magic = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    let header = [magic, 0, 1 << 32 | 183 << 16 | 2, 0, 0, 64, 64 << 32, 2 << 32 | 64 << 16];
    let symbol_section = [2 << 32, 0, 0, 192, 72, 1, 0, 24];
    let name_section = [3 << 32, 0, 0, 264, 18, 0, 0, 0];
    let symbols = [0, 0, 0, 14, 0, 0, 16, 0, 0];
    let words = [&header[..], &symbol_section, &name_section, &symbols].concat();
    words.into_iter().flat_map(u64::to_le_bytes).chain(*b"microkit_name\0a\0b\0").collect()
}

/// False if any value could be a path that leaves the folder. What is not TOML names no file.
pub fn is_confined(text: &str) -> bool {
    DeTable::parse(text)
        .map_or(true, |table| stays_inside(&DeValue::Table(table.into_inner()), &[]))
}

fn stays_inside(value: &DeValue, keys: &[&str]) -> bool {
    match (value, keys) {
        (_, ["vm" | "service", _, key]) if VM_KEYS.contains(key) => true,
        (_, ["vm", _, "device", key]) if DEVICE_KEYS.contains(key) => true,
        (DeValue::String(text), _) => !text.starts_with('/') && !text.contains(".."),
        // serde would take an array for a table, with the values in the order of its fields.
        (DeValue::Array(items), ["vm", _, "device"]) => items.iter().all(|item| {
            stays_inside(item.get_ref(), if item.get_ref().is_table() { keys } else { &[""] })
        }),
        (DeValue::Array(items), _) => items.iter().all(|item| stays_inside(item.get_ref(), &[""])),
        (DeValue::Table(table), _) => table
            .iter()
            .all(|(key, value)| stays_inside(value.get_ref(), &[keys, &[key.get_ref()]].concat())),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_out_of_the_folder_is_noticed_however_it_is_written() {
        for text in [
            "vm.a.kernel = '/a'",
            r#"vm.a.kernel = "\u002e./a""#,
            "vm.cmdline.firmware.cmdline = '/a'",
            "vm.a.device = [{ files = { '/a' = 'b/../../c' } }]",
            "vm = [{ a = { cmdline = '/a' } }]",
        ] {
            assert!(!is_confined(text), "{text}");
        }
    }

    #[test]
    fn a_path_inside_a_vm_is_let_through() {
        assert!(is_confined("vm.a = { files = { '/a' = 'b' }, device = [{ mount = '/a' }] }"));
    }
}
