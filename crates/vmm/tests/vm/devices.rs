use console_wire::Event;
use fake_guest::manager::managed;
use fake_guest::{Guest, KERNEL, LOAD, RAM, STORE, VIRTIO, psci};
use sel4_virt_sys::module::HYPERCALL_DOORBELL;
use virtio_mmio_front::register::{INTERRUPT_ACK, QUEUE_NOTIFY, STATUS, USED_BUFFER};
use vm_config::GuestRange;
use vm_control::Verb;
use vmm::{Clock, Exit, SystemRegister};

const NOWHERE: u64 = 0x1234_5000;
const VECTORS: u64 = RAM.base.0 + 0x800;
/// The vector for a synchronous exception from EL1.
const HANDLER: u64 = VECTORS + 0x200;

fn with_vectors() -> Guest<'static> {
    let mut guest = Guest::new(1);
    guest.cpu(0).system.insert(SystemRegister::Vbar, VECTORS);
    guest.log();
    guest
}

fn with_virtio() -> Guest<'static> {
    let mut guest = Guest::new(1);
    guest.start_virtio();
    guest.vm.kernel.woken_peers.clear();
    guest
}

#[test]
fn a_bad_access_raises_an_external_abort_in_the_guest() {
    let mut guest = with_vectors();
    let pc = guest.cpu(0).pc();
    guest.access(0, STORE, NOWHERE, 0);
    let cpu = guest.cpu(0);
    assert_eq!((cpu.is_running, cpu.pc()), (true, HANDLER));
    let registers = [SystemRegister::Elr, SystemRegister::Esr].map(|it| cpu.system[&it]);
    assert_eq!(registers, [pc, 0x9600_0450]);
}

#[test]
fn bad_accesses_log_a_bounded_number_of_lines() {
    let mut guest = with_vectors();
    let mut lines = Vec::new();
    for _ in 0..1000 {
        guest.exit(0, Exit::Abort { pc: RAM.base.0, address: NOWHERE, syndrome: LOAD });
        guest.cpu(0).frame.0[vmm::Frame::PC] = RAM.base.0;
        lines.extend(guest.log());
    }
    assert!(lines.len() <= 16 && lines[0].to_string().contains("0x12345000"), "{lines:?}");
}

#[test]
fn a_fault_in_the_fault_handler_stops_the_vm() {
    let mut guest = with_vectors();
    (0..2).for_each(|_| _ = guest.access(0, LOAD, NOWHERE, 0));
    assert_eq!(guest.running(), []);
}

#[test]
fn only_a_service_vm_has_hypercalls() {
    let mut guest = with_vectors();
    guest.exit(0, Exit::Hypercall { pc: RAM.base.0, number: HYPERCALL_DOORBELL });
    assert_eq!(guest.cpu(0).pc(), HANDLER);
}

#[test]
fn kicks_coalesce_and_never_stop_the_vcpu() {
    let mut guest = with_virtio();
    (0..3).for_each(|_| guest.write_virtio(QUEUE_NOTIFY, 0u32));
    assert_eq!((guest.running(), guest.vm.kernel.woken_peers), (vec![0], vec![0]));
}

#[test]
fn a_reset_holds_its_vcpu_until_the_bridge_has_answered() {
    let mut guest = with_virtio();
    guest.write_virtio(STATUS, 0u32);
    assert_eq!(guest.running(), []);
    guest.bridge_answers();
    assert_eq!(guest.running(), [0]);
}

#[test]
fn an_acknowledgement_or_a_reset_withdraws_an_interrupt_that_was_not_taken() {
    for (offset, value) in [(INTERRUPT_ACK, USED_BUFFER), (STATUS, 0)] {
        let mut guest = with_virtio();
        guest.bridge_signals(1);
        assert!(guest.cpu(0).list_register_of(VIRTIO).is_some());
        guest.write_virtio(offset, value);
        assert_eq!(guest.cpu(0).acknowledge(), None);
    }
}

#[test]
fn a_vcpu_can_sleep_after_a_withdrawal() {
    let mut guest = with_virtio();
    guest.bridge_signals(1);
    guest.write_virtio(INTERRUPT_ACK, USED_BUFFER);
    guest.wait_for_interrupt(0);
    assert_eq!(guest.running(), []);
}

#[test]
fn an_interrupt_that_is_not_acknowledged_comes_again() {
    let mut guest = with_virtio();
    guest.bridge_signals(1);
    guest.cpu(0).acknowledge();
    guest.end(0, VIRTIO);
    assert_eq!(guest.cpu(0).acknowledge(), Some(VIRTIO));
}

#[test]
fn a_completion_after_the_acknowledgement_interrupts_again() {
    for completes_again in [false, true] {
        let mut guest = with_virtio();
        guest.bridge_signals(1);
        guest.cpu(0).acknowledge();
        guest.write_virtio(INTERRUPT_ACK, USED_BUFFER);
        guest.bridge_signals(completes_again.into());
        guest.end(0, VIRTIO);
        assert_eq!(guest.cpu(0).acknowledge(), completes_again.then_some(VIRTIO));
    }
}

#[test]
fn the_bridge_is_told_the_page_size_of_each_kernel_with_every_reset() {
    let mut guest = Guest::with(managed(4096, None));
    for (flags, page_bytes) in [(0b100, 16 << 10), (0, 0)] {
        let mut kernel = KERNEL;
        kernel[24] = flags;
        guest.tell(Verb::Unload).unwrap();
        guest.load(0, &kernel).unwrap();
        guest.tell(Verb::StartLoaded).unwrap();
        for _ in 0..2 {
            guest.write_virtio(STATUS, 0u32);
            assert_eq!(guest.machine.link.bridge_end().read().unwrap().page_bytes, page_bytes);
            guest.bridge_answers();
        }
        guest.call(0, [psci::SYSTEM_OFF]);
        guest.wait(10 * guest.vm.kernel.ticks_per_second());
    }
}

#[test]
fn a_guest_that_ignores_its_window_is_told_about_shared_memory_once() {
    let mut config = fake_guest::config(1);
    config.virtio[0].own_window = Some(GuestRange { base: RAM.end(), size: 2 << 20 });
    let mut guest = Guest::with(config);
    guest.start_virtio();
    guest.start_virtio();
    let told = Event::WindowUnused { device: 0 };
    assert_eq!(guest.log(), [Event::Booting, told]);
    assert!(told.to_string().contains("shared_memory"));
}
