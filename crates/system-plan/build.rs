//! `include_dir` cannot tell cargo that a new device type's file calls for a rebuild.

fn main() {
    println!("cargo::rerun-if-changed=../../images/devices");
}
