//! Embeds the workspace's sources, so that the installed tool can build for the board without a
//! checkout.

use std::path::Path;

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
    let output = Path::new(&std::env::var_os("OUT_DIR").unwrap()).join("sources.rs");
    std::fs::write(output, table + "]").unwrap();
}
