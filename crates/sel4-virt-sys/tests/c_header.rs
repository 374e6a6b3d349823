use std::mem::offset_of;
use std::process::Command;

use sel4_virt_sys::EventPage;
use sel4_virt_sys::module::*;

#[test]
fn the_modules_header_agrees_with_this_crate() {
    let expected = [
        ("SEL4_VIRT_KICKS_RAISED", KICKS_RAISED.to_string()),
        ("SEL4_VIRT_KICKS_TAKEN", KICKS_TAKEN.to_string()),
        ("SEL4_VIRT_CALLS_RAISED", CALLS_RAISED.to_string()),
        ("SEL4_VIRT_CALLS_TAKEN", CALLS_TAKEN.to_string()),
        ("SEL4_VIRT_HYPERCALL_DOORBELL", HYPERCALL_DOORBELL.to_string()),
        ("SEL4_VIRT_HYPERCALL_WAIT", HYPERCALL_WAIT.to_string()),
        ("SEL4_VIRT_INTERRUPTS_RAISED", offset_of!(EventPage, raised).to_string()),
        ("SEL4_VIRT_INTERRUPTS_TAKEN", offset_of!(EventPage, taken).to_string()),
        ("SEL4_VIRT_INTERRUPTS_FINISHED", offset_of!(EventPage, finished).to_string()),
        ("SEL4_VIRT_POLLING", offset_of!(EventPage, polling).to_string()),
        ("SEL4_VIRT_HAS_IDLED", offset_of!(EventPage, has_idled).to_string()),
        ("SEL4_VIRT_WAKE_AT", offset_of!(EventPage, wake_at).to_string()),
        ("SEL4_VIRT_GUEST_IS_BUSY", GUEST_IS_BUSY.to_string()),
        ("SEL4_VIRT_WATCHING", WATCHING.to_string()),
        ("_IOC_TYPE(SEL4_VIRT_SET_RING)", IOCTL_TYPE.to_string()),
        ("_IOC_NR(SEL4_VIRT_SET_RING)", IOCTL_SET_RING.to_string()),
        ("SEL4_VIRT_WRAP_IMAGE", format!("_IO({IOCTL_TYPE}, {IOCTL_WRAP_IMAGE})")),
        ("sizeof(struct sel4_virt_ring)", size_of::<WatchedRing>().to_string()),
        (
            "__builtin_offsetof(struct sel4_virt_ring, available_event)",
            offset_of!(WatchedRing, available_event).to_string(),
        ),
        ("_IOC_TYPE(SEL4_VIRT_BIND_KICK)", IOCTL_TYPE.to_string()),
        ("_IOC_TYPE(SEL4_VIRT_BIND_CALL)", IOCTL_TYPE.to_string()),
        ("_IOC_NR(SEL4_VIRT_BIND_KICK)", IOCTL_BIND_KICK.to_string()),
        ("_IOC_NR(SEL4_VIRT_BIND_CALL)", IOCTL_BIND_CALL.to_string()),
        ("sizeof(struct sel4_virt_binding)", size_of::<Binding>().to_string()),
        (
            "__builtin_offsetof(struct sel4_virt_binding, eventfd)",
            offset_of!(Binding, eventfd).to_string(),
        ),
    ];
    let checks = expected.map(|(c, rust)| format!("_Static_assert({c} == {rust}, \"{c}\");\n"));
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&source, checks.concat()).unwrap();
    let header = concat!(env!("CARGO_MANIFEST_DIR"), "/../../service-vm/module/sel4_virt.h");
    let mut compiler = Command::new("cc");
    compiler.args(["-Wall", "-Werror", "-fsyntax-only", "-include", header]).arg(source.path());
    let output = compiler.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
