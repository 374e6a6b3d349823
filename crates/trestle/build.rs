//! Embeds the workspace's sources, so that the installed tool can build for the board without a
//! checkout, and compiles the plugin that the tool gives to QEMU.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Cargo needs every member of the workspace. The rest of `fuzz` is where corpora collect.
const EMBEDDED: [&str; 10] = [
    "Cargo.toml",
    "Cargo.lock",
    "benches",
    "crates",
    "fuzz/Cargo.toml",
    "fuzz/src",
    "images",
    "service-vm",
    "tests",
    "xtask",
];

fn main() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    let output = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    list_sources(root, &output.join("sources.rs"));
    compile_plugin(root, &output.join("qemu-plugin.so"));
}

fn list_sources(root: &Path, output: &Path) {
    let mut table = String::from("&[\n");
    for top in EMBEDDED.map(|name| root.join(name)) {
        println!("cargo::rerun-if-changed={}", top.display());
        for entry in walkdir::WalkDir::new(top).sort_by_file_name() {
            let path = entry.unwrap().into_path();
            if path.is_file() {
                let name = path.strip_prefix(root).unwrap();
                table += &format!("({name:?}, include_bytes!({path:?})),\n");
            }
        }
    }
    std::fs::write(output, table + "]").unwrap();
}

/// For the compiler's own target, as QEMU links to the system's C library even if the tool is static.
fn compile_plugin(root: &Path, output: &Path) {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap());
    rustc.args(["--edition=2024", "--crate-type=cdylib", "--crate-name=qemu_plugin"]);
    rustc.args(["-O", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"]);
    rustc.current_dir(root).arg("crates/qemu-plugin/src/lib.rs").arg("-o").arg(output);
    assert!(rustc.status().unwrap().success(), "the QEMU plugin did not compile");
}
