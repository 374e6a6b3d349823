/// QEMU's breakpoints match an address in any address space, so each program has addresses of its
/// own, away from those of Microkit's initialiser and of guests' programs.
const BASES: [(&str, u64); 6] = [
    ("components-pd", 0x0a00_0000),
    ("supervisor-pd", 0x0b00_0000),
    ("console-pd", 0x0c00_0000),
    ("tick-pd", 0x0d00_0000),
    ("timer-pd", 0x0e00_0000),
    ("vmm-pd", VMM_BASE),
];
/// A program starts with its entry point, so this is where a supervisor restarts its VMM.
const VMM_BASE: u64 = 0x0f00_0000;

fn main() {
    println!("cargo::rerun-if-changed=link.ld");
    println!("cargo::rustc-env=VMM_ENTRY={VMM_BASE}");
    for (program, base) in BASES {
        println!("cargo::rustc-link-arg-bin={program}=--defsym=PROGRAM_BASE={base:#x}");
    }
    println!("cargo::rustc-link-arg-bins=--script={}/link.ld", env!("CARGO_MANIFEST_DIR"));
}
