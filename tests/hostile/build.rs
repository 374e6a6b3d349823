fn main() {
    println!("cargo::rerun-if-changed=guest.ld");
    let folder = env!("CARGO_MANIFEST_DIR");
    for guest in ["hostile-guest", "register-guest"] {
        println!("cargo::rustc-link-arg-bin={guest}=--script={folder}/guest.ld");
        println!("cargo::rustc-link-arg-bin={guest}=--oformat=binary");
    }
}
