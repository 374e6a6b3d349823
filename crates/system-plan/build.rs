//! Embeds `images/devices`, so that a new device type needs nothing but its file there.

use std::path::Path;

fn main() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    let folder = root.join("images/devices");
    println!("cargo::rerun-if-changed={}", folder.display());
    let mut table = String::from("&[\n");
    for entry in walkdir::WalkDir::new(&folder).sort_by_file_name() {
        let path = entry.unwrap().into_path();
        if path.is_file() {
            let name = path.strip_prefix(&folder).unwrap();
            table += &format!("({name:?}, include_str!({path:?})),\n");
        }
    }
    let output = Path::new(&std::env::var_os("OUT_DIR").unwrap()).join("devices.rs");
    std::fs::write(output, table + "]").unwrap();
}
