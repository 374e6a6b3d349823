fn main() {
    println!("cargo::rerun-if-changed=guest.ld");
    println!(
        "cargo::rustc-link-arg-bin=hostile-guest=--script={}/guest.ld",
        env!("CARGO_MANIFEST_DIR")
    );
    println!("cargo::rustc-link-arg-bin=hostile-guest=--oformat=binary");
}
