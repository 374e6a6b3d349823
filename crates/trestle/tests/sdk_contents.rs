//! Made-up SDKs, whose numbers and layout are unlike any release's.

use std::fs;
use std::process::Command;
use vm_config::PhysicalAddress;

use anyhow::Result;
use microkit_rt::Invocations;
use microkit_rt::abi::ASSUMED;
use tempfile::TempDir;
use trestle::build::loader::LoaderImage;
use trestle::host::sdk::{Kernel, Sdk};
use vm_config::{PhysicalRange, RegisterNumbers, SystemRegister};

const LOADER_BASE: u64 = 0x2000_0000;
const KERNEL_BASE: u64 = 0x40_0000;
const VECTORS: usize = 0x1800;
const HEADER: usize = 0x3000;
/// One field further on than in Microkit 2.3.
const ENTRY_FIELD: usize = HEADER + 24;

fn link(folder: &TempDir, name: &str, base: u64, source: &str) {
    let source_file = folder.path().join("source.s");
    fs::write(&source_file, format!(".global _start\n_start:\n{source}\n")).unwrap();
    let mut linker = Command::new("aarch64-linux-gnu-gcc");
    linker.args(["-nostdlib", "-static", "-Wl,--omagic,--build-id=none,--no-warn-rwx-segments"]);
    linker.arg(format!("-Wl,-Ttext={base:#x}")).arg(source_file).arg("-o");
    assert!(linker.arg(folder.path().join("board/b/c/elf").join(name)).status().unwrap().success());
}

/// `change` is made to its header.
fn sdk(version: &str, change: (&str, &str)) -> (TempDir, Result<Kernel>) {
    let folder = tempfile::tempdir().unwrap();
    let write =
        |name, text: &str| fs::write(folder.path().join("board/b/c").join(name), text).unwrap();
    for name in ["elf", "include"] {
        fs::create_dir_all(folder.path().join("board/b/c").join(name)).unwrap();
    }
    fs::write(folder.path().join("VERSION"), version).unwrap();
    fs::create_dir(folder.path().join("bin")).unwrap();
    fs::write(folder.path().join("bin/microkit"), "").unwrap();
    let backwards: Vec<&str> = RegisterNumbers::NAMES.into_iter().rev().collect();
    let mut header = format!("enum {{ first = 99, {} }};\n", backwards.join(", "));
    header.extend(ASSUMED.iter().map(|(name, value)| format!("#define {name} {value}\n")));
    write("include/microkit.h", &header.replace(change.0, change.1));
    let labels = Invocations { resume: 77, ..Invocations::default() };
    write("invocations_all.json", &serde_json::to_string(&labels).unwrap());
    write("platform_gen.json", r#"{ "memory": [{ "start": 2097152, "end": 1073741824 }] }"#);
    link(&folder, "sel4.elf", KERNEL_BASE, "b .");
    let loader =
        format!(".org 8\nloader_data: .quad 0\n.org {VECTORS}\narm_vector_table: .skip 0x800");
    link(&folder, "loader.elf", LOADER_BASE, &loader);
    let kernel = Sdk::at(folder.path().into()).and_then(|sdk| sdk.kernel("b", "c"));
    (folder, kernel)
}

fn image() -> Vec<u8> {
    let mut bytes = vec![0; HEADER + 0x100];
    let words = [
        (8, LOADER_BASE + HEADER as u64),
        (HEADER, 0x5e14_dead_14de_5ead),
        (ENTRY_FIELD, KERNEL_BASE),
    ];
    words.iter().for_each(|&(at, word)| bytes[at..][..8].copy_from_slice(&word.to_le_bytes()));
    bytes
}

#[test]
fn only_versions_whose_holes_are_known_are_taken() {
    let taken = ["2.2.0", "2.3.0", "2.3.1\n", "2.4.0", "2.5.0"]
        .map(|version| sdk(version, ("", "")).1.is_ok());
    assert_eq!(taken, [false, true, true, true, false]);
}

#[test]
fn numbers_and_memory_come_from_the_sdk() {
    let (_folder, kernel) = sdk("2.4.0", ("", ""));
    let kernel = kernel.unwrap();
    let (numbers, memory) = (kernel.numbers().unwrap(), kernel.memory().unwrap());
    let registers = [SystemRegister::TimerDeadline, SystemRegister::Sctlr];
    assert_eq!(
        (registers.map(|it| numbers.registers.of(it)), numbers.invocations.resume),
        ([100, 111], 77)
    );
    assert_eq!(memory.banks, [PhysicalRange { base: PhysicalAddress(2 << 20), size: 1022 << 20 }]);
    assert_eq!((memory.kernel_base.0, memory.loader_base), (KERNEL_BASE, LOADER_BASE));
}

#[test]
fn an_sdk_that_moves_or_lacks_what_the_programs_rely_on_is_refused_by_name() {
    for (from, to, name) in [
        ("BASE_VCPU_CAP 330", "BASE_VCPU_CAP 331", "BASE_VCPU_CAP is 331"),
        ("seL4_VCPUReg_VBAR", "other", "seL4_VCPUReg_VBAR"),
    ] {
        let (_folder, kernel) = sdk("2.4.0", (from, to));
        let error = format!("{:#}", kernel.unwrap().numbers().unwrap_err());
        assert!(error.contains(name), "{error}");
    }
}

#[test]
fn the_traps_go_where_the_loaders_symbols_say_and_only_before_sel4_16() {
    let [old, new] = ["2.3.1", "2.4.0"].map(|version| {
        let (_folder, kernel) = sdk(version, ("", ""));
        LoaderImage::new(image(), &kernel.unwrap()).unwrap().bytes
    });
    assert!(new == image());
    let code = VECTORS + 0x400;
    assert_eq!(old[ENTRY_FIELD..][..8], (LOADER_BASE + code as u64).to_le_bytes());
    assert!(old[code..VECTORS + 0x800].as_chunks().0.contains(&KERNEL_BASE.to_le_bytes()));
    assert!(old[..code] == image()[..code]);
}

#[test]
fn a_folder_with_only_a_version_is_no_sdk() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("VERSION"), "2.4.0").unwrap();
    let error = Sdk::at(folder.path().into()).unwrap_err().to_string();
    assert!(error.ends_with("it has no bin/microkit"), "{error}");
}
