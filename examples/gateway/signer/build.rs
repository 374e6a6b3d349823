fn main() {
    // The Microkit tool wants segments that start on page boundaries.
    println!("cargo::rustc-link-arg-bins=-zseparate-loadable-segments");
    println!("cargo::rustc-link-arg-bins=-zmax-page-size=4096");
}
