use std::sync::atomic::Ordering::Relaxed;

use fake_guest::{CLIENT, Guest, RAM, TICKS_PER_SECOND, TIMER};
use sel4_virt_sys::module::{HYPERCALL_DOORBELL, HYPERCALL_WAIT};
use vm_config::Line;
use vmm::{Exit, Notifications};

const UPCALL: u16 = Line::Upcall.number() as u16;

fn service() -> Guest<'static> {
    let mut service = Guest::service();
    service.write_gic(0, fake_guest::gicd::CONTROL, 1);
    [UPCALL, TIMER].into_iter().for_each(|id| service.enable(0, id));
    service.vm.kernel.unmasked_passthrough.clear();
    service.machine.events.wake_at.store(u64::MAX, Relaxed);
    service
}

fn hypercall(service: &mut Guest, number: u64) {
    service.exit(0, Exit::Hypercall { pc: RAM.base.0, number });
}

fn kick(service: &mut Guest) {
    service.machine.served.front_end().raise(1);
    service.vm.handle_notifications(Notifications { peers: 1 << CLIENT, ..Default::default() });
}

/// Does what the module does with the device interrupts that are pending.
fn handle_interrupts(service: &Guest) {
    let page = &service.machine.events;
    [&page.taken, &page.finished]
        .iter()
        .for_each(|word| word.store(page.raised.load(Relaxed), Relaxed));
}

fn tick(service: &mut Guest) -> Vec<u16> {
    service.fire_timer(0);
    service.drain(0)
}

#[test]
fn until_it_polls_a_kick_is_an_interrupt_and_a_call_a_doorbell() {
    let mut service = service();
    kick(&mut service);
    assert_eq!(service.drain(0), [UPCALL]);
    service.machine.served.bridge_end().raise(1);
    hypercall(&mut service, HYPERCALL_DOORBELL);
    assert_eq!(
        (service.cpu(0).pc(), &service.vm.kernel.woken_peers[..]),
        (RAM.base.0 + 4, &[CLIENT][..])
    );
}

#[test]
fn a_kick_ends_a_wait_with_no_interrupt_and_a_pending_one_prevents_it() {
    let mut service = service();
    hypercall(&mut service, HYPERCALL_WAIT);
    assert_eq!(service.running(), []);
    kick(&mut service);
    assert_eq!(
        (service.running(), service.cpu(0).pc(), service.drain(0)),
        (vec![0], RAM.base.0 + 4, vec![])
    );
    hypercall(&mut service, HYPERCALL_WAIT);
    assert_eq!(service.running(), [0]);
}

#[test]
fn a_wait_ends_at_the_time_that_the_vm_has_named() {
    let mut service = service();
    service.machine.events.wake_at.store(500, Relaxed);
    hypercall(&mut service, HYPERCALL_WAIT);
    service.advance_to(499);
    assert_eq!(service.running(), []);
    service.advance_to(500);
    assert_eq!((service.running(), service.cpu(0).pc()), (vec![0], RAM.base.0 + 4));
}

#[test]
fn a_vm_too_busy_to_poll_is_interrupted_and_later_may_poll_again() {
    let mut service = service();
    hypercall(&mut service, HYPERCALL_WAIT);
    kick(&mut service);
    assert_eq!(tick(&mut service), [TIMER]);
    assert!(tick(&mut service).contains(&UPCALL));
    let polling: Vec<u32> = (0..15)
        .map(|_| (tick(&mut service), service.machine.events.polling.load(Relaxed)).1)
        .collect();
    assert_eq!(polling, [vec![0; 14], vec![1]].concat());
}

#[test]
fn a_vm_that_spins_goes_on_polling_and_is_interrupted_if_it_gets_busy_while_it_watches() {
    let mut service = service();
    hypercall(&mut service, HYPERCALL_WAIT);
    kick(&mut service);
    let link = service.machine.served.bridge_end();
    link.take();
    link.set_watching(true);
    for _ in 0..5 {
        service.machine.events.has_idled.store(1, Relaxed);
        assert_eq!(tick(&mut service), [TIMER]);
    }
    assert!(tick(&mut service).contains(&UPCALL));
}

#[test]
fn a_kick_wakes_no_service_vm_that_is_watching() {
    for (is_watching, wakes) in [(false, 1), (true, 0)] {
        let mut guest = Guest::new(1);
        guest.start_virtio();
        guest.vm.kernel.woken_peers.clear();
        guest.machine.link.bridge_end().set_watching(is_watching);
        guest.write_virtio(virtio_mmio_front::register::QUEUE_NOTIFY, 0u32);
        assert_eq!(guest.machine.link.bridge_end().take(), 1);
        assert_eq!(guest.vm.kernel.woken_peers.len(), wakes);
    }
}

#[test]
fn a_guest_shows_as_busy_until_one_of_its_vcpus_is_idle() {
    let mut guest = Guest::new(2);
    guest.start_virtio();
    assert!(guest.machine.link.bridge_end().is_peer_busy());
    guest.wait_for_interrupt(1);
    assert!(!guest.machine.link.bridge_end().is_peer_busy());
}

#[test]
fn after_a_call_devices_stay_masked_until_the_guest_is_idle_or_time_is_up() {
    for guest_goes_idle in [true, false] {
        let mut service = service();
        hypercall(&mut service, HYPERCALL_WAIT);
        service.raise(1 << 3);
        handle_interrupts(&service);
        service.machine.served.bridge_end().raise(1);
        hypercall(&mut service, HYPERCALL_WAIT);
        assert!(
            service.machine.served.front_end().is_peer_dozing()
                && service.vm.kernel.unmasked_passthrough.is_empty()
        );
        if guest_goes_idle {
            service
                .vm
                .handle_notifications(Notifications { peers: 1 << CLIENT, ..Default::default() });
        } else {
            service.advance_to(TICKS_PER_SECOND / 250);
        }
        assert!(!service.machine.served.front_end().is_peer_dozing());
        assert_eq!(service.vm.kernel.unmasked_passthrough, [3]);
    }
}

#[test]
fn a_polled_device_is_kicked_after_a_call_once_the_guest_is_idle_or_time_is_up() {
    for goes_idle in [true, false] {
        let mut guest = Guest::new(1);
        guest.start_virtio();
        guest.set_bit(0, fake_guest::gicd::CLEAR_ENABLE, fake_guest::VIRTIO);
        guest.bridge_signals(1);
        assert_eq!(guest.machine.link.bridge_end().take(), 0);
        if goes_idle {
            guest.wait_for_interrupt(0)
        } else {
            guest.advance_to(TICKS_PER_SECOND / 250)
        }
        assert_eq!(guest.machine.link.bridge_end().take(), 1);
    }
}
